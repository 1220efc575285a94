"""A rerun notices a change to a builder that the text of its files does not show."""

import os
import sys
import types

import pytest

from shardwright import BuildError
from tests.support import samples

START = """
import argparse, dataclasses, functools, pathlib, re
import numpy as np
import shardwright

class Base(shardwright.Builder, skip_registration=True):
    FEATURES = {"n": np.int64}

    def items(self, root):
        return shardwright.find_files(root)

def giving(function):
    class Mine(Base, skip_registration=True):
        examples = staticmethod(function)
    return Mine
"""
USES = "\nMine = giving(lambda item, files: [{{'n': {}}}])".format
OWN_SOURCE = """
@dataclasses.dataclass
class Source:
    root: str
    n: int = 0

    def list(self):
        self.found = {}
        return shardwright.Listing([shardwright.Item("train", "a")])

    def load(self, item, files):
        yield dict(n=self.n + self.found)

class Mine(Base, skip_registration=True):
    def source(self, root):
        return Source(root, {})
""".format
# Each stores the number that stands for `$`.
WAYS = {
    "a global": "N = $" + USES("N"),
    "a dict": "N = {'a': [$]}" + USES("N['a'][0]"),
    "a long list": "N = [$] * 2000" + USES("N[0]"),
    "an array": "N = np.array([$])" + USES("N[0]"),
    "a pattern": "N = re.compile('$')" + USES("int(N.pattern)"),
    "an argument": "args = argparse.Namespace(n=$)" + USES("args.n"),
    "a helper": "@functools.cache\ndef helper(): return $" + USES("helper()"),
    "a default": "def helper(n=$): return n" + USES("helper()"),
    "a closure": "helper = (lambda n: lambda: n)($)" + USES("helper()"),
    "a class's value": "class Held: n = $" + USES("Held.n"),
    "a static method": "class Held:\n @staticmethod\n def n(): return $" + USES("Held.n()"),
    "a slot": "class Held: __slots__ = ['n']\nheld = Held(); held.n = $" + USES("held.n"),
    "a partial": "Mine = giving(functools.partial(lambda n, item, files: [{'n': n}], $))",
    "a source's option": OWN_SOURCE(0, "$"),
    "what a source found": OWN_SOURCE("$", 0),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    source = samples.write_files(tmp_path / "in", {"a": b""})

    def define(text, file=None):
        module = types.ModuleType("cell")
        monkeypatch.setitem(sys.modules, "cell", module)
        if file:
            module.__file__ = str(file)
        exec(compile(START + text, "cell", "exec"), vars(module))
        return lambda **how: samples.build(source, tmp_path, module.Mine, **how)

    return define


@pytest.mark.parametrize("way", WAYS)
def test_a_change_in_a_notebook_is_a_change(way, run):
    first, second = (WAYS[way].replace("$", n) for n in "12")
    assert samples.examples(run(first)()) == [{"n": 1}]
    assert run(first)().shards_written == 0
    with pytest.raises(BuildError, match=r"builder code.*--overwrite"):
        run(second)()


def test_a_file_that_was_edited_after_its_import_does_not_vouch_for_the_old_code(run, tmp_path):
    file = tmp_path / "cell.py"
    file.write_text(START + USES(2))
    run(USES(1), file)()
    assert samples.examples(run(USES(2), file)(overwrite=True)) == [{"n": 2}]


def test_overwrite_rebuilds_a_builder_that_reads_a_file_of_its_own(run, tmp_path):
    build = run(USES(f"int(pathlib.Path('{tmp_path}/n').read_text())"))
    for n in (1, 2):
        (tmp_path / "n").write_text(str(n))
        assert samples.examples(build(overwrite=True)) == [{"n": n}]


def test_a_cache_and_unused_arguments_are_no_change(run):
    text = "seen = []\nargs = argparse.Namespace(n=1, verbose={})".format
    build = run(text(False) + USES("seen.append(item) or args.n"))
    assert [build().shards_written, build().shards_written] == [1, 0]
    assert run(text(True) + USES("seen.append(item) or args.n"))().shards_written == 0


PROGRAM = """
import pathlib
from shardwright.runners import fingerprint, user_code
HERE, WORDS = pathlib.Path(__file__).parent, set("abcdefgh")

class Source:
    root = str(HERE / "in")

    def load(self, item, files):
        return HERE, WORDS, self.root, item in {"a", "b", "c"}

with fingerprint.of_source(Source(), user_code.find_user_code(Source())) as found:
    print(len(found.hashes), found.hashes)
"""


def test_another_process_and_another_folder_are_no_change(tmp_path):
    samples.write_files(tmp_path, {f"{folder}/mine.py": PROGRAM.encode() for folder in "ab"})
    # The second is in a package, as `tfds build` imports a file.
    first, second = (
        samples.run("python", *how, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed, how in (("1", ["a/mine.py"]), ("2", ["-c", "import b.mine"]))
    )
    assert first.stdout == second.stdout
