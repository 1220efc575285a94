"""Runs of records that are decoded together give the values of records that are parsed alone."""

import dataclasses
import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import formats
from shardwright.errors import DatasetError
from shardwright.formats import export, index, manifest
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers import integrity
from shardwright.readers.parts import PartReader
from shardwright.readers.view import view_of
from shardwright.schema import batch_rows, batches, decoding, typed_batches
from shardwright.schema.field import Field, list_of
from shardwright.storage import checksums
from tests.support import awkward, rows
from tests.support.nested_fields import comparable, tables

UNUSUAL = {
    Field("free", "tensor", dtype="int8", shape=(None, None), nullable=True): [
        np.zeros((0, 3), np.int8),
        np.arange(6, dtype=np.int8).reshape(3, 2),
    ],
    Field("columns", "tensor", dtype="float16", shape=(2, None)): [
        np.ones((2, 1), np.float16),
        np.arange(4, dtype=np.float16).reshape(2, 2),
    ],
    Field("mask", "tensor", dtype="bool", shape=(2,)): [np.array([True, False])] * 2,
    list_of("keyed", "text", shape=(2,), packing="keyed"): [["a", "b"], ["c", ""]],
    Field("short", "float", dtype="float16", nullable=True): [None, 0.5],
    Field("any", "json", nullable=True): ['{"a": [1]}', None],
}
FIELDS = (*awkward.FIELDS, *UNUSUAL)
EXAMPLES = [
    {**common, **{field.name: values[number] for field, values in UNUSUAL.items()}}
    for number, common in enumerate([awkward.FULL, awkward.EMPTY])
]


