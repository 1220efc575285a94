"""Datasets of format version 1, which every later release must open. Never rewrite them."""

import datetime
import decimal
import io
import pathlib
import uuid

import pytest
import soundfile
import tensorflow_datasets as tfds

import shardwright
from shardwright.pipelines import statistics, verify
from tests.support import samples

HERE = pathlib.Path(__file__).parent / "v1"
NAMES = ["tfrecord", "tfrecord-gzip", "tfrecord-sequence", "avro", "avro-deflate"]
VALUES = {
    "label": 1,
    "text": "é",
    "bytes": b"\xff",
    "int": -(2**63),
    "uint64": 2**64 - 1,
    "float": 0.5,
    "double": 0.1,
    "bool": True,
    "timestamp": datetime.datetime(2001, 2, 3, 4, 5, 6, 7, datetime.UTC),
    "date": datetime.date(1969, 12, 31),
    "time": datetime.time(1, 2, 3),
    "duration": datetime.timedelta(seconds=90),
    "decimal": decimal.Decimal("1.10"),
    "uuid": uuid.UUID(int=1),
    "json": {"a": [1, "b"]},
    "tensor": [[0.1, 0.2]],
    "free/shape é": [[1], [2]],
    "steps": [[0.5, 1.5], []],
    "keyed": ["a", "b"],
    "records": [{"a": 1, "b": None}, None],
    "map": {"k": [1]},
}


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole(name):
    path = str(HERE / name)
    assert verify.run(path).ok
    full, null = shardwright.open(path)
    assert samples.pixels(full.pop("image")).tolist() == [[[1, 2, 3]]]
    assert soundfile.read(io.BytesIO(full.pop("audio")), dtype="int16")[0].tolist() == [1, -2, 3]
    assert repr(full) == repr(VALUES)
    assert null == dict.fromkeys(["image", "audio", *VALUES])
    assert shardwright.open(path, "test", decode=True)[0]["image"].shape == (1, 1, 3)
    assert shardwright.open(path).class_names == ["no", "yes"]
    assert [bool(each["double_is_null"]) for each in shardwright.open(path).to_tf()] == [
        False,
        True,
    ]
    assert statistics.run(path).to_dict()["nulls"]["int"] == {"test": 0, "train": 1}


def test_stock_tfds_opens_it():
    (found,) = tfds.builder_from_directory(HERE / "tfrecord").as_dataset("test")
    assert (found["double"], found["text"]) == (0.1, "é".encode())
