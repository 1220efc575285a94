"""Updates that add the keys that are new: of TFDS builders, and of `WriteDataset`."""

import pathlib

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError
from shardwright.pipelines import statistics, verify
from tests.support import samples
from tests.support.keyed_updates import build, features, numbers_in, rows, write
from tests.support.tfds_builders import F, builder_class, make


def summary(path):
    found = statistics.run(path)
    return found.classes, found.spreads, found.duplicates["leaked"]


@pytest.mark.parametrize(
    ("on_beam", "name"), [(False, "tfrecord"), pytest.param(True, "avro", marks=pytest.mark.slow)]
)
def test_a_tfds_builder_gains_its_new_keys(on_beam, name, tmp_path):
    def run(numbers, folder="out", **options):
        return build(tmp_path / folder, numbers, on_beam, format=name, num_shards=2, **options)

    first = run({"train": range(20), "test": range(50, 53)}, update=True)
    before, order = samples.contents(first.path), numbers_in(first.path)
    assert first.changes["added"] == 23
    later = {"train": range(25), "test": range(50, 53), "extra": [3, 70]}
    result = run(later, update=True, version="1.1.0")
    assert result.changes == {"added": 7, "removed": 0, "changed": 0}
    assert (result.shards_written, result.shards_reused) == (3, first.shards_written)
    assert samples.contents(first.path) == before
    assert numbers_in(result.path)[:20] == order
    assert sorted(numbers_in(result.path)) == list(range(25))
    assert verify.run(result.path).ok
    assert summary(result.path) == summary(run(later, "fresh").path)

    stored = samples.contents(result.path)
    assert run(later, update=True, version="1.1.0").changes["added"] == 0
    assert run(later, version="1.1.0").shards_written == 0
    assert samples.contents(result.path) == stored
    result = run({"train": range(24, 27)}, update=True, version="1.1.0")
    assert sorted(numbers_in(result.path)) == list(range(27))
    assert sorted(numbers_in(result.path, "test")) == [50, 51, 52]
    if name == "tfrecord":
        assert str(tfds.builder_from_directory(result.path).version) == "1.1.0"
        assert [e["number"] for e in samples.through_tfds(result)] == numbers_in(result.path)


def test_a_failed_update_resumes(tmp_path, monkeypatch):
    path = build(tmp_path, {"train": range(5)}).path
    with monkeypatch.context() as patch:
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            build(tmp_path, {"train": range(8)}, update=True)
    assert len(numbers_in(path)) == 5
    assert build(tmp_path, {"train": range(8)}, update=True).changes["added"] == 3
    assert sorted(numbers_in(path)) == list(range(8))


def test_classes_may_only_follow_and_other_changes_are_refused(tmp_path):
    path, more = build(tmp_path, {"train": range(4)}).path, {"train": range(6)}
    for options, message in [
        ({"declared": lambda: features("ba")}, "classes of label must begin with the stored"),
        ({"declared": lambda: features() | {"number": np.float32}}, "the feature 'number' was"),
        ({"compression": "gzip"}, "compression was none and is now gzip"),
    ]:
        with pytest.raises(BuildError, match=f"{message}.*--overwrite"):
            build(tmp_path, more, update=True, **options)
    build(tmp_path, more, declared=lambda: features("abc"), update=True)
    assert shardwright.open(path).class_names == ["a", "b", "c"]
    assert verify.run(path).ok
    pathlib.Path(path, ".ledger").unlink()
    with pytest.raises(BuildError, match="no record of its keys"):
        build(tmp_path, more, update=True)


def test_a_feature_whose_values_would_mean_something_else_is_refused(tmp_path):
    def run(keys, rate, doc=None, **options):
        sounds = [(key, {"audio": np.arange(4)}) for key in keys]
        kind = builder_class(
            {"audio": F.Audio(sample_rate=rate, doc=doc)}, lambda *_: {"train": iter(sounds)}
        )
        kind.name = "sounds"
        return shardwright.build(make(kind, tmp_path), progress=False, **options)

    run("a", 8000)
    with pytest.raises(BuildError, match=r"'audio' is declared differently.*--overwrite"):
        run("ab", 16000, update=True)
    assert run("abc", 8000, "A sound.", update=True).changes["added"] == 2


@pytest.mark.parametrize("place", ["local", "gcs"])
def test_write_dataset_adds_the_keys_that_are_new(place, gcs, tmp_path):
    home = "gs://bucket/out" if place == "gcs" else tmp_path
    first = write(home, rows(range(6)), update=True)
    write(home, rows(range(4, 9)), update=True)
    second = write(home, rows([0, 20]), update=True, version="1.1.0")
    assert write(home, [], update=True, version="1.1.0") == second
    assert sorted(numbers_in(first)) == list(range(9))
    assert numbers_in(second) == [*numbers_in(first), 20]
    assert [each["added"] for each in statistics.run(second).history] == [3, 1]
    assert verify.run(second).ok


def test_bare_examples_are_added_as_often_as_they_are_missing(tmp_path):
    for numbers in ([1, 1, 2], [1, 1, 1, 2, 3, 3]):
        path = write(tmp_path, [example for _, example in rows(numbers)], update=True)
        assert sorted(numbers_in(path)) == numbers
    for options in ({"overwrite": True}, {"disable_shuffling": True}):
        with pytest.raises(UsageError):
            write(tmp_path, [], update=True, **options)