def described(value):
    """Also tells apart the types of equal values."""
    if isinstance(value, dict):
        return [(key, described(each)) for key, each in value.items()]
    if isinstance(value, list):
        return list(map(described, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable
    return repr(value)


def check_reads(dataset):
    size = len(dataset)
    alone = [described(dataset[n]) for n in range(size)]
    assert described(list(dataset)) == alone
    assert described(list(dataset[1:-1])) == alone[1:-1]
    assert described(list(dataset[::-1])) == alone[::-1]
    indexes = np.random.default_rng(0).integers(-size, size, 50)
    assert described(dataset[indexes]) == [alone[n] for n in indexes]
    view = view_of(dataset)
    assert described(list(view.read_all())) == described(list(map(view.read, range(size))))


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
@settings(max_examples=20)
@given(table=tables())
def test_generated_tables(tmp_path_factory, name, table):
    fields, examples = table
    dataset = rows.store(tmp_path_factory.mktemp("t"), fields, examples * 3, name)
    check_reads(dataset)
    batch = batch_rows.from_examples(examples, fields)
    assert comparable(batch_rows.to_examples(batch, fields)) == comparable(examples)
    target = typed_batches.schema(fields)
    (ours,) = typed_batches.grouped(view_of(dataset).read_stored(), fields, target, 1 << 20)
    ours.validate(full=True)
    expected = pa.RecordBatch.from_pylist(with_lists(examples * 3), target)
    assert ours.equals(expected) or "nan" in repr(examples)  # To Arrow, no two are equal.


def with_lists(value):
    if isinstance(value, dict):
        return {key: with_lists(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("layout", [*formats.NAMES, "tfrecord gzip", "avro deflate"])
def test_every_kind_of_feature_is_read_in_batches(tmp_path, layout):
    dataset = rows.store(tmp_path, FIELDS, EXAMPLES * 20, *layout.split())
    assert not any(isinstance(each, dict) for each in view_of(dataset).read_stored())
    check_reads(dataset)
    check_reads(shardwright.open(tmp_path, decode=True, features=["frames", "grid"])[:3])
    check_reads(shardwright.open(tmp_path, decode=True, features=["free", "mask", "day"]))


def test_a_batch_of_any_feature_has_the_statistics_of_its_examples():
    columns = {field: [example[field.name] for example in EXAMPLES] for field in FIELDS}
    scalar = Field("scalar", "tensor", dtype="float64", shape=(), packing="zlib")
    columns[scalar] = [np.array(0.1), np.array(0.2)]
    columns[Field("tags", "map", children=(Field("tags", "text"),))] = [{"b": "é", "a": ""}, {}]
    for field, values in columns.items():
        examples = [{field.name: value} for value in values]
        alone, together = StatisticsCollector([field]), StatisticsCollector([field])
        for example in examples:
            alone.add(example)
        together.add(batch_rows.from_examples(examples, [field]))
        assert together.fingerprints == alone.fingerprints, field
        assert together.statistics() == alone.statistics(), field


@pytest.mark.parametrize("name", export.NAMES)
@pytest.mark.parametrize("decoded", [False, True])
def test_an_export_of_batches_equals_that_of_single_examples(tmp_path, name, decoded):
    view = view_of(rows.store(tmp_path, FIELDS, EXAMPLES * 2))

    def exported(stored):
        file_format, parts = export.create(name, export.Layout(FIELDS, decoded, 1 << 20)), []
        file_format.write(next(file_format.split_into_files(stored)), parts.append)
        data = b"".join(parts)
        return pq.read_table(pa.BufferReader(data)) if name == "parquet" else data

    assert exported(view.read_stored()) == exported(map(view.read, range(4)))


def test_typed_batches_have_arrows_own_types(tmp_path):
    rows.store(tmp_path, FIELDS, EXAMPLES * 2)
    reader = PartReader(str(tmp_path), None, False, None)
    batch, _ = (batch for part in reader.list() for batch in reader.read_batches(part))
    first, second = batch.to_pylist(maps_as_pydicts="strict")
    assert first == {
        **shardwright.open(tmp_path)[0],
        **{"price": "1.50", "any": '{"a": [1]}', "free": {"shape": [0, 3], "value": []}},
    }
    assert first["day"] == datetime.date(1970, 1, 3)
    assert (second["extra"], second["columns"]) == (None, [[0, 1], [2, 3]])
    assert batch.schema.field("grid").type == pa.list_(pa.list_(pa.int16()))


@given(
    kind=st.sampled_from(["date", "time", "duration", "timestamp"]),
    unit=st.sampled_from(["s", "ms", "us", "ns"]),
    zone=st.sampled_from([None, "UTC", "+05:30", "Europe/Paris"]),
    ticks=st.lists(st.integers(-(2**31), 2**31 - 1), max_size=2),
    scale=st.sampled_from([1, 1000, 10**9]),
)
def test_many_times_are_decoded_as_one_is(kind, unit, zone, ticks, scale):
    field = Field("t", kind, unit=unit, zone=zone if kind == "timestamp" else None)
    for values in (np.array(ticks, np.int64) * scale, np.array(ticks, np.int64) % 86_401):
        alone = list(map(decoding.value_decoder(False, field), values.tolist()))
        assert described(decoding.times(field, values)) == described(alone)


def test_a_list_of_indexes_gives_separate_examples(tmp_path):
    dataset = rows.store(tmp_path, [list_of("n", "int")], [{"n": [n]} for n in range(9)])
    for indexes in ([3, -1, 3], [3, -1, 3] * 20):
        first, last, again, *_ = dataset[indexes]
        first["n"].clear()
        assert (last, again) == ({"n": [8]}, {"n": [3]})
    assert dataset[[]] == []
    with pytest.raises(IndexError, match="no example 9 among 9"):
        dataset[[0, 9]]
    with pytest.raises(TypeError, match="not a mask"):
        dataset[np.ones(9, bool)]


@pytest.mark.parametrize(
    ("stored", "problem"),
    [({"a": [1, 2], "b": [b"x"]}, "is malformed"), ({"a": [1], "b": [b"\xff"]}, "not UTF-8")],
)
def test_a_record_that_does_not_fit_is_named_after_those_before_it(tmp_path, stored, problem):
    pair = Field("", "record", children=(Field("a", "int"), Field("b", "text")))
    apart = Field("pairs", "record", children=(list_of("a", "int"), list_of("b", "bytes")))
    examples = [{"pairs": [{"a": n, "b": "x"}]} for n in range(200)]
    examples[70] = ExampleCodec([apart]).encode({"pairs": stored})
    dataset, read = rows.store(tmp_path, [list_of("pairs", pair)], examples), []
    with pytest.raises(DatasetError, match=f"record 70: .*{problem}") as raised:
        read.extend(dataset)
    assert read == examples[:70]
    with pytest.raises(DatasetError, match=f"record 70: .*{problem}"):
        dataset[range(100)]
    described = manifest.load(str(tmp_path))
    first = next(described.shards)
    assert integrity.shard_problems(str(tmp_path), described, first) == [str(raised.value)]


@pytest.mark.parametrize(("layout", "column"), [("tfrecord none", 1), ("avro deflate", 2)])
def test_verify_finds_an_index_that_is_wrong_only_between_two_blocks(tmp_path, layout, column):
    examples = [{"text": str(n) * 1000} for n in range(200)]
    rows.store(tmp_path, [Field("text", "text")], examples, *layout.split())
    described = manifest.load(str(tmp_path))
    shard = next(described.shards)
    path = tmp_path / shard.index.name
    blocks = np.loadtxt(path, np.int64)
    blocks[1:3, column] += [1, -1]
    path.write_bytes(index.encode(map(tuple, blocks.tolist())))
    crc = checksums.as_hex(checksums.crc32c(path.read_bytes()))
    changed = manifest.StoredFile(shard.index.name, path.stat().st_size, crc)
    shard = dataclasses.replace(shard, index=changed)
    (problem,) = integrity.shard_problems(str(tmp_path), described, shard)
    assert f"{shard.name}, record" in problem


def test_a_null_among_scalar_tensors_does_not_round_the_others(tmp_path):
    field = Field("id", "tensor", dtype="int64", shape=(), packing="bytes", nullable=True)
    examples = [{"id": None}, {"id": np.array(2**53 + 1)}] * 4
    dataset = rows.store(tmp_path, [field], examples, "avro")
    assert [example["id"] for example in dataset] == [None, 2**53 + 1] * 4


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_batch_with_a_matrix_and_any_float_is_written_as_its_examples_are(name, dtype):
    fields = [Field("grid", "tensor", dtype="int8", shape=(2, 2)), Field("x", "float", dtype=dtype)]
    examples = [{"grid": np.eye(2, dtype=np.int8), "x": x} for x in (0.5, -np.inf, np.nan, -0.0)]
    alone, together = [], []
    shard_format = formats.create(name, "none", fields)
    shard_format.write(examples, alone.append)
    shard_format.write([batch_rows.from_examples(examples, fields)], together.append)
    assert b"".join(together) == b"".join(alone)


@pytest.mark.parametrize(("dtype", "unfit"), [(None, -1e39), ("float16", 1e5), ("float16", 0.1)])
def test_a_float_that_needs_more_than_a_cast_leaves_its_batch_to_the_rows(dtype, unfit):
    batch = pa.record_batch({"x": [np.inf, None, np.nan, unfit]})
    assert batches.as_stored(batch, [Field("x", "float", dtype=dtype, nullable=True)]) is None
