"""A builder that keeps state gives the result of one uninterrupted process, or its build stops."""

import json
import sys
import types

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError
from shardwright.writer.workspace import Workspace
from tests.support import samples

PROGRAM = """
import collections, functools, itertools, pathlib, sqlite3, threading
import numpy as np
import shardwright

{definitions}

class Words(shardwright.Builder, skip_registration=True):
    FEATURES = {{"id": np.int64}}

    def items(self, root):
        return shardwright.find_files(root)

    setup = staticmethod(globals().get("setup", shardwright.Builder.setup))

    @staticmethod
    def examples(item, files, held=None):
        word = files[0].read().decode()
        yield {{"id": {value}}}

if "setup" not in globals():
    del Words.setup
"""
# Each gives every word a number of its own.
STATEFUL = {
    "a dict": ("IDS = {}", "IDS.setdefault(word, len(IDS))"),
    "a counter": ("IDS = itertools.count()", "next(IDS)"),
    "a generator": ("IDS = (n for n in itertools.count())", "next(IDS)"),
    "a defaultdict": ("IDS = collections.defaultdict(itertools.count().__next__)", "IDS[word]"),
    "a global number": ("N = 0\ndef count():\n global N\n N += 1\n return N", "count()"),
    "a class": ("class Held: seen = []", "Held.seen.append(word) or len(Held.seen)"),
    "a default": ("def count(seen=[]):\n seen.append(1)\n return len(seen)", "count()"),
    "an attribute": ("def count():\n count.n += 1\n return count.n\ncount.n = 0", "count()"),
    "an imported generator": ("from random import randrange", "randrange(2**40)"),
    "a cache": ("@functools.cache\ndef ids(): return {}", "ids().setdefault(word, len(ids()))"),
    "setup's result": ("def setup(): return {}", "held.setdefault(word, len(held))"),
    "NumPy's generator": ("np.random.seed(0)", "np.random.randint(2**40)"),
}
STATELESS = ("LOCK, KNOWN = threading.Lock(), {'a', 'b'}", "int(word) + len(KNOWN) + LOCK.locked()")


@pytest.fixture
def words(tmp_path):
    return samples.write_files(tmp_path / "in", {str(n): b"%d" % n for n in range(12)})


@pytest.fixture
def new_process(tmp_path, words, monkeypatch):
    """Runs the program from its start, and returns a function that builds with its builder."""

    def start(definitions, value):
        module = types.ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        exec(PROGRAM.format(definitions=definitions, value=value), vars(module))
        usual = {"num_shards": 4, "workers": 1}
        return lambda **how: samples.build(words, tmp_path / "out", module.Words, **usual | how)

    return start


def ids(result):
    return [example["id"] for example in samples.examples(result)]


def interrupt(build, tmp_path, monkeypatch, **how):
    """Writes every shard, and fails before the commit."""
    with monkeypatch.context() as patch:
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(BuildError, match="ZeroDivisionError"):
            build(**how)
    workspace = Workspace(str(tmp_path / "out/words/tfrecord/1.0.0"))
    workspace.files.remove(workspace.path("receipts", workspace.names("receipts")[-1]))


@pytest.mark.parametrize("way", STATEFUL)
def test_state_survives_a_resume_and_an_update(way, new_process, words, tmp_path, monkeypatch):
    interrupt(new_process(*STATEFUL[way]), tmp_path, monkeypatch)
    assert len(set(ids(new_process(*STATEFUL[way])()))) == 12
    (words / "new").write_text("12")
    updated = new_process(*STATEFUL[way])(update=True)
    assert (len(set(ids(updated))), updated.shards_reused) == (13, 0)


def test_code_that_changes_nothing_keeps_its_shards(new_process, words, tmp_path, monkeypatch):
    interrupt(new_process(*STATELESS), tmp_path, monkeypatch)
    assert new_process(*STATELESS)().shards_reused == 3
    (words / "new").write_text("12")
    assert new_process(*STATELESS)(update=True).shards_reused == 4


def test_a_declared_cache_keeps_its_shards(new_process, tmp_path, monkeypatch):
    cache = "SEEN = {}", "SEEN.setdefault(word, int(word))"
    interrupt(new_process(*cache), tmp_path, monkeypatch)
    assert new_process(*cache)(processes=True).shards_reused == 3


@pytest.fixture
def command(words, tmp_path):
    """Returns a function that saves the program, and builds with it in a new process."""

    def run(definitions, value, *flags, status=0):
        (tmp_path / "words.py").write_text(PROGRAM.format(definitions=definitions, value=value))
        arguments = "build", "words.py", words, "--data-dir=out", "--workers=2", *flags
        return samples.run("shardwright", *arguments, cwd=tmp_path, status=status)

    return run


IN_PROCESSES = "--direct_running_mode=multi_processing"
UNSAFE_IN_PROCESSES = {
    "setup's result": STATEFUL["setup's result"],
    "a module that a function imports": (
        "def ids():\n import helper\n return helper.IDS",
        "ids().setdefault(word, len(ids()))",
    ),
    "a setup that differs": ("import os\ndef setup(): return os.getpid()", "held"),
}


@pytest.mark.parametrize("way", UNSAFE_IN_PROCESSES)
def test_state_stops_a_build_in_several_processes(way, command, tmp_path):
    (tmp_path / "helper.py").write_text("IDS = {}")
    done = command(*UNSAFE_IN_PROCESSES[way], IN_PROCESSES, status=1)
    assert "pass --processes" in done.stderr
    assert not (tmp_path / "out/words/tfrecord/1.0.0").exists()


