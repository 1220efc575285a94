"""Tables for the tests of streaming: each row has its own number, and they are stored sorted."""

import dataclasses

import numpy as np
import tensorflow_datasets as tfds

import shardwright
from shardwright import formats
from shardwright.formats import manifest
from shardwright.writer.shard import Destination, write_shard
from tests.support import samples


@dataclasses.dataclass
class Numbers:
    root: str

    def list(self):
        items = [
            shardwright.Item("train", name, (shardwright.FileRange(name, 7),))
            for name in ("even", "odd")
        ]
        return shardwright.Listing(items)

    def load(self, item, files):
        for number in range(item.key == "odd", int(files[0].read()), 2):
            yield {"number": number, "text": f"row {number} " * 4}


class Rows(shardwright.Builder):
    def source(self, root):
        return Numbers(root)

    def features(self, listing):
        return tfds.features.FeaturesDict({"number": np.int64, "text": tfds.features.Text()})


def build(folder, count, data_dir=None, **options):
    """Two shards: one of the even numbers below `count`, and one of the odd ones."""
    source = samples.write_files(folder / "in", dict.fromkeys(["even", "odd"], b"%7d" % count))
    return samples.build(source, data_dir or folder, Rows, num_shards=2, **options).path


def store(folder, fields, examples, name="tfrecord", compression="none"):
    """Writes stored examples as a dataset of two shards, without a build, and opens it."""
    shard_format, half = formats.create(name, compression, fields), -(-len(examples) // 2)
    shards = tuple(
        write_shard(part, Destination(str(folder), f"rows-train.{name}-{n}-of-2"), shard_format)
        for n, part in enumerate([examples[:half], examples[half:]])
        if part
    )
    settings = {"format": name, "compression": compression}
    described = manifest.Manifest("rows", settings, tuple(fields), {"train": shards})
    (folder / manifest.FILE_NAME).write_bytes(described.to_json())
    return shardwright.open(folder)
