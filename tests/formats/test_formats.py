"""Properties that every format must have, on generated schemas and examples."""

import gzip
import io
import zlib

import fastavro
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from shardwright import formats
from shardwright.formats import DamageError
from shardwright.formats.tfrecord import shard
from shardwright.schema.field import Field, list_of
from tests.support.samples import LAYOUTS
from tests.support.shards import read_backwards, write

# Sizes around a block's, and bytes that look like a gzip reset or do not compress.
BYTES = st.one_of(
    st.binary(max_size=300),
    st.builds(
        lambda random, size: random.randbytes(size) + b"\0\0\xff\xff" * 3,
        st.randoms(use_true_random=True),
        st.sampled_from([127, 16_384, 33_000, 70_000]),
    ),
)
VALUES = {
    "bytes": BYTES,
    "image": BYTES,
    "text": st.text(max_size=20),
    "int": st.integers(-(2**63), 2**63 - 1),
    "label": st.integers(-1, 1000),
    "float": st.floats(width=32, allow_nan=False),
    "bool": st.booleans(),
}
FIELDS = st.lists(
    st.builds(
        lambda name, kind, is_list: list_of(name, kind) if is_list else Field(name, kind),
        st.text("ab_/ 1é", min_size=1),
        st.sampled_from(list(VALUES)),
        st.booleans(),
    ),
    min_size=1,
    max_size=4,
    unique_by=lambda field: field.name,
)


@st.composite
def tables(draw):
    fields = draw(FIELDS)
    columns = {
        f.name: st.lists(VALUES[f.element.kind], max_size=3) if f.children else VALUES[f.kind]
        for f in fields
    }
    return fields, draw(st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=6))


@pytest.mark.parametrize(("name", "compression"), LAYOUTS)
@given(tables())
def test_examples_come_back_exactly_and_blocks_stand_alone(name, compression, table):
    fields, examples = table
    shard_format = formats.create(name, compression, fields)
    data, index = write(shard_format, examples)
    assert repr(read_backwards(shard_format, data, index)) == repr(
        [{field.name: each[field.name] for field in fields} for each in examples]
    )
    assert write(formats.create(name, compression, fields), examples) == (data, index)


@pytest.mark.parametrize(("name", "compression"), LAYOUTS)
@given(tables(), st.data())
def test_a_flipped_bit_is_noticed_or_changes_nothing(name, compression, table, data):
    fields, examples = table
    shard_format = formats.create(name, compression, fields)
    stored, index = write(shard_format, examples)
    damaged = bytearray(stored)
    damaged[data.draw(st.integers(0, len(stored) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    try:
        found = read_backwards(shard_format, bytes(damaged), index)
    except DamageError:
        return
    assert found == examples
    assert (name, compression) != ("tfrecord", "none")  # There, every bit counts.


@pytest.mark.parametrize("compression", ["none", "gzip"])
@given(table=tables())
def test_tensorflow_reads_our_records(compression, table, tmp_path_factory):
    fields, examples = table
    path = tmp_path_factory.getbasetemp() / "one.tfrecord"
    data, index = write(formats.create("tfrecord", compression, fields), examples)
    path.write_bytes(data)
    options = "GZIP" if compression == "gzip" else ""
    records = list(tf.compat.v1.io.tf_record_iterator(str(path), options))
    for record, example in zip(records, examples, strict=True):
        features = tf.train.Example.FromString(record).features.feature
        assert set(features) == set(example)
        for field in fields:
            values = example[field.name] if field.children else [example[field.name]]
            found = getattr(features[field.name], features[field.name].WhichOneof("kind")).value
            assert list(found) == [v.encode() if isinstance(v, str) else v for v in values]
    sizes = [len(record) + 16 for record in records]
    if compression == "gzip":
        assert (index, len(gzip.decompress(data))) == (None, sum(sizes))
    else:
        assert index.decode() == "".join(f"{sum(sizes[:n])} {s}\n" for n, s in enumerate(sizes))


@pytest.mark.parametrize("compression", formats.codecs("avro"))
@given(tables())
def test_fastavro_reads_our_files(compression, table):
    fields, examples = table
    data, _ = write(formats.create("avro", compression, fields), examples)
    reader = fastavro.reader(io.BytesIO(data))
    assert reader.codec == compression.replace("none", "null")
    names = {
        field["name"]: field.get("doc", field["name"]) for field in reader.writer_schema["fields"]
    }
    assert all(name.isascii() and name.isidentifier() for name in names)
    assert [{names[key]: value for key, value in each.items()} for each in reader] == examples


def test_the_avro_schema_is_plain():
    fields = [Field("image", "image"), Field("label", "label"), Field("filename", "text")]
    data, _ = write(formats.create("avro", "none", fields), [])
    assert fastavro.reader(io.BytesIO(data)).writer_schema["fields"] == [
        {"name": "image", "type": "bytes"},
        {"name": "label", "type": "long"},
        {"name": "filename", "type": "string"},
    ]


def test_a_gzip_block_is_not_split_at_bytes_that_only_look_like_a_flush():
    shard_format = formats.create("tfrecord", "gzip", [Field("x", "int")])
    record = gzip.decompress(write(shard_format, [{"x": 1}])[0])
    inflater = zlib.decompressobj(-15)
    size = (2 * len(record)).to_bytes(2, "little")
    assert inflater.decompress(b"\0" + size + bytes(b ^ 255 for b in size) + record) == record
    assert not shard._is_flushed(inflater)
