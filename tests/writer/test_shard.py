"""`write_shard` and `commit` on their own, with no source, plan or Beam."""

import numpy as np
import pyarrow as pa
import pytest

from shardwright import BuildError, formats
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers.shard import ShardReader
from shardwright.schema.field import Field, list_of
from shardwright.writer.commit import commit
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace
from tests.support import samples

FIELDS = (
    Field("n", "int", nullable=True),
    Field("notes", "json"),
    list_of("words", "text"),
    Field("point", "tensor", dtype="float32", shape=(2,)),
)
ROWS = [
    {"n": n or None, "notes": '{"a": 1}', "words": ["é"] * n, "point": np.full(2, n, "float32")}
    for n in range(6)
]


@pytest.mark.parametrize(("name", "compression"), samples.LAYOUTS)
def test_dicts_and_arrow_batches_give_the_same_shard(name, compression, tmp_path):
    shard_format = formats.create(name, compression, FIELDS)
    plain = write_shard(ROWS, Destination(f"{tmp_path}/a", "s"), shard_format)
    mixed = [ROWS[0], pa.RecordBatch.from_pylist(ROWS[1:5]), ROWS[5]]
    assert write_shard(mixed, Destination(f"{tmp_path}/b", "s"), shard_format) == plain
    assert samples.contents(tmp_path / "a") == samples.contents(tmp_path / "b")
    read = ShardReader(f"{tmp_path}/b", plain, shard_format).read_range(0, 6)
    assert [row["n"] for row in read] == [None, 1, 2, 3, 4, 5]


def test_serialized_records_are_stored_as_they_are(tmp_path):
    shard_format = formats.create("tfrecord", "none", FIELDS)
    serialized = list(map(ExampleCodec(FIELDS).encode, ROWS))
    shards = [
        write_shard(records, Destination(f"{tmp_path}/{n}", "s"), shard_format)
        for n, records in enumerate([ROWS, serialized, [*serialized[:3], *ROWS[3:]]])
    ]
    assert shards == [shards[0]] * 3
    assert shards[0].examples == 6


def test_a_failing_input_leaves_no_file(tmp_path):
    records = (1 / n and ROWS[n] for n in (1, 0))
    with pytest.raises(ZeroDivisionError):
        write_shard(
            records, Destination(str(tmp_path), "s"), formats.create("avro", "none", FIELDS)
        )
    assert samples.contents(tmp_path) == {}


def test_a_commit_publishes_the_given_shards_and_nothing_else(tmp_path):
    workspace, shard_format = Workspace(f"{tmp_path}/v"), formats.create("avro", "none", FIELDS)
    kept, stray = (write_shard(ROWS, Destination(workspace.output, n), shard_format) for n in "ab")
    commit([kept], workspace, {"done": b"1"}, markers=["done"])
    assert samples.contents(workspace.target).keys() == {"a", "index/a.blocks", "done"}
    write_shard(ROWS[1:], Destination(workspace.output, "b"), shard_format)
    with pytest.raises(BuildError, match="b was removed or changed"):
        commit([stray], workspace, {"done": b"2"}, markers=["done"])
    assert samples.contents(workspace.target)["done"] == b"1"
