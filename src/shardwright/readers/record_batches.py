"""Reads any dataset as Arrow record batches, from which `batches` and `to_tf` make their own."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.formats.serialized import Serialized
from shardwright.formats.tfrecord.batch_layout import BatchLayout
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example

# A group spreads the cost of Python's calls over many records, and still fits the CPU's cache.
_GROUP_BYTES = 2 << 20


def group_size(dataset: DatasetView, multiple: int) -> int:
    """Returns how many examples to decode together."""
    return multiple * max(1, _GROUP_BYTES // dataset.unpacked_example_size() // multiple)


class Group(NamedTuple):
    """Examples that have been read, and are decoded together."""

    indexes: np.ndarray
    decode: Callable[[], pa.RecordBatch]


class RecordBatchReader:
    """Decodes whole columns in C where it can, and otherwise converts stored examples."""

    def __init__(self, dataset: DatasetView) -> None:
        self._dataset = dataset
        self.layout = BatchLayout(dataset.manifest.fields, dataset.fields)
        self._decoder = dataset.selection.column_decoder()

    def read(self, indexes: np.ndarray) -> pa.RecordBatch:
        (group,) = self.read_window(indexes, len(indexes))
        return group.decode()

    def read_window(self, indexes: np.ndarray, multiple: int) -> list[Group]:
        """Returns the examples, cut at multiples of `multiple`, with the last group first."""
        size = group_size(self._dataset, multiple)
        cuts = [slice(start, start + size) for start in reversed(range(0, len(indexes), size))]
        records = self._dataset.read_serialized(indexes) if self._decoder else None
        examples = [] if records else self._dataset.read_many(indexes)
        groups = []
        for cut in cuts:
            if records:
                part = records._replace(spans=records.spans[cut])
                decode = functools.partial(self._decode, indexes[cut], part)
            else:
                decode = functools.partial(self._convert, examples[cut])
            groups.append(Group(indexes[cut], decode))
        return groups

    def _decode(self, indexes: np.ndarray, records: Serialized) -> pa.RecordBatch:
        arrays = self._decoder.decode(records) if self._decoder else None
        if arrays:
            return self.layout.batch(arrays)
        return self._convert(self._dataset.read_many(indexes))

    def _convert(self, examples: list[Example]) -> pa.RecordBatch:
        return self.layout.batch(self.layout.from_examples(examples))
