"""Runs the examples in the manual of a commit against this code.

Usage: python -m tests.integration.manual COMMIT [PYTEST_ARGUMENT...]

Each page is one test, so `-k tables` runs one page. A failure shows the block and its line.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import pytest

HERE = pathlib.Path(__file__).parent


def export_manual(commit, folder):
    """Writes the commit's README and docs to `folder`."""
    archive = folder.with_name("manual.zip")
    command = ["git", "archive", "--output", archive, commit, "README.md", "docs"]
    if subprocess.run(command, cwd=HERE.parents[2]).returncode:
        sys.exit(f"Cannot take the manual of {commit} from git.")
    shutil.unpack_archive(archive, folder)


def main(commit, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "manual")
        export_manual(commit, folder)
        os.environ["SHARDWRIGHT_MANUAL"] = str(folder)
        return pytest.main([str(HERE / "examples.py"), "--verbose", "--tb=short", *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
