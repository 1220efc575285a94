"""Interrupted and repeated builds of a stock TFDS builder."""

import os
import pathlib
import sys

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builders import adhoc_builder

import shardwright
from shardwright import BuildError
from shardwright.formats.tfds.patches import without_bucket_lookup
from tests.support import samples
from tests.support.tfds_builders import (
    NUMBERED,
    F,
    builder_class,
    by_stock_tfds,
    make,
    numbered,
    rows,
)


def build(kind, folder, source=None, **options):
    return shardwright.build(make(kind, folder), source, progress=False, **options)


def numbers(result, split="train"):
    return sorted(example["number"] for example in samples.examples(result, split))


def reading_builder(wrap=iter, base=tfds.core.GeneratorBasedBuilder):
    """Each split has the numbers in the file of its name. A class's set drops those seen before."""

    def generate(self, path):
        for word in path.read_text().split():
            if word not in type(self).seen:
                type(self).seen.add(word)
                yield word, {"number": int(word)}

    def splits(self, dl_manager):
        return {
            name: wrap(generate(self, dl_manager.manual_dir / name)) for name in ("train", "test")
        }

    members = {"seen": set(), "MANUAL_DOWNLOAD_INSTRUCTIONS": "Two files.", "name": "reading"}
    return builder_class(NUMBERED, splits, base, **members)


def write_source(folder, train, test):
    return samples.write_files(folder, {"train": train.encode(), "test": test.encode()})


def test_a_failed_build_starts_again_with_the_data_as_it_is_now(tmp_path):
    source = write_source(tmp_path / "in", "1 2", "2 oops")
    with pytest.raises(BuildError, match="Split test: ValueError"):
        build(reading_builder(), tmp_path, source)
    write_source(source, "3 4", "4 5")
    result = build(reading_builder(), tmp_path, source)
    assert (numbers(result), numbers(result, "test"), result.shards_reused) == ([3, 4], [5], 0)


@pytest.mark.parametrize("wrap", [iter, beam.Create])
def test_a_finished_version_is_reused_until_its_source_changes(wrap, tmp_path):
    source = write_source(tmp_path, "1 2", "3")  # The datasets lie inside it.
    first = build(reading_builder(wrap), source / "out", source)
    stored = samples.contents(first.path)
    os.utime(source / "train", (0, 0))
    assert build(reading_builder(wrap), source / "out", source).shards_written == 0
    write_source(source, "1 7", "3")
    with pytest.raises(BuildError, match=r"built from other files than .* Pass --overwrite"):
        build(reading_builder(wrap), source / "out", source)
    assert samples.contents(first.path) == stored
    assert numbers(build(reading_builder(wrap), source / "out", source, overwrite=True)) == [1, 7]


def test_our_base_class_compares_for_a_build_but_not_for_a_load(tmp_path):
    def prepare(**arguments):
        builder = make(reading_builder(base=shardwright.GeneratorBasedBuilder), tmp_path / "out")
        builder.download_and_prepare(**arguments)
        return builder.info.splits["train"].num_examples

    config = tfds.download.DownloadConfig(manual_dir=write_source(tmp_path / "in", "1", "2"))
    assert [prepare(download_config=config), prepare(download_config=config)] == [1, 1]
    write_source(tmp_path / "in", "1 3", "2")
    assert prepare() == 1
    with pytest.raises(BuildError, match="built from other files"):
        prepare(download_config=config)


def test_the_default_folder_of_manual_downloads_is_compared(tmp_path):
    write_source(tmp_path / "downloads/manual", "1", "2")
    build(reading_builder(), tmp_path)
    assert build(reading_builder(), tmp_path).shards_written == 0
    write_source(tmp_path / "downloads/manual", "1 3", "2")
    with pytest.raises(BuildError, match="built from other files"):
        build(reading_builder(), tmp_path)


def test_a_sample_is_compared_by_its_examples(tmp_path):
    def sample(train):
        source = write_source(tmp_path / "in", train, "9")
        return build(reading_builder(), tmp_path, source, max_examples_per_split=1)

    assert [numbers(sample("1 2")), numbers(sample("1 3"))] == [[1], [1]]
    with pytest.raises(BuildError, match="other examples"):
        sample("2 3")


def test_classes_from_a_file_are_compared(tmp_path):
    names = tmp_path / "labels.txt"
    kind = builder_class(
        lambda: {"number": F.ClassLabel(names_file=names)},
        lambda self, dl_manager: {"train": numbered("ab")},
    )
    names.write_text("cat\ndog\n")
    build(kind, tmp_path)
    assert build(kind, tmp_path).shards_written == 0
    names.write_text("dog\ncat\n")
    with pytest.raises(BuildError, match="other builder code, or other values"):
        build(kind, tmp_path)


def test_a_retry_in_one_process_does_not_drop_what_the_failed_build_saw(tmp_path):
    kind, source = reading_builder(), write_source(tmp_path / "in", "1 2", "3 oops")
    with pytest.raises(BuildError, match="ValueError"):
        build(kind, tmp_path, source)
    write_source(source, "1 2 5", "3 4")
    with pytest.raises(BuildError, match="Reset it, or restart Python"):
        build(kind, tmp_path, source)
    kind.seen.clear()
    assert numbers(build(kind, tmp_path, source)) == [1, 2, 5]


def test_a_feature_that_keeps_state_stops_a_beam_split(tmp_path):
    class Ids(F.Tensor):
        def __init__(self):
            super().__init__(shape=(), dtype=np.int64)
            self.ids = {}

        def encode_example(self, word):
            return self.ids.setdefault(word, len(self.ids))

    pairs = [(n, {"words": [f"w{n}"]}) for n in range(40)]
    kind = builder_class(
        lambda: {"words": F.Sequence(Ids())}, lambda self, dl_manager: {"train": beam.Create(pairs)}
    )
    with pytest.raises(BuildError, match="The feature Ids changes its state"):
        build(kind, tmp_path, workers=2)
    assert build(kind, tmp_path, workers=2, processes=True).splits["train"]["examples"] == 40


