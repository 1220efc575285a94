"""Updates by key: of TFDS builders, and of `WriteDataset`."""

import pathlib
import random

import apache_beam as beam
import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, UsageError, storage
from shardwright.engine import lifecycle
from shardwright.pipelines import statistics, verify
from shardwright.storage.base import list_all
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
    with pytest.raises(BuildError, match=r"no longer yields 29 of its keys.*--missing keep"):
        run({"train": range(24, 27)}, update=True, version="1.1.0")
    assert samples.contents(result.path) == stored
    result = run({"train": range(24, 27)}, update=True, version="1.1.0", missing="keep")
    assert sorted(numbers_in(result.path)) == list(range(27))
    assert sorted(numbers_in(result.path, "test")) == [50, 51, 52]
    if name == "tfrecord":
        assert str(tfds.builder_from_directory(result.path).version) == "1.1.0"
        assert [e["number"] for e in samples.through_tfds(result)] == numbers_in(result.path)


def test_a_failed_update_leaves_the_old_dataset(tmp_path, monkeypatch):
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


def example(value):
    return {"number": value, "text": "x" * (value % 7), "label": value % 2}


def stored(path):
    splits = statistics.run(path).splits
    return {split: sorted(numbers_in(path, split)) for split in splits}


def by_builder(folder, values, **options):
    """`values` has each split's numbers by their keys."""
    splits = {name: [(key, example(n)) for key, n in its.items()] for name, its in values.items()}
    kind = builder_class(features, lambda self, dl_manager: splits, name="growing")
    return shardwright.build(make(kind, folder), progress=False, **options)


def by_pipeline(folder, values, **options):
    with beam.Pipeline("FnApiRunner") as pipeline:
        splits = {
            name: pipeline | name >> beam.Create([(key, example(n)) for key, n in its.items()])
            for name, its in values.items()
        }
        splits | shardwright.WriteDataset(folder, "d", features(), **options)
    return f"{folder}/d/tfrecord/1.0.0"


@pytest.mark.parametrize("seed", range(len(samples.LAYOUTS)))
def test_random_changes_give_the_examples_of_a_fresh_build(seed, tmp_path):
    chance, (name, compression) = random.Random(seed), samples.LAYOUTS[seed]
    options = {"format": name, "compression": compression, "num_shards": 4}
    numbers = iter(chance.sample(range(10**6), 500))
    values = {
        split: {f"{split}{n}": next(numbers) for n in range(20)} for split in ("train", "test")
    }
    by_builder(tmp_path, values, **options)
    for step in range(1, 4):
        split, other = chance.sample(["train", "test"], 2)
        keys = iter(chance.sample(sorted(values[split]), 6))
        added, removed, changed, moved = (chance.randrange(3) for _ in range(4))
        values[split] |= {f"new{step}-{n}": next(numbers) for n in range(added)}
        values[split] |= {next(keys): next(numbers) for _ in range(changed)}
        for key in [next(keys) for _ in range(moved)]:
            values[other][key] = values[split].pop(key)
        for _ in range(removed):
            del values[split][next(keys)]
        how = {"missing": "remove" if removed else None, "version": f"1.{step}.0"}
        result = by_builder(tmp_path, values, update=True, **how, **options)
        fresh = by_builder(tmp_path / "fresh", values, overwrite=True, **options)
        assert stored(result.path) == stored(fresh.path)
        assert summary(result.path) == summary(fresh.path)
        assert result.changes == {
            "added": added + moved,
            "removed": removed + moved,
            "changed": changed,
        }
        assert result.shards_written <= removed + moved + changed + 4
        assert verify.run(result.path).ok


def test_only_the_shard_of_a_changed_value_is_rewritten(tmp_path):
    values = {"train": {n: n for n in range(40)}}
    by_builder(tmp_path, values, num_shards=4)
    values["train"][7] = 700
    result = by_builder(tmp_path, values, num_shards=4, update=True)
    assert (result.shards_reused, result.shards_written) == (3, 2)
    assert stored(result.path) == {"train": sorted(values["train"].values())}


def test_a_pipeline_changes_values_and_moves_keys_and_keeps_the_rest(tmp_path):
    by_pipeline(tmp_path, {"train": {"a": 1, "b": 2, "c": 3}, "test": {"d": 4}})
    path = by_pipeline(tmp_path, {"train": {"a": 10}, "test": {"b": 2}}, update=True)
    assert stored(path) == {"train": [3, 10], "test": [2, 4]}
    with pytest.raises(Exception, match="the key 'c' is stored in train, and is now given in test"):
        by_pipeline(tmp_path, {"test": {"c": 30}}, update=True)
    by_pipeline(tmp_path, {"test": {"c": 30}}, update=True, missing="keep")
    assert stored(path) == {"train": [3, 10], "test": [2, 4, 30]}
    by_pipeline(tmp_path, {"train": {"a": 10}}, update=True, missing="remove")
    assert stored(path) == {"train": [10]}


