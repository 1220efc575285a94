"""Interrupted and repeated builds of a stock TFDS builder."""

import itertools
import pathlib
import random

import apache_beam as beam
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError
from tests.support import samples
from tests.support.tfds_builders import (
    NUMBERED,
    F,
    builder_class,
    by_stock_tfds,
    make,
    numbered,
)


def build(kind, folder, **options):
    return shardwright.build(make(kind, folder), progress=False, **options)


def failing_once(marker):
    """A generator that fails the first time, after one example."""
    yield 0, {"number": 0}
    if not marker.exists():
        marker.touch()
        raise ConnectionError("the source went away")


def test_a_finished_split_is_kept_with_its_metadata_and_class_names(tmp_path):
    def train(self):
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        self.info.features["number"].names = ["a", "b", "c"]
        self.info.metadata["mean"] = 1.5
        yield from numbered("xyz")

    def splits(self, dl_manager):
        return {"train": train(self), "test": failing_once(tmp_path / "failed")}

    features, info = (
        lambda: {"number": F.ClassLabel()},
        lambda: {"metadata": tfds.core.MetadataDict()},
    )
    kind = builder_class(features, splits, info=info)
    with pytest.raises(
        BuildError, match=r"Split test, after the example with the key 0: .*went away"
    ):
        build(kind, tmp_path / "resumed")
    resumed = build(kind, tmp_path / "resumed")
    assert (tmp_path / "log").read_text() == "x"
    assert (resumed.shards_reused, resumed.shards_written) == (1, 1)
    assert "interrupted build had finished: train" in resumed.notes[-1]
    assert samples.contents(resumed.path) == samples.contents(build(kind, tmp_path / "fresh").path)
    assert shardwright.open(resumed.path).class_names == ["a", "b", "c"]


def counting(self):
    self.count = getattr(self, "count", 0) + 1
    return self.count


@pytest.mark.parametrize("state", ["attribute", "iterator", "set", "random"])
def test_a_split_whose_generator_changes_shared_state_is_generated_again(state, tmp_path):
    def generate(self, numbers, seen, before):
        yield from before
        seen.add(len(seen))
        draw = {
            "attribute": lambda: counting(self),
            "iterator": lambda: next(numbers),
            "set": lambda: len(seen),
            "random": lambda: random.randrange(10**9),
        }
        yield "drawn", {"number": draw[state]()}

    def splits(self, dl_manager):
        random.seed(0)
        numbers, seen = (n for n in itertools.count()) if state == "iterator" else None, set()
        others = {"train": [], "test": failing_once(tmp_path / "failed")}
        return {
            n: generate(self, numbers, seen if state == "set" else set(), o)
            for n, o in others.items()
        }

    kind = builder_class(NUMBERED, splits)
    with pytest.raises(BuildError):
        build(kind, tmp_path / "resumed")
    resumed = build(kind, tmp_path / "resumed")
    assert "Generated train again" in resumed.notes[0]
    assert samples.contents(resumed.path) == samples.contents(build(kind, tmp_path / "fresh").path)


@pytest.mark.parametrize("wrap", [iter, beam.Create])
def test_a_finished_version_is_reused_until_it_is_overwritten(wrap, tmp_path):
    names = ["a", "b"]

    def splits(self, dl_manager):
        self.info.features["number"].names = names
        return {"train": wrap(numbered(names))}

    kind = builder_class(lambda: {"number": F.ClassLabel()}, splits)
    build(kind, tmp_path)
    names = ["c", "d", "e"]
    reused = build(kind, tmp_path)
    assert (reused.shards_written, reused.splits["train"]["examples"]) == (0, 2)
    assert "Pass --overwrite" in reused.notes[0]
    builder = make(kind, tmp_path)
    shardwright.build(builder, progress=False, overwrite=True)
    assert builder.info.features["number"].names == names
    assert builder.info.splits["train"].num_examples == 3
    assert [path.name for path in (tmp_path / kind.name).iterdir()] == ["1.0.0"]


def test_a_finished_split_of_another_source_is_not_kept(tmp_path):
    def splits(self, dl_manager):
        return {"train": numbered("ab"), "test": failing_once(tmp_path / "failed")}

    kind = builder_class(NUMBERED, splits)
    with pytest.raises(BuildError):
        build(kind, tmp_path, source=tmp_path / "one")
    assert build(kind, tmp_path, source=tmp_path / "other").shards_reused == 0


@pytest.fixture
def kind():
    return builder_class(NUMBERED, lambda self, dl_manager: {"train": numbered("abcde")})


def test_a_sample_or_a_damaged_dataset_is_not_reused(kind, tmp_path):
    sample = build(kind, tmp_path, max_examples_per_split=2)
    assert sample.splits["train"]["examples"] == 2
    with pytest.raises(BuildError, match="max_examples_per_split was 2 and is now None"):
        build(kind, tmp_path)
    samples.shard_paths(build(kind, tmp_path, overwrite=True).path)[0].write_bytes(b"")
    with pytest.raises(BuildError, match="is damaged"):
        build(kind, tmp_path)


def test_a_limit_of_zero_writes_a_description_that_a_build_replaces(kind, tmp_path):
    path = pathlib.Path(build(kind, tmp_path, max_examples_per_split=0).path)
    assert sorted(each.name for each in path.iterdir()) == ["dataset_info.json", "features.json"]
    assert build(kind, tmp_path).splits["train"]["examples"] == 5


def test_what_stock_tfds_built_is_reused_and_other_files_are_kept(kind, tmp_path):
    before = samples.contents(by_stock_tfds(kind, tmp_path).data_dir)
    result = build(kind, tmp_path)
    assert (result.splits["train"]["examples"], samples.contents(result.path)) == (5, before)
    samples.write_files(tmp_path / "other" / kind.name / "1.0.0", {"notes.txt": b"mine"})
    with pytest.raises(BuildError, match="holds files that are not a dataset"):
        build(kind, tmp_path / "other")
