"""Records the datasets of a release, with the values that it reads from them.

Usage: PYTHON -m tests.integration.stored.record COMMIT [CASE...]

PYTHON is an interpreter in which that release is installed. The default is to record every case.
"""

import json
import os
import pathlib
import sys
import tarfile
import tempfile

from tests.integration.stored import cases
from tests.support import commands


def build(name, inputs, data_dir):
    """Builds a case, and returns the dataset's path."""
    if name == cases.SINK:
        return cases.write_dataset(data_dir, cases.SINK_NUMBERS)
    command = cases.COMMANDS[name]
    if command.before:
        commands.run(command.before, inputs, data_dir)
    return command.run(inputs, data_dir, "--update" if command.before else "")["path"]


def pack(folder, path):
    """Packs the files with no owners or times. It refuses to replace a recording."""
    with tarfile.open(path, "x:xz") as archive:
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(member, content)


def main(commit, *names):
    with tempfile.TemporaryDirectory() as scratch:
        inputs = cases.unpack("inputs", pathlib.Path(scratch, "inputs"))
        recording, values = pathlib.Path(scratch, "recording"), {}
        for name in names or [*cases.COMMANDS, cases.SINK]:
            path = build(name, inputs, recording / name)
            values[name] = {"path": os.path.relpath(path, recording / name), **cases.read(path)}
        (recording / "values.json").write_text(json.dumps(values))
        pack(recording, cases.HERE / f"{commit}.tar.xz")


if __name__ == "__main__":
    main(*sys.argv[1:])
