"""Builders that parse by path."""

import dataclasses
import errno
import os
import pathlib
import subprocess
import sys
import types

import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError
from shardwright.engine.from_tfds import path_sorting
from shardwright.util import forking
from tests.support import samples
from tests.support.cloud import prism
from tests.support.tfds_builders import NUMBERED, builder_class, by_stock_tfds, make, rows


def parse(paths):
    """Each word of a file is a number, or a way to fail. The calls are logged beside its folder."""
    for path in map(pathlib.Path, paths):
        with (path.parents[1] / "calls").open("a") as log:
            print(path.name, file=log)
        for word in path.read_text().split():
            if word == "die":
                os._exit(1)
            if word == "memory":
                raise MemoryError
            yield None if word == "drop" else (word, {"number": int(word)})


class CopiedBase(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    PARSE_FCN = None

    def _download_and_prepare(self, dl_manager, download_config):
        raise AssertionError("The copied write must not run")


def by_path(folder, base=CopiedBase, **members):
    def split_paths(self):
        return {"train": sorted(map(str, pathlib.Path(self.folder).iterdir()))}

    members = {"PARSE_FCN": parse, "_split_paths": split_paths, "name": "by_path", **members}
    return builder_class(NUMBERED, None, base, folder=str(folder), **members)


@pytest.fixture
def source(tmp_path):
    return samples.write_files(tmp_path / "in", {"a": b"1 2 drop", "b": b"3", "c": b"4 5"})


@pytest.fixture(autouse=True)
def forks(monkeypatch):
    """Other tests have imported TensorFlow, and a new interpreter takes seconds to start."""
    monkeypatch.setattr(forking, "can_fork", lambda runs_users_code: True)


def build(source, kind=None, **options):
    builder = make(kind or by_path(source), source.parent / "out")
    return shardwright.build(builder, **{"progress": False, "workers": 1, **options})


def numbers(result):
    return sorted(example["number"] for example in samples.examples(result, "train"))


def take_calls(source):
    log = source.parent / "calls"
    calls = sorted(log.read_text().split()) if log.exists() else []
    log.unlink(missing_ok=True)
    return calls


@pytest.mark.parametrize("most_parts", [2, 1024])
def test_the_examples_and_their_order_are_those_of_a_plain_generator(
    source, tmp_path, monkeypatch, most_parts
):
    monkeypatch.setattr(path_sorting, "_MAX_PARTS", most_parts)
    result = build(source, workers=2)
    plain = builder_class(
        NUMBERED, lambda *_: {"train": filter(None, parse(sorted(source.iterdir())))}
    )
    stock = by_stock_tfds(plain, tmp_path / "stock")
    assert rows(tfds.builder_from_directory(result.path)) == rows(stock)
    assert numbers(result) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("word", "message"),
    [("oops", r"in/c: ValueError.*oops(.|\n)*--on-error skip"), ("die", r"died.*parsing .*in/c")],
)
def test_a_failure_names_its_path_and_the_rerun_parses_only_what_is_left(source, word, message):
    (source / "c").write_text(f"4 {word}")
    with pytest.raises(BuildError, match=message):
        build(source)
    assert take_calls(source) == ["a", "b", "c"]
    (source / "c").write_text("4 5")
    (source / "a").write_text("1 22")
    assert numbers(build(source)) == [1, 3, 4, 5, 22]
    assert take_calls(source) == ["a", "c"]
    assert not list(source.parent.glob("out/*/*.unfinished"))


def test_a_finished_path_is_parsed_again_if_its_records_are_damaged(source):
    (source / "c").write_text("oops")
    with pytest.raises(BuildError):
        build(source)
    blocks = list(source.parent.glob("out/*/*.unfinished/paths/runs/*/*.0"))
    assert len(blocks) == 2
    for block in blocks:
        block.write_bytes(bytes(block.stat().st_size))
    (source / "c").write_text("4")
    assert numbers(build(source)) == [1, 2, 3, 4]


@pytest.mark.parametrize("change", ["sidecar", "code", "overwrite"])
def test_every_path_is_parsed_again_if_any_may_give_other_examples(source, change):
    (source / "c").write_text("oops")
    paths = {"_split_paths": lambda self: {"train": [f"{self.folder}/{name}" for name in "abc"]}}
    with pytest.raises(BuildError):
        build(source, by_path(source, **paths), download_config=with_source(source))
    take_calls(source)
    (source / "c").write_text("4")
    if change == "sidecar":
        (source / "labels.json").write_text("{}")
    if change == "code":
        paths["PARSE_FCN"] = lambda paths: parse(paths)
    kind, is_overwrite = by_path(source, **paths), change == "overwrite"
    build(source, kind, download_config=with_source(source), overwrite=is_overwrite)
    assert take_calls(source) == ["a", "b", "c"]


def with_source(source):
    return tfds.download.DownloadConfig(manual_dir=source)


@pytest.mark.parametrize("block_size", [1, 1 << 20])
@pytest.mark.parametrize("limit", [None, 100])
def test_a_skipped_path_gives_none_of_its_examples(source, monkeypatch, block_size, limit):
    monkeypatch.setattr(path_sorting, "_MAX_PARTS", 1)
    monkeypatch.setattr(path_sorting, "BLOCK_SIZE", block_size)
    (source / "b").write_text(" ".join([*map(str, range(100, 190)), "oops"]))
    result = build(source, on_error="skip", max_examples_per_split=limit)
    assert numbers(result) == [1, 2, 4, 5]
    [(path, reason)] = result.skipped
    assert path == str(source / "b")
    assert "ValueError" in reason