def test_a_changed_value_is_changed_code(tmp_path):
    names = ["a", "b"]

    def splits(self, dl_manager):
        self.info.features["number"].names = names
        return {"train": numbered(names)}

    kind = builder_class(lambda: {"number": F.ClassLabel()}, splits)
    build(kind, tmp_path)
    assert build(kind, tmp_path).shards_written == 0
    names = ["c", "d", "e"]
    with pytest.raises(BuildError, match="other builder code, or other values"):
        build(kind, tmp_path)
    builder = make(kind, tmp_path)
    shardwright.build(builder, progress=False, overwrite=True)
    assert builder.info.features["number"].names == names
    assert builder.info.splits["train"].num_examples == 3
    assert [path.name for path in (tmp_path / kind.name).iterdir()] == ["1.0.0"]


def test_a_builder_whose_values_cannot_be_read_is_compared_by_its_examples(tmp_path):
    def build_from(count):
        data = tf.data.Dataset.range(count).map(lambda number: {"number": number})
        with without_bucket_lookup():
            builder = adhoc_builder.AdhocBuilder(
                name="adhoc",
                version="1.0.0",
                features=F.FeaturesDict(NUMBERED),
                split_datasets={"train": data},
                data_dir=tmp_path,
            )
        return shardwright.build(builder, progress=False)

    first = build_from(3)
    stored = samples.contents(first.path)
    assert (numbers(first), build_from(3).shards_written) == ([0, 1, 2], 0)
    with pytest.raises(BuildError, match="other examples"):
        build_from(4)
    assert samples.contents(first.path) == stored


def exiting():
    yield 0, {"number": 0}
    sys.exit()


@pytest.mark.parametrize(
    "split",
    [exiting, sys.exit, lambda: beam.Create([0]) | beam.Map(lambda _: sys.exit(0))],
    ids=["generator", "splits", "transform"],
)
def test_an_exit_in_the_builder_is_an_error(split, tmp_path):
    kind = builder_class(NUMBERED, lambda self, dl_manager: {"train": split()})
    with pytest.raises(BuildError, match=r"SystemExit|sys\.exit"):
        build(kind, tmp_path)
    assert not (tmp_path / kind.name / "1.0.0").exists()


class Vocabulary(F.Tensor):
    """Numbers words as they come, but only after many calls that change nothing."""

    def __init__(self):
        super().__init__(shape=(), dtype=np.int64)
        self.ids = {"the": 0}

    def encode_example(self, word):
        return super().encode_example(self.ids.setdefault(word, len(self.ids)))


def test_a_users_feature_sees_the_examples_in_their_order(tmp_path):
    words = ["the"] * 100 + [f"word {number % 3000}" for number in range(9000)]
    examples = [(key, {"word": word}) for key, word in enumerate(words)]
    kind = builder_class(lambda: {"word": Vocabulary()}, lambda self, _: {"train": examples})
    build(kind, tmp_path / "ours", workers=2)
    assert rows(make(kind, tmp_path / "ours")) == rows(by_stock_tfds(kind, tmp_path / "stock"))


class ProcessId(F.Tensor):
    def encode_example(self, _):
        return super().encode_example(os.getpid())


@pytest.mark.parametrize("processes", [False, True])
def test_a_users_feature_runs_in_processes_only_if_that_is_declared(
    processes, tmp_path, monkeypatch
):
    monkeypatch.setattr("shardwright.util.forking._THREADED_LIBRARIES", set())
    features = {"number": ProcessId(shape=(), dtype=np.int64)}
    kind = builder_class(features, lambda self, _: {"train": numbered(range(2000))})
    others = set(numbers(build(kind, tmp_path, workers=2, processes=processes))) - {os.getpid()}
    assert len(others) == (2 if processes else 0)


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


@pytest.mark.parametrize("takes_pipeline", [False, True])
def test_a_sample_of_a_beam_split_stops_before_any_example_is_made(takes_pipeline, tmp_path):
    def generate():
        pytest.fail("a generator ran")
        yield

    def with_transform(self, dl_manager):
        return {"test": generate(), "train": beam.Create(numbered("abc"))}

    def with_pipeline(self, dl_manager, pipeline):
        pytest.fail("the downloads began")

    kind = builder_class(NUMBERED, with_pipeline if takes_pipeline else with_transform)
    with pytest.raises(shardwright.UsageError, match="max_examples_per_split would run the whole"):
        build(kind, tmp_path, max_examples_per_split=2)
    assert not any(samples.contents(tmp_path).values())


def test_a_limit_of_zero_writes_a_description_that_a_build_replaces(kind, tmp_path):
    path = pathlib.Path(build(kind, tmp_path, max_examples_per_split=0).path)
    assert sorted(each.name for each in path.iterdir()) == ["dataset_info.json", "features.json"]
    assert build(kind, tmp_path).splits["train"]["examples"] == 5


def test_what_stock_tfds_built_and_other_files_are_neither_reused_nor_replaced(kind, tmp_path):
    folder = by_stock_tfds(kind, tmp_path).data_dir
    before = samples.contents(folder)
    with pytest.raises(BuildError, match=r"built by stock TFDS.* --overwrite"):
        build(kind, tmp_path)
    assert samples.contents(folder) == before
    samples.write_files(tmp_path / "other" / kind.name / "1.0.0", {"notes.txt": b"mine"})
    with pytest.raises(BuildError, match="holds files that are not a Shardwright dataset"):
        build(kind, tmp_path / "other")
