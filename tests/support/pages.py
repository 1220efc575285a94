"""Runs the code of a page of the manual, block by block, as a reader would.

A word after a fence's language, which Markdown does not show, changes what happens to the block:

    ```bash norun            is passed over
    ```python file=mine.py   is written to that file, whatever its language

Blocks in other languages, or in none, are passed over.
"""

import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import tempfile
import textwrap
from multiprocessing import connection
from typing import NamedTuple

from tests.support import samples

_FENCED = re.compile(r"^( *)(`{3,})([^`\n]*)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
_BLOCK_SECONDS = 300
# Each takes the paths of blocks from one pipe, and writes a line to another as it ends each.
_BASH = 'while read -r _block <&{take}; do source "$_block"; echo >&{tell}; done'
_PYTHON = """
def _serve():
    import os, pathlib, sys
    for path in map(str.strip, open({take})):
        exec(compile(pathlib.Path(path).read_text(), path, "exec"), globals())
        sys.stdout.flush()
        os.write({tell}, b"\\n")
_serve()
"""
_COMMANDS = {
    "bash": ["bash", "-euo", "pipefail", "-c", _BASH],
    "python": [str(samples.BIN / "python"), "-c", _PYTHON],
}


class Block(NamedTuple):
    place: str
    language: str
    code: str
    file: str | None = None


class Printed(NamedTuple):
    stdout: str
    stderr: str


def run_page(path, cwd, env=None):
    """Runs a Markdown page or a notebook in `cwd`, and returns all that it printed.

    Its bash blocks share one shell, and its Python blocks one interpreter, which does not follow
    the shell's `cd` or `export`. Both get this process's variables, and `env` over them.
    """
    path, cwd = pathlib.Path(path), pathlib.Path(cwd)
    blocks = blocks_of(path)
    assert blocks, f"{path} has nothing to run"
    variables = {**os.environ, "PATH": f"{samples.BIN}{os.pathsep}{os.environ['PATH']}"}
    variables.update(env or {})
    with tempfile.TemporaryDirectory() as name:
        folder, sessions = pathlib.Path(name), {}
        with contextlib.ExitStack() as stack:
            for number, block in enumerate(blocks):
                if block.file:
                    samples.write_files(cwd, {block.file: block.code.encode()})
                    continue
                if block.language not in sessions:
                    session = _session(block.language, folder, cwd, variables)
                    sessions[block.language] = stack.enter_context(session)
                script = folder / f"block-{number}"
                script.write_text(block.code)
                if problem := sessions[block.language](script):
                    printed = "\n".join(text[-4000:] for text in _printed(folder))
                    raise AssertionError(f"{block.place} {problem}:\n{block.code}\n{printed}")
        return _printed(folder)


def blocks_of(path):
    """Returns the blocks of a Markdown page or a notebook that `run_page` runs or writes."""
    return list(_cells(path) if path.suffix == ".ipynb" else _fenced(path))


def _fenced(path):
    text = path.read_text()
    for match in _FENCED.finditer(text):
        language, *marks = match[3].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        block = Block(f"{path}:{line}", language, textwrap.dedent(match[4]))
        if len(marks) == 1 and marks[0].startswith("file="):
            yield block._replace(file=marks[0].removeprefix("file="))
        elif marks:
            assert marks == ["norun"], f"{block.place} has an unknown mark: {' '.join(marks)}"
        elif language in _COMMANDS:
            yield block


def _cells(path):
    for number, cell in enumerate(json.loads(path.read_text())["cells"], 1):
        if cell["cell_type"] == "code":
            code = "".join(cell["source"])
            language = "bash" if code.startswith("%%bash\n") else "python"
            yield Block(f"{path}, cell {number},", language, code.removeprefix("%%bash\n"))


def _printed(folder):
    files = (folder / name for name in Printed._fields)
    return Printed(*(file.read_text(errors="replace") if file.exists() else "" for file in files))


@contextlib.contextmanager
def _session(language, folder, cwd, env):
    """Gives a function that runs a script in one lasting process, and says what went wrong."""
    (take, give), (hear, tell) = os.pipe(), os.pipe()
    *program, loop = _COMMANDS[language]
    with open(folder / "stdout", "a") as stdout, open(folder / "stderr", "a") as stderr:
        process = subprocess.Popen(
            [*program, loop.format(take=take, tell=tell)],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(take, tell),
            start_new_session=True,
        )

    def run(script):
        os.write(give, f"{script}\n".encode())
        for _ in range(_BLOCK_SECONDS * 10):
            if connection.wait([hear], 0.1):
                os.read(hear, 1)
                return None
            if process.poll() is not None:
                return f"ended with status {process.returncode}"
        return f"still ran after {_BLOCK_SECONDS} s"

    try:
        with contextlib.closing(open(give, "wb")):  # Its end lets the process end.
            yield run
        assert process.wait(_BLOCK_SECONDS) == 0, f"{language} failed at exit: {_printed(folder)}"
    finally:
        with contextlib.suppress(ProcessLookupError):  # With all that it left running.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for end in (take, hear, tell):
            os.close(end)
