"""`ReadDataset`, a filter and `WriteDataset` with `ds.features` copy any dataset faithfully."""

import pathlib

import apache_beam as beam
import numpy as np
import pytest
import soundfile
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, ReadDataset, WriteDataset
from shardwright.engine.sink import Sink
from shardwright.formats import manifest
from shardwright.formats.tfds import connectors
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.pipelines import verify
from shardwright.readers.opening import ResolvedPath
from tests.support import samples
from tests.support.tfds_builders import F, builder_class, by_stock_tfds, rows

EVERY_KIND = pathlib.Path(__file__).parents[1] / "integration/stored/v1"
PIXELS = np.asarray(samples.picture(1, (8, 8)))
slow = pytest.mark.slow


def copy(source, folder, change=None, features=None, batches=False, **options):
    with beam.Pipeline("FnApiRunner") as root:
        examples = root | ReadDataset(source, batches=batches)
        features = features or shardwright.open(source).features
        (examples | change if change else examples) | WriteDataset(
            folder, "copy", features, **options
        )
    return f"{folder}/copy/{options.get('format', 'tfrecord')}/1.0.0"


def values(path):
    return sorted(map(repr, shardwright.open(path)))


def fields(path):
    return ResolvedPath(path).manifest.fields


@pytest.mark.parametrize(
    ("name", "batches", "format_name"),
    [
        ("tfrecord", False, "tfrecord"),
        ("avro", True, "tfrecord"),
        pytest.param("tfrecord-sequence", True, "avro", marks=slow),
        pytest.param("tfrecord-sequence", False, "tfrecord", marks=slow),
    ],
)
def test_every_kind_of_field_is_copied_with_its_nulls(name, batches, format_name, tmp_path):
    source = str(EVERY_KIND / name)
    path = copy(source, tmp_path, batches=batches, format=format_name)
    assert (fields(path), values(path)) == (fields(source), values(source))
    assert verify.run(path).ok
    found, wanted = (manifest.load(each).statistics["splits"]["train"] for each in (path, source))
    assert (found["nulls"], found["classes"]) == (wanted["nulls"], wanted["classes"])


def test_features_can_be_dropped_renamed_and_added(tmp_path):
    source = str(EVERY_KIND / "tfrecord")
    stored = shardwright.open(source).features
    features = {"kind": stored["label"], "parts": stored["records"], "score": np.float64}

    def change(example):
        return {"kind": example["label"], "parts": example["records"], "score": 0.1}

    path = copy(source, tmp_path, beam.Map(change), features)
    assert values(path) == sorted(repr(change(each)) for each in shardwright.open(source))
    by_tfds = tfds.builder_from_directory(path)
    assert by_tfds.info.features["kind"].names == ["no", "yes"]
    assert sorted(each["kind_is_null"][1] for each in rows(by_tfds)) == [False, True]


def test_all_the_features_can_become_one(tmp_path):
    source = str(EVERY_KIND / "tfrecord")
    features = {"first": shardwright.open(source).features}
    path = copy(source, tmp_path, beam.Map(lambda example: {"first": example}), features)
    assert values(path) == sorted(repr({"first": each}) for each in shardwright.open(source))


def test_media_that_is_none_is_refused(tmp_path):
    spoil = beam.Map(lambda example: example | {"audio": b"not flac"})
    with pytest.raises(BuildError, match="audio"):
        copy(str(EVERY_KIND / "tfrecord"), tmp_path, spoil)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    soundfile.write(folder / "ramp.wav", np.arange(100, dtype=np.int16), 8000)
    features = {
        "id": np.int64,
        "objects": F.Sequence({"label": F.ClassLabel(names=["a", "b"]), "bbox": F.BBoxFeature()}),
        "mask": F.LabeledImage(labels=["sky", "sea"]),
        "depth": F.Image(shape=(2, 2, 1), dtype=np.float32),
        "samples": F.Audio(sample_rate=8000),
        "recording": F.Audio(sample_rate=8000, file_format="wav", lazy_decode=True),
        "video": F.Video(shape=(2, 8, 8, 3)),
        "steps": F.Dataset({"pose": F.Tensor(shape=(2,), dtype=np.float64), "note": F.Text()}),
        "free": F.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
        "large": F.Tensor(shape=(None,), dtype=np.uint64),
        "irregular": F.Sequence({"words": F.Tensor(shape=(2,), dtype=np.str_), "n": np.int8}),
        "languages": F.TranslationVariableLanguages(["de", "en"]),
    }

    def example(number):
        return {
            "id": number,
            "objects": [{"label": "b", "bbox": F.BBox(0.0, 0.1, 0.5, 1.0)}] * number,
            "mask": PIXELS[..., :1] % 2,
            "depth": np.full((2, 2, 1), number / 7, np.float32),
            "samples": np.arange(number + 1),
            "recording": folder / "ramp.wav",
            "video": [PIXELS, PIXELS],
            "steps": [{"pose": [number / 3, 1], "note": "é"}] * number,
            "free": np.ones((number + 1, number), np.int32),
            "large": np.array([2**63 + 1, 1][:number], np.uint64),
            "irregular": [{"words": ["a", "b"], "n": 1}] * number,
            "languages": {"de": ["ja", "doch"], "en": "yes"},
        }

    kind = builder_class(features, lambda self, _: {"train": ((n, example(n)) for n in range(4))})
    return by_stock_tfds(kind, folder)


@pytest.mark.parametrize("batches", [False, pytest.param(True, marks=slow)])
def test_stock_tfds_reads_the_copy_of_its_dataset_as_it_reads_that(stock, batches, tmp_path):
    keep = beam.Map(lambda batch: batch.filter(np.array(batch["id"]) != 1))
    keep = keep if batches else beam.Filter(lambda example: example["id"] != 1)
    path = copy(stock.data_dir, tmp_path, keep, batches=batches)
    copied = tfds.builder_from_directory(path)
    wanted = [example for example in rows(stock) if example["id"][1] != 1]
    assert sorted(rows(copied), key=lambda each: each["id"]) == sorted(
        wanted, key=lambda each: each["id"]
    )
    assert copied.info.features.to_json() == stock.info.features.to_json()
    assert copied.info.features["mask"].names == ["sky", "sea"]
    assert copied.info.features["objects"]["label"].names == ["a", "b"]
    assert fields(path) == fields(stock.data_dir)


@pytest.mark.parametrize(
    "features", [F.Translation(["de", "en"]), F.Sequence({"x": np.int64})], ids=["dict", "list"]
)
def test_a_top_level_feature_keeps_its_class(features, tmp_path):
    features.save_config(tmp_path)
    stored = connectors.features_of(str(tmp_path), serialized_fields(features))
    assert Sink.of(tmp_path, "copy", stored, {}).features.to_json() == features.to_json()
