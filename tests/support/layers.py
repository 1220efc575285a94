"""Runs import-linter on a copy of the source that is laid out as it is installed."""

import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]


def lay_out(folder):
    """Copies builders/ and pipelines/ into the package, where import-linter can see them."""
    package = shutil.copytree(ROOT / "src/shardwright", folder / "shardwright")
    for name in ("builders", "pipelines"):
        shutil.copytree(ROOT / name, package / name)
    return package


def lint(folder):
    program = pathlib.Path(sys.executable).with_name("lint-imports")
    command = [program, "--no-cache", "--no-logo", ROOT / "pyproject.toml"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        done = lint(lay_out(pathlib.Path(temporary)).parent)
    print(done.stdout, done.stderr, sep="", end="")
    sys.exit(done.returncode)
