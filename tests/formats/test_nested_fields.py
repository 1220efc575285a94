"""Nested, nullable and typed fields, on generated schemas: in each format, and in TensorFlow."""

import io
import math

import fastavro
import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shardwright import BuildError, formats
from shardwright.formats.tfds.features import stored_features
from shardwright.formats.tfrecord.columns import Columns
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field, list_of
from tests.formats.test_formats import read_backwards, write
from tests.support import samples

INT64 = st.integers(-(2**63), 2**63 - 1)
LEAVES = {
    Field("", "text"): st.text(max_size=4),
    Field("", "bytes"): st.binary(max_size=4),
    Field("", "bool"): st.booleans(),
    Field("", "int"): INT64,
    Field("", "int", dtype="int8"): st.integers(-128, 127),
    Field("", "int", dtype="uint64"): st.integers(0, 2**64 - 1),
    Field("", "float"): st.floats(width=32, allow_nan=False),
    Field("", "double"): st.floats(),
    Field("", "timestamp", unit="ns", zone="UTC"): INT64,
    Field("", "timestamp", unit="us"): INT64,
    Field("", "date"): st.integers(-(2**31), 2**31 - 1),
    Field("", "tensor", dtype="int32", shape=(2,)): arrays.arrays("int32", 2),
    Field("", "tensor", dtype="float64", shape=(2,), packing="zlib"): arrays.arrays("float64", 2),
}
NAMES = st.sampled_from(["a", "b c", "é", "1", "a_is_null", "x/y"])


def records(parts):
    return st.dictionaries(NAMES, parts, min_size=1, max_size=3).map(
        lambda named: Field(
            "", "record", children=tuple(f.replace(name=n) for n, f in named.items())
        )
    )


def maybe_null(fields):
    return st.builds(
        lambda field, nullable: field.replace(nullable=nullable), fields, st.booleans()
    )


TYPES = st.recursive(
    maybe_null(st.sampled_from(list(LEAVES))),
    lambda inner: maybe_null(
        inner.map(lambda field: list_of("", field))
        | inner.map(lambda field: Field("", "map", children=(field,)))
        | records(inner)
    ),
    max_leaves=4,
)


def values(field):
    if field.kind == "record":
        present = st.fixed_dictionaries({child.name: values(child) for child in field.children})
    elif field.kind == "list":
        present = st.lists(values(field.element), max_size=3)
    elif field.kind == "map":
        present = st.dictionaries(st.text(max_size=2), values(field.element), max_size=2)
    else:
        present = LEAVES[field.replace(name="", nullable=False)]
    return st.none() | present if field.nullable else present


@st.composite
def tables(draw):
    whole = draw(records(TYPES))
    drawn = draw(st.lists(values(whole), min_size=1, max_size=4))
    return whole.children, drawn


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(comparable, value.tolist() if isinstance(value, np.ndarray) else value))
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return "nan" if math.isnan(value) else value.hex()
    return value.encode() if isinstance(value, str) else value


@pytest.mark.parametrize("name", formats.NAMES)
@settings(max_examples=150)
@given(tables())
def test_values_come_back_exactly_and_one_feature_can_be_read_alone(name, table):
    fields, examples = table
    assert tuple(Field.from_dict(field.to_dict()) for field in fields) == fields
    data, index = write(formats.create(name, "none", fields), examples)
    found = read_backwards(formats.create(name, "none", fields), data, index)
    assert comparable(found) == comparable(examples)
    last = fields[-1].name
    alone = read_backwards(formats.create(name, "none", fields, fields[-1:]), data, index)
    assert comparable(alone) == comparable([{last: each[last]} for each in examples])


@settings(max_examples=40)
@given(tables())
def test_stock_tfds_reads_every_column(table):
    fields, examples = table
    codec = ExampleCodec(fields)
    features = tfds.features.FeatureConnector.from_json(stored_features(fields, {}))
    parsed = features.deserialize_example(codec.encode(examples[0]))
    for column, value in zip(codec.columns.all, codec.columns.split(examples[0]), strict=True):
        found = parsed
        for key in column.path:
            found = found[key]
        assert comparable(samples.as_python(found)) == comparable(value)


SCALARS = [field for field in LEAVES if field.kind not in ("bytes", "tensor")]


@given(records(maybe_null(st.sampled_from(SCALARS))), st.data())
def test_rows_that_are_encoded_together_give_the_same_bytes(whole, data):
    codec, examples = ExampleCodec(whole.children), data.draw(st.lists(values(whole), max_size=9))
    assert list(codec.encode_all(examples)) == list(map(codec.encode, examples))


def test_a_null_is_marked_beside_its_column_under_a_free_name():
    fields = [
        Field("a", "int", nullable=True),
        Field("a_is_null", "text"),
        list_of("b", Field("", "double", nullable=True), nullable=True),
    ]
    keys = [column.key for column in Columns(fields).all]
    assert keys == ["a", "a_is_null_", "a_is_null", "b", "b_item_is_null", "b_is_null"]


def test_two_features_with_one_key_are_refused():
    with pytest.raises(BuildError, match="'a/b'"):
        Columns([Field("a/b", "int"), Field("a", "record", children=(Field("b", "int"),))])


def test_avro_has_logical_types_and_null_unions_for_other_readers():
    fields = [Field("t", "timestamp", unit="us", zone="UTC"), Field("n", "int", nullable=True)]
    data, _ = write(formats.create("avro", "none", fields), [{"t": 1, "n": None}])
    (record,) = fastavro.reader(io.BytesIO(data))
    assert (record["t"].isoformat(), record["n"]) == ("1970-01-01T00:00:00.000001+00:00", None)