@pytest.mark.parametrize(
    "given",
    [
        {"test": {0: 0}},
        {"test": {0: 0, 1: 11}},
        {"train": {3: 3}, "test": {0: 0}},
        {"train": {2: 2}, "test": {0: 0, 1: 11}},
        {"train": {2: 2}, "test": {0: 0, 2: 12}},
    ],
)
def test_splits_with_keys_of_their_own_lose_nothing(given, tmp_path):
    train = {0: 0, 1: 1, 2: 2}
    by_builder(tmp_path, {"train": train})
    with pytest.raises(BuildError, match="--missing keep"):
        by_builder(tmp_path, given, update=True)
    path = by_builder(tmp_path, given, update=True, missing="keep").path
    train |= given.get("train", {})
    assert stored(path) == {"train": [*train.values()], "test": [*given["test"].values()]}


def test_a_pipeline_does_not_take_an_equal_value_for_a_move(tmp_path):
    by_pipeline(tmp_path, {"train": {0: 0, 1: 1}})
    with pytest.raises(Exception, match="the key 0 is stored in train, and is now given in test"):
        by_pipeline(tmp_path, {"test": {0: 0}}, update=True)
    path = by_pipeline(tmp_path, {"train": {1: 1}, "test": {0: 0}}, update=True, missing="keep")
    assert stored(path) == {"train": [0, 1], "test": [0]}


@pytest.mark.parametrize("count", [6, 7])
@pytest.mark.parametrize("harm", [pathlib.Path.unlink, lambda path: path.write_bytes(b"short")])
def test_an_update_in_place_stops_at_a_damaged_shard(harm, count, tmp_path):
    path = build(tmp_path, {"train": range(6)}).path
    harm(next(pathlib.Path(path).glob("*-of-*")))
    with pytest.raises(BuildError, match=r"it is damaged \(.*00000-of-00001.*--overwrite"):
        build(tmp_path, {"train": range(count)}, update=True)


def test_an_overwrite_renumbers_only_classes_that_the_builder_declares(tmp_path):
    def run(names, declared=None, **options):
        def splits(self, dl_manager):
            self.info.features["label"].names = list(names)
            return {"train": [(name, {"label": name}) for name in names]}

        kind = builder_class(lambda: {"label": F.ClassLabel(names=declared)}, splits, name="pets")
        result = shardwright.build(make(kind, tmp_path), progress=False, overwrite=True, **options)
        return result.path

    path = run("cd")
    with pytest.raises(BuildError, match=r"classes of label other numbers.*--version"):
        run("acd")
    assert shardwright.open(path).class_names == list("cd")
    assert shardwright.open(run("acd", version="1.1.0")).class_names == list("acd")
    assert shardwright.open(run("cde")).class_names == list("cde")
    assert shardwright.open(run("dc", declared=list("dc"))).class_names == list("dc")


@pytest.mark.parametrize("place", ["local", "gcs"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_the_files_of_the_old_dataset_are_removed(place, has_manifest, gcs, tmp_path):
    def run(label, **options):
        declared = {"a/b": F.Sequence({label: F.ClassLabel(names=["x"])})}
        examples = [(n, {"a/b": [{label: "x"}]}) for n in range(4)]
        kind = builder_class(declared, lambda *_: {"train": examples}, name="pets")
        return shardwright.build(make(kind, home), progress=False, **options).path

    home = "gs://bucket/out" if place == "gcs" else tmp_path
    path = run("old", num_shards=2)
    files = storage.get_filesystem(path)
    own = {"LICENSE", "metadata.json", "imagenet.labels.txt", "index/faiss.bin", "notes/a.md"}
    own |= {"embeddings-00000-of-00001", "other-train.tfrecord-00000-of-00001"}
    for name in own:
        storage.write(f"{path}/{name}", b"{}")
    if not has_manifest:
        files.remove(f"{path}/manifest.json")
    run("new", num_shards=1, overwrite=True)
    fresh = run("new", num_shards=1, version="2.0.0")
    assert set(list_all(files, path)) == own | set(list_all(files, fresh))


def test_a_stored_key_that_is_given_twice_is_named(tmp_path):
    path = build(tmp_path, {"train": [1, 2]}).path
    with pytest.raises(BuildError, match="have the key 'key2'"):
        build(tmp_path, {"train": [1, 2, 2]}, update=True)
    assert sorted(numbers_in(path)) == [1, 2]


def test_a_pipeline_does_not_take_anothers_commit_for_its_own(tmp_path, monkeypatch):
    write(tmp_path, rows([0]))
    end = lifecycle.end

    def overtaken(*arguments):
        monkeypatch.setattr(lifecycle, "end", end)
        write(tmp_path, rows([2]), update=True)
        end(*arguments)

    monkeypatch.setattr(lifecycle, "end", overtaken)
    with pytest.raises(Exception, match="a later one has begun"):
        write(tmp_path, rows([1]), update=True)
    assert sorted(numbers_in(f"{tmp_path}/d/tfrecord/1.0.0")) == [0, 2]
