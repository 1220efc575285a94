"""`shardwright new`: writes a working builder and its test, to start from."""

import argparse
import importlib.util
import keyword
import pathlib
import re
import string

from shardwright.errors import UsageError

from .report import Report

# TFDS derives a dataset's name from its class's, and only these names survive the round trip.
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")

_BUILDER = string.Template('''\
"""Build it with: shardwright build $name.py SOURCE --data-dir DIR"""

import numpy as np
import tensorflow_datasets as tfds

import shardwright


class $title(shardwright.Builder):
    """The lines of the text files in a folder or an archive."""

    name = "$name"
    FEATURES = {"text": tfds.features.Text(), "line": np.int64}

    def items(self, root):  # Runs once, where the build starts.
        return shardwright.find_files(root, "*.txt")

    @staticmethod
    def examples(item, files):  # Runs on the workers.
        yield from ({"text": text, "line": n} for n, text in enumerate(files[0].lines(), 1))
''')
_TEST = string.Template('''\
"""Run it with: python -m pytest test_$name.py"""

from $name import $title

from shardwright.testing import build_examples


def test_each_line_is_an_example(tmp_path):
    (tmp_path / "poem.txt").write_text("Roses are red\\nViolets are blue\\n")
    assert build_examples($title, tmp_path) == {
        "train": [{"text": "Roses are red", "line": 1}, {"text": "Violets are blue", "line": 2}]
    }
''')


def run(options: argparse.Namespace) -> Report:
    path = pathlib.Path(options.name.removesuffix(".py"))
    name = path.name
    if not _NAME.fullmatch(name) or keyword.iskeyword(name) or name in ("none", "true", "false"):
        raise UsageError(f"{name!r} cannot name a builder: write it like my_dataset")
    files = {path.with_name(f"{name}.py"): _BUILDER, path.with_name(f"test_{name}.py"): _TEST}
    for file in files:
        if file.exists():
            raise UsageError(f"{file} exists; choose another name, or remove it")
    if (taken := importlib.util.find_spec(name)) and taken.origin:
        raise UsageError(f"Python already has a module named {name}; choose another name")
    title = "".join(word.capitalize() for word in name.split("_"))
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, template in files.items():
        file.write_text(template.substitute(name=name, title=title))
    builder, test = map(str, files)
    text = (
        f"Wrote {builder} and {test}.\n"
        f"  python -m pytest {test}\n"
        f"  shardwright build {builder} SOURCE --data-dir DIR"
    )
    return Report(text, {"builder": builder, "test": test})
