"""Writes and reads one shard in memory."""

import io

from shardwright.formats import Block


class InMemory:
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, size):
        return self.data[offset : offset + size]


def write(shard_format, examples):
    out = io.BytesIO()
    index = shard_format.write(iter(examples), out.write)
    return out.getvalue(), index


def read_backwards(shard_format, data, index):
    examples = []
    for row in shard_format.locate(InMemory(data), index).tolist()[::-1]:
        block = Block(*row)
        examples[:0] = shard_format.parse(data[block.offset : block.offset + block.size], block)
    return examples
