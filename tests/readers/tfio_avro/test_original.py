"""Holds our results to TensorFlow I/O's recorded ones, but for the differences in the docs."""

import json
import os
import types

import fastavro
import pytest
import tensorflow as tf

from shardwright import ShardwrightError
from shardwright.readers.tfio_avro.dataset import make_avro_record_dataset
from shardwright.readers.tfio_avro.features import VarLenFeatureWithRank
from tests.readers.tfio_avro import cases, record_original, run_case

API = types.SimpleNamespace(
    make_avro_record_dataset=make_avro_record_dataset, VarLenFeatureWithRank=VarLenFeatureWithRank
)
ORIGINAL = record_original.recorded()


def ints(values):
    return ["int32", values]


def sparse(indices, values, shape, dtype="int32"):
    return {"indices": indices, "values": [dtype, values], "shape": shape}


BOTH = [ints([1, 2]), ["string", ["p", "q"]]]
# Where the original fails or is wrong: our one batch, in the order of its keys.
OURS = {
    "int as int64": [["int64", [1]]],
    "float as float64": [["float64", [0.5]]],
    "scalar as shape [1]": [ints([[1], [2]])],
    "scalar as varlen": [sparse([[0, 0], [1, 0]], [1, 2], [2, 1])],
    "only null": [ints([7])],
    "null record": [ints([1, 9])],
    "null array": [sparse([[0, 0], [2, 0]], [1, 2], [3, 1])],
    "null item": [sparse([[0, 0], [0, 2]], [1, 2], [1, 3])],
    "null item, dense": [ints([[1, 9]])],
    "union of floats": [["float64", [0.5, 0.1]]],
    "branch in an array": [sparse([[0, 0], [0, 2]], [1, 3], [2, 3])],
    "dense of one as a scalar": [ints([1, 3])],
    "dense, reshaped": [ints([[[1, 2], [3, 4]]])],
    "dense, padded with a scalar": [ints([[1, 2, 0], [0, 0, 0], [3, 4, 5], [6, 0, 0]])],
    "index past the end, with a default": [ints([4, 0])],
    "map, no such key, with a default": [ints([1, 0])],
    "filter from the top": [sparse([[0, 0], [0, 1], [1, 0]], [30, 50, 60], [3, 2])],
    "sparse, index too large": "error",
    "string read as bytes": [["string", ["a"]]],
    "enum with a default": [["string", ["A", "Z"]]],
    "field renamed": [ints([1, 2])],
    "record renamed": [ints([1, 2])],
    "zstandard": BOTH,
    "bzip2": BOTH,
    "xz": BOTH,
}


@pytest.mark.parametrize("name", cases.CASES)
def test_a_call_gives_what_the_original_does(name, tmp_path):
    arguments = cases.arguments(name, tmp_path)
    try:
        found = run_case.run(API, arguments)
    except ShardwrightError:
        found = "error"
    except tf.errors.OpError as error:
        if "DatasetError" not in error.message:
            raise
        found = "error"
    if name in OURS:
        assert found not in ORIGINAL[name]
        assert OURS[name] == (found if found == "error" else [*found[0].values()])
    elif found == "error":
        assert "error" in ORIGINAL[name] or ORIGINAL[name] == ["crash"]
    else:
        assert found in ORIGINAL[name]


@pytest.mark.skipif("TFIO_PYTHON" not in os.environ, reason="run by `make compare-tfio`")
def test_real_files_against_the_original_itself(shared_data):
    text, number = cases.fixed("string"), cases.fixed("int32", default=-100)
    weather = {"station": text, "time": cases.fixed("int64"), "temp": number}
    wanted = [
        *((name, weather) for name in ("weather", "weather-deflate", "weather-snappy")),
        ("train", {"label": number, "dataType": text, "features[0]": number}),
        ("train", {"features[*]": cases.varlen("int32")}),
        ("withUnion", {"data1:int": number, "data1:string": cases.fixed("string", default="")}),
    ]
    calls = []
    for name, features in wanted:
        with open(shared_data / f"avro/{name}.avro", "rb") as file:
            schema = json.dumps(fastavro.reader(file).writer_schema)
        call = {"file_pattern": file.name, "features": features, "reader_schema": schema}
        calls.append(call | {"batch_size": 4, "shuffle": False, "num_epochs": 1})
    runs = [
        record_original.run(os.environ["TFIO_PYTHON"], calls, heap)
        for heap in record_original.HEAPS
    ]
    for call, first, second in zip(calls, *runs, strict=True):
        assert run_case.run(API, call) in first + second
