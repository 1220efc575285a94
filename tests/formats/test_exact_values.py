"""`WriteDataset` stores the values that it is given, or names the one that it cannot."""

import decimal
import random
import types

import apache_beam as beam
import numpy as np
import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.engine.sink import Sink
from shardwright.formats.tfds import exact
from shardwright.writer.keyed.encoding import KeyedEncoder
from tests.support import samples
from tests.support.tfds_builders import F

DOUBLES = {
    "n": np.int64,
    "plain": np.float64,
    "scalar": F.Scalar(np.float64),
    "grid": F.Tensor(shape=(2, 2), dtype=np.float64),
    "open": F.Tensor(shape=(None,), dtype=np.float64),
    "list": F.Sequence(np.float64),
    "lists": F.Sequence(F.Sequence(np.float64)),
    "points": F.Sequence({"at": F.Tensor(shape=(2,), dtype=np.float64)}),
}


def doubles(n):
    chance = random.Random(n)

    def some(count):
        return [chance.random() * 10 ** chance.randint(-300, 300) for _ in range(count)]

    return {
        "n": n,
        "plain": some(1)[0],
        "scalar": 0.1 + n,
        "grid": [some(2), some(2)],
        "open": some(n),
        "list": [*some(n), 0.0][: 2 * n],
        "lists": [some(count) for count in range(n)],
        "points": {"at": [some(2) for _ in range(n + 1)]},
    }


def write(folder, features, elements, **options):
    with beam.Pipeline("FnApiRunner") as root:
        root | beam.Create(elements) | shardwright.WriteDataset(folder, "d", features, **options)
    return f"{folder}/d/{options.get('format', 'tfrecord')}/1.0.0"


def in_order(examples):
    return sorted(examples, key=lambda example: example["n"])


@pytest.mark.parametrize("format_name", ["tfrecord", "avro"])
def test_a_float64_is_exact_in_every_reader(format_name, tmp_path):
    given = [doubles(n) for n in range(4)]
    path = write(tmp_path, DOUBLES, list(enumerate(given)), format=format_name)
    dataset = shardwright.open(path)
    for found, wanted in zip(in_order(dataset), given, strict=True):
        assert type(found["plain"]) is float
        points = {"at": [list(point["at"]) for point in found.pop("points")]}
        assert {k: samples.plain(v) for k, v in found.items()} | {"points": points} == wanted
    assert in_order(map(samples.as_python, dataset.to_tf())) == given
    if format_name == "tfrecord":
        assert in_order(samples.through_tfds(types.SimpleNamespace(path=path))) == given
    assert write(tmp_path, DOUBLES, list(enumerate(given)), format=format_name) == path


def encode(feature, value):
    encoder = KeyedEncoder(Sink.of("unused", "d", {"x": feature}, {}).encoding("train"), 1)
    try:
        return [*encoder.add(("k7", {"x": value})), *encoder.flush()][0].records
    finally:
        encoder.close()


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        (np.int64, 2.9),
        (np.int64, np.float32("nan")),
        (np.int64, decimal.Decimal("2.9")),
        (np.int64, np.uint64(2**63)),
        (np.int32, 2**32 + 5),
        (np.int32, np.int64(2**32 + 5)),
        (np.uint8, np.int8(-1)),
        (np.bool_, 2),
        (np.float32, 1e300),
        (np.float32, None),
        (np.float64, 2**53 + 1),
        (F.Tensor(shape=(2,), dtype=np.int64), [1, 2.9]),
        (F.Tensor(shape=(2,), dtype=np.int64, encoding="zlib"), [1, 2.9]),
        (F.Sequence(np.int32), np.array([2**32 + 5])),
        (F.Sequence(np.float64), [0.5, 2**53 + 1]),
        (F.Sequence(np.bool_), [0.5]),
        (F.Sequence(F.Sequence(np.int64)), [[1], [2.9]]),
        (F.Dataset({"y": np.int64}), [types.MappingProxyType({"y": 2.9})]),
        (F.ClassLabel(num_classes=5), 2.9),
        (F.Image(), b"not png"),
        (shardwright.Audio(), b"not flac"),
        (shardwright.Audio(), "a/path.flac"),
        (shardwright.Audio(sample_rate=8000), samples.sound()),
        (F.Sequence(shardwright.Audio()), [b"not flac"]),
    ],
    ids=lambda given: " ".join(repr(given).split())[:30],
)
def test_a_value_that_would_change_names_its_key_and_feature(feature, value):
    with pytest.raises(BuildError, match=r"(?s)key 'k7'.*the feature 'x'"):
        encode(feature, value)


@pytest.mark.parametrize(
    ("feature", "value", "same"),
    [
        (np.int64, 3.0, 3),
        (np.int32, np.int64(3), 3),
        (np.bool_, 1, True),
        (np.float64, 3, 3.0),
        (np.float32, np.float64(0.1), 0.1),
        (F.Sequence(np.int64), [2**62 + 1, 1.0], np.array([2**62 + 1, 1])),
        (F.Sequence(np.uint64), [2**63 + 1, 1], np.array([2**63 + 1, 1], np.uint64)),
        (F.ClassLabel(names=["a", "b"]), np.int8(1), "b"),
        (shardwright.Audio(), bytearray(samples.sound()), samples.sound()),
    ],
    ids=lambda given: " ".join(repr(given).split())[:30],
)
def test_a_value_of_another_type_that_fits_is_stored(feature, value, same):
    assert encode(feature, value) == encode(feature, same)


def test_a_float64_that_tfds_can_only_round_is_refused():
    with pytest.raises(UsageError, match="round the feature 'x'"):
        encode(F.Scalar(np.float64, optional=True), 0.1)


def test_rounded_values_of_an_earlier_release_are_never_mixed_with_exact_ones(tmp_path):
    features, elements = {"x": np.float64}, [(0, {"x": 0.1})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "exact_features", lambda features: features)
        path = write(tmp_path, features, elements)
    assert shardwright.open(path)[0] == {"x": float(np.float32(0.1))}
    for options in ({}, {"update": True}):
        with pytest.raises(BuildError, match=r"holds x rounded to float32.*overwrite=True"):
            write(tmp_path, features, elements, **options)
    write(tmp_path, features, elements, overwrite=True)
    assert shardwright.open(path)[0] == {"x": 0.1}
