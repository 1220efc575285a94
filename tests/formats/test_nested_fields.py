"""Nested, nullable and typed fields, on generated schemas: in each format, and in TensorFlow."""

import io

import fastavro
import pytest
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import BuildError, formats
from shardwright.formats.tfds.features import stored_features
from shardwright.formats.tfrecord.columns import Columns
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field, list_of
from tests.support import samples
from tests.support.nested_fields import (
    LEAVES,
    comparable,
    maybe_null,
    records,
    tables,
    values,
)
from tests.support.shards import read_backwards, write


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
