"""`WriteDataset` and `ReadDataset`, in a user's own pipeline."""

import pathlib
import random

import apache_beam as beam
import numpy as np
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import shardwright
from shardwright import ReadDataset, UsageError, WriteDataset, formats
from shardwright.engine import transforms
from shardwright.formats import manifest
from shardwright.pipelines import verify
from tests.support import samples
from tests.support.tfds_builders import F, builder_class, by_stock_tfds, rows

FEATURES = {"text": F.Text(), "number": np.int64}
PAIRS = [(f"key-{n}", {"text": "x" * (n % 50), "number": n}) for n in range(600)]


class Cluster(FnApiRunner):
    """Has a name that WriteDataset does not know, so it gets the graph that Dataflow gets."""


def pipeline(runner=None, workers=1):
    return beam.Pipeline(runner or FnApiRunner(), PipelineOptions([], direct_num_workers=workers))


def write(folder, elements=PAIRS, runner=None, workers=1, **options):
    with pipeline(runner, workers) as root:
        root | beam.Create(elements) | WriteDataset(folder, "reviews", FEATURES, **options)
    return f"{folder}/reviews/{options.get('format', 'tfrecord')}/1.0.0"


def numbers(path):
    return [example["number"] for example in shardwright.open(path)]


def test_it_writes_what_a_tfds_builder_would(tmp_path):
    described = {"citation": "@misc{x}", "metadata": {"source": "shop"}, "license": "CC0"}
    with pipeline() as root:
        splits = {
            name: root | name >> beam.Create(PAIRS[:n]) for name, n in (("train", 600), ("test", 9))
        }
        path = splits | WriteDataset(
            tmp_path, "reviews", features=FEATURES, version="2.0.0", **described
        )
        assert_that(path, equal_to([f"{tmp_path}/reviews/tfrecord/2.0.0"]))
    stored = tfds.builder("reviews", data_dir=tmp_path)
    kind = builder_class(FEATURES, lambda self, dl_manager: {"train": PAIRS})
    assert rows(stored) == rows(by_stock_tfds(kind, tmp_path / "stock"))
    assert (stored.info.citation, stored.info.metadata["source"]) == ("@misc{x}", "shop")
    assert stored.info.splits["test"].num_examples == 9
    assert verify.run(stored.data_dir).ok
    assert [each.name for each in (tmp_path / "reviews/tfrecord").iterdir()] == ["2.0.0"]


@pytest.mark.parametrize("name", formats.NAMES)
def test_the_bytes_are_the_same_on_any_workers_and_with_repeated_bundles(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr(transforms, "BLOCK_SIZE", 3000)
    options = {"format": name, "shard_size": "8KB"}
    expected = samples.contents(write(tmp_path / "one", **options))
    shuffled = random.Random(0).sample(PAIRS, len(PAIRS))
    for number, runner in enumerate([FnApiRunner(bundle_repeat=1), Cluster(bundle_repeat=1)]):
        assert (
            samples.contents(write(tmp_path / str(number), shuffled, runner, 3, **options))
            == expected
        )


def test_shards_are_even_whatever_the_keys(tmp_path):
    skewed = [(n if n else 2**62, example) for n, (_, example) in enumerate(PAIRS)]
    path = write(tmp_path, skewed, Cluster(), disable_shuffling=True, shard_size="8KB")
    sizes = [shard.size for shard in manifest.load(path).shards]
    assert 0.9 * max(sizes) < min(sizes) <= max(sizes) <= 8192
    assert numbers(path) == [*range(1, 600), 0]


def test_bare_examples_keep_their_duplicates(tmp_path):
    bare = [example for _, example in PAIRS[:20]] * 3
    paths = [
        write(tmp_path / str(n), each, num_shards=7) for n, each in enumerate([bare, bare[::-1]])
    ]
    assert sorted(numbers(paths[0])) == sorted(example["number"] for example in bare)
    assert samples.contents(paths[0]) == samples.contents(paths[1])


def test_an_existing_dataset_is_replaced_only_with_overwrite(tmp_path):
    path = write(tmp_path, PAIRS[:5])
    before = pathlib.Path(path).stat().st_ino
    write(tmp_path, PAIRS[:5])
    with pytest.raises(shardwright.BuildError, match=r"other examples or settings. Pass overwrite"):
        write(tmp_path, PAIRS[:6])
    assert (pathlib.Path(path).stat().st_ino, len(numbers(path))) == (before, 5)
    write(tmp_path, PAIRS[:6], FnApiRunner(bundle_repeat=1), overwrite=True)
    assert len(numbers(path)) == 6
    assert not pathlib.Path(f"{path}.unfinished").exists()


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([], "Split train is empty"),
        ([*PAIRS[:3], PAIRS[1]], "have the key 'key-1'"),
        ([("k", {"text": "a", "number": "b"})], "the key 'k'.*In the feature 'number'"),
        ([3], r"must yield \(key, example\) pairs"),
    ],
)
def test_a_failed_write_says_why_and_leaves_no_dataset(elements, message, tmp_path):
    with pytest.raises(shardwright.BuildError, match=message):
        write(tmp_path, elements)
    assert not (tmp_path / "reviews/tfrecord/1.0.0").exists()
    assert len(numbers(write(tmp_path, PAIRS[:2]))) == 2


def test_files_of_another_program_are_kept(tmp_path):
    samples.write_files(tmp_path / "reviews/tfrecord/1.0.0", {"notes.txt": b"mine"})
    with pytest.raises(shardwright.BuildError, match="not a Shardwright dataset"):
        write(tmp_path, PAIRS[:2])


def test_wrong_options_are_refused_at_once(tmp_path):
    for options in ({"shards": 3}, {"format": "csv"}, {"version": "one"}):
        with pytest.raises(UsageError):
            WriteDataset(tmp_path, "reviews", FEATURES, **options)


@pytest.mark.parametrize("runner", [FnApiRunner, Cluster])
def test_it_writes_to_a_bucket(runner, gcs, tmp_path):
    expected = samples.contents(write(tmp_path, num_shards=3))
    assert (
        gcs.contents(write("gs://bucket/out", runner=runner(), workers=2, num_shards=3)) == expected
    )
    assert not [name for name in gcs.objects if "unfinished" in name]


def test_reading_gives_what_open_gives(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.readers.parts._MAX_PART_SIZE", 2000)
    path = write(tmp_path, num_shards=3, format="avro")
    with pipeline(workers=2) as root:
        for split in ("train", "train[10:50%]"):
            expected = equal_to(list(shardwright.open(path, split)))
            assert_that(root | ReadDataset(path, split=split), expected, label=split)
        batches = root | "Batches" >> ReadDataset(path, split=split, batches=True)
        assert_that(batches | beam.FlatMap(lambda batch: batch.to_pylist()), expected)
