"""Plain examples with every kind of feature, nulls and nesting."""

import numpy as np

from shardwright import storage
from shardwright.formats import export as exports
from shardwright.formats.export import Layout
from shardwright.schema.field import Field, list_of
from shardwright.writer.shard import Destination, write_shard
from tests.support import samples

FRAMES = [samples.jpeg(1, (24, 16)), samples.encoded(samples.picture(2, (10, 30)), "PNG")]
FIELDS = (
    list_of("frames", "image"),
    Field("sound", "audio"),
    Field("label", "label", class_names=("=no", "yes")),
    Field("a b/é", "text", nullable=True),
    Field("big", "int", dtype="uint64"),
    Field("ratio", "double"),
    Field("half", "float"),
    Field("flag", "bool"),
    Field("when", "timestamp", unit="us", zone="UTC"),
    Field("day", "date"),
    Field("hour", "time", unit="ms"),
    Field("wait", "duration", unit="us"),
    Field("price", "decimal"),
    Field("grid", "tensor", dtype="int16", shape=(2, 2)),
    Field("points", "tensor", dtype="float32", shape=(None, 2)),
    Field("counts", "map", children=(Field("counts", "int", nullable=True),)),
    Field(
        "extra",
        "record",
        nullable=True,
        children=(Field("blob", "bytes"), list_of("tags", "text"), Field("thumb", "image")),
    ),
)
FULL = {
    **{"frames": FRAMES, "sound": b"fLaC", "label": 1, "a b/é": "ü", "big": 2**64 - 1},
    **{"ratio": 0.1, "half": 0.5, "flag": True, "when": 86_400_000_001, "day": 2, "hour": 1000},
    **{"wait": -5, "price": "1.50", "counts": {"a": 1, "b": None}},
    "grid": np.array([[1, -2], [3, 4]], np.int16),
    "points": np.array([[0.5, 1.5]], np.float32),
    "extra": {"blob": b"\0\xff", "tags": ["", "x"], "thumb": FRAMES[0]},
}
EMPTY = {
    **FULL,
    **{"frames": [], "label": -1, "a b/é": None, "counts": {}, "extra": None},
    "points": np.empty((0, 2), np.float32),
}


def export(name, folder, decoded):
    file_format = exports.create(name, Layout(FIELDS, decoded, 1 << 20))
    shards = [
        write_shard(records, Destination(f"{folder}/train", f"{n}.{name}"), file_format)
        for n, records in enumerate(file_format.split_into_files([FULL, EMPTY]))
    ]
    files = [exports.ExportedFile(shard.name, shard.examples, shard.size) for shard in shards]
    for path, data in file_format.metadata({"train": files}, f"awkward {decoded}").items():
        storage.write(f"{folder}/{path}", data)
    return folder