def test_a_lack_of_memory_is_not_skipped(source):
    (source / "b").write_text("memory")
    with pytest.raises(shardwright.ResourceError, match="in/b"):
        build(source, on_error="skip")


@pytest.mark.parametrize(
    "cause", [OSError(errno.EIO, "lost"), tf.errors.ResourceExhaustedError(None, None, "OOM")]
)
def test_an_outage_or_a_full_gpu_behind_another_error_is_not_skipped(cause):
    parser = path_sorting.Parser(parse, skips=True)
    with pytest.raises(BuildError, match="a: ValueError"), parser.guarding("a", []):
        raise ValueError("cannot load") from cause


def test_a_rerun_notices_new_and_changed_files_without_a_source(source):
    build(source)
    take_calls(source)
    (source / "a").touch()
    assert "Reused" in build(source).notes[0]
    assert take_calls(source) == []
    for name in ("b", "d"):
        (source / name).write_text(str(ord(name)))
        with pytest.raises(BuildError, match="other files than its paths name"):
            build(source)
        result = build(source, update=True, missing="remove")
    assert numbers(result) == [1, 2, 4, 5, 98, 100]


@dataclasses.dataclass
class Clip:
    file: str

    def __repr__(self):
        return "a clip"


@pytest.mark.parametrize(("kind", "again"), [(Clip, "ac"), (types.SimpleNamespace, "abc")])
def test_a_changed_file_is_noticed_inside_any_object(source, kind, again):
    members = {
        "_split_paths": lambda self: {"train": [kind(file=f"{self.folder}/{n}") for n in "abc"]},
        "PARSE_FCN": lambda paths: parse(each.file for each in paths),
    }
    (source / "c").write_text("oops")
    with pytest.raises(BuildError, match="oops"):
        build(source, by_path(source, **members))
    take_calls(source)
    (source / "a").write_text("11")
    (source / "c").write_text("4")
    assert numbers(build(source, by_path(source, **members))) == [3, 4, 11]
    assert take_calls(source) == list(again)
    (source / "b").write_text("33")
    with pytest.raises(BuildError, match="--overwrite"):
        build(source, by_path(source, **members))


def test_paths_that_cannot_be_pickled_are_refused(source):
    kind = by_path(source, _split_paths=lambda self: {"train": list(os.scandir(self.folder))})
    with pytest.raises(BuildError, match=r"must be picklable.*DirEntry"):
        build(source, kind)


def test_a_builder_that_changes_the_write_itself_is_still_refused(source):
    with pytest.raises(UsageError, match="overrides _download_and_prepare"):
        build(source, by_path(source, _download_and_prepare=lambda *_: None))


BASE = """
import tensorflow as tf
import tensorflow_datasets as tfds

class MultiThreadedDatasetBuilder(tfds.core.GeneratorBasedBuilder):
    PARSE_FCN = None
    def _split_generators(self, dl_manager): ...
    def _generate_examples(self): ...
    def _download_and_prepare(self, dl_manager, download_config): ...
"""
BUILDER = """
import glob, os
import numpy as np
import tensorflow_datasets as tfds
from conversion import MultiThreadedDatasetBuilder

def _generate_examples(paths):
    for path in paths:
        for word in open(path).read().replace("drop", "").split():
            yield word, {"number": int(word), "process": os.getpid()}

class Arm(MultiThreadedDatasetBuilder):
    VERSION = tfds.core.Version("1.0.0")
    PARSE_FCN = _generate_examples
    def _info(self):
        features = tfds.features.FeaturesDict({"number": np.int64, "process": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features)
    def _split_paths(self):
        return {"train": glob.glob(%r)}
"""


def run_command(source, *flags):
    files = {"conversion.py": BASE, "arm.py": BUILDER % f"{source}/*"}
    code = samples.write_files(source.parent / "code", {k: v.encode() for k, v in files.items()})
    (source / "bad").write_text("oops")
    out = source.parent / "out"
    command = [pathlib.Path(sys.executable).with_name("shardwright"), "build", code / "arm.py"]
    command += ["--data-dir", out, "--on-error=skip", "--no-throughput", *flags]
    process = subprocess.Popen(command)
    assert process.wait() == 0
    examples = list(shardwright.open(out / "arm/1.0.0"))
    assert sorted(example["number"] for example in examples) == [1, 2, 3, 4, 5]
    return process.pid, {example["process"] for example in examples}


@pytest.mark.slow
def test_a_builder_that_imports_tensorflow_runs_in_new_interpreters(source):
    launcher, workers = run_command(source)
    assert launcher not in workers


@pytest.mark.slow
@pytest.mark.prism
def test_a_runner_s_workers_parse_the_paths(source):
    with prism.serve() as endpoint:
        flags = [f"--job_endpoint={endpoint}", "--environment_type=LOOPBACK"]
        launcher, workers = run_command(source, "--runner=PortableRunner", *flags)
    assert workers == {launcher}  # That is where LOOPBACK runs them.
