"""ArrayRecord shards, against the library that defines the format."""

import grain
import hypothesis
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import strategies as st

import shardwright
from shardwright import formats
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers.shard import ShardReader
from shardwright.schema.field import Field
from shardwright.writer.shard import Destination, write_shard
from tests.support import samples

FIELDS = [Field("data", "bytes")]
# Riegeli puts a header at each multiple of 64 KB, which may fall anywhere in a chunk.
SIZES = (
    st.integers(0, 200)
    | st.integers(16_350, 16_400)
    | st.integers(65_300, 65_600)
    | st.integers(130_700, 131_100)
)


@hypothesis.given(st.lists(SIZES, min_size=1, max_size=6))
def test_the_library_and_our_reader_find_the_same_records(tmp_path_factory, sizes):
    folder = str(tmp_path_factory.mktemp("shard"))
    examples = [{"data": bytes([number]) * size} for number, size in enumerate(sizes)]
    shard_format = formats.create("array_record", "none", FIELDS)
    shard = write_shard(examples, Destination(folder, "shard"), shard_format)
    records = ArrayRecordReader(shard.path(folder)).read_all()
    assert list(map(ExampleCodec(FIELDS).decode, records)) == examples
    assert shard.payload == sum(map(len, records))
    assert list(ShardReader(folder, shard, shard_format).read_range(0, len(sizes))) == examples


@pytest.fixture(scope="module")
def built(pets, tmp_path_factory):
    return samples.build(pets, tmp_path_factory.mktemp("out"), config="array_record", num_shards=3)


def test_tfds_and_grain_read_it_without_us(built):
    ours = samples.examples(built, "train", decode=True)
    source = tfds.builder_from_directory(built.path).as_data_source("train")
    theirs = list(grain.MapDataset.source(source))
    assert [each["label"] for each in theirs] == [each["label"] for each in ours]
    assert samples.distance(theirs[7]["image"], ours[7]["image"]) < 2
    paths = list(map(str, samples.shard_paths(built.path)))
    assert len(grain.sources.ArrayRecordDataSource(paths)) == len(shardwright.open(built.path))