@pytest.mark.slow
def test_a_setup_has_one_fingerprint_however_its_code_is_loaded(command, tmp_path):
    definitions = """
import logging
from random import shuffle
from urllib.parse import urlsplit
import tensorflow_datasets as tfds
LOG, LABEL = logging.getLogger(__name__), tfds.features.ClassLabel(names=["a", "b"])
PATH = pathlib.Path(__file__).parent / "first.txt"
def setup(): return int(PATH.read_text())
def number(word): return LOG.debug(urlsplit(word)) or shuffle([]) or LABEL.str2int("b")
"""
    (tmp_path / "first.txt").write_text("7")
    program = definitions, "held + number(word) + len(Words.FEATURES)", "--stage=first.txt"
    command(*program)
    for flags in ([IN_PROCESSES], ["--processes"]):
        assert "Shards written: 0" in command(*program, *flags).stdout


def test_new_interpreters_iterate_over_a_set_alike(new_process, monkeypatch):
    monkeypatch.setattr("shardwright.util.forking.can_fork", lambda **_: False)
    definitions = "import time\ndef setup(): return next(iter(set(map(str, range(10_000)))))"
    build = new_process(definitions, "time.sleep(0.2) or int(held)")
    monkeypatch.delitem(sys.modules, "notebook")  # So that it is pickled by value.
    assert len(set(ids(build(processes=True, workers=2)))) == 1


def test_a_retry_does_not_start_from_the_state_of_a_failed_build(new_process, words):
    build = new_process("RETRIED = []", "RETRIED.append(word) or int(word)")
    (words / "9").write_text("oops")
    with pytest.raises(BuildError, match="ValueError"):
        build()
    (words / "9").write_text("9")
    with pytest.raises(BuildError, match="Reset it, or restart Python"):
        build()
    assert sorted(ids(build(processes=True))) == list(range(12))


def test_tfds_compares_the_setup_of_a_builder_that_needs_no_source(words, tmp_path):
    class Downloading(shardwright.Builder, skip_registration=True):
        FEATURES = {"id": np.int64}

        def items(self, root):
            return shardwright.find_files(words)

        setup = staticmethod(lambda: int((tmp_path / "first").read_text()))
        examples = staticmethod(lambda item, files, first: [{"id": first}])

    def prepare(first):
        (tmp_path / "first").write_text(first)
        config = tfds.download.DownloadConfig()
        Downloading(data_dir=tmp_path / "out").download_and_prepare(download_config=config)

    prepare("1")
    prepare("1")
    with pytest.raises(BuildError, match="other values that it uses"):
        prepare("2")


VOCABULARIES = {
    "its result": ("def setup(): return json.loads(PATH.read_text())", "held[word]"),
    "a global": ("IDS = {}\ndef setup(): IDS.update(json.loads(PATH.read_text()))", "IDS[word]"),
    "a library's object": (
        "def setup(): return collections.UserDict(json.loads(PATH.read_text()))",
        "held[word]",
    ),
}


def write_vocabulary(path, first):
    path.write_text(json.dumps({str(n): first + n for n in range(13)}))
    return f"import json\nPATH = pathlib.Path({str(path)!r})\n"


@pytest.mark.parametrize("way", VOCABULARIES)
def test_a_change_in_what_setup_reads_is_noticed(way, new_process, words, tmp_path):
    definitions, value = VOCABULARIES[way]
    build = new_process(write_vocabulary(tmp_path / "ids.json", 0) + definitions, value)
    build()
    assert build().shards_written == 0
    (words / "new").write_text("12")
    assert build(update=True).shards_reused == 4
    write_vocabulary(tmp_path / "ids.json", 100)
    with pytest.raises(BuildError, match="or a value that it uses, has changed"):
        build()
    assert sorted(ids(build(update=True))) == list(range(100, 113))
    write_vocabulary(tmp_path / "ids.json", 200)
    assert min(ids(build(overwrite=True))) == 200


def test_a_setup_whose_result_cannot_be_read_vouches_for_nothing(new_process):
    build = new_process("def setup(): return sqlite3.connect(':memory:')", "int(word)")
    build()
    with pytest.raises(BuildError, match=r"`setup` gives cannot be read.*--update"):
        build()
    assert build(update=True).shards_written == 4


def test_setup_runs_once_for_each_build(new_process, tmp_path):
    log = tmp_path / "log"
    build = new_process(f"def setup(): print(1, file=open({str(log)!r}, 'a'))", "int(word)")
    build(workers=3)
    build(workers=3, overwrite=True)
    assert log.read_text().split() == ["1", "1"]


@pytest.mark.parametrize("place", ["setup", "items", "examples"])
def test_an_exit_in_the_builder_is_an_error(place, words, tmp_path):
    class Exiting(shardwright.Builder, skip_registration=True):
        FEATURES = {"id": np.int64}

        def items(self, root):
            return sys.exit() if place == "items" else shardwright.find_files(root)

        setup = staticmethod(lambda: sys.exit() if place == "setup" else None)
        examples = staticmethod(lambda item, files: sys.exit())

    with pytest.raises(BuildError, match="SystemExit"):
        samples.build(words, tmp_path / "out", Exiting)


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "is_told"),
    [(60, 60, True), (60, 110, False), (600, 60, False), (2, 2, False)],
    ids=["on one core", "on both cores", "waiting", "short"],
)
def test_code_that_keeps_one_core_busy_is_told_of_the_flag(
    seconds, cpu_seconds, is_told, new_process, monkeypatch
):
    clocks = types.SimpleNamespace(
        monotonic=iter([0, seconds]).__next__, process_time=iter([0, cpu_seconds]).__next__
    )
    monkeypatch.setattr("shardwright.engine.writing.time", clocks)
    result = new_process("", "len(word)")(workers=2)
    assert any("pass --processes" in note for note in result.notes) == is_told
