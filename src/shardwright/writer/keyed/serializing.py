"""Turns the examples of a split into `tf.train.Example`s, and gathers their statistics.

An example is *taken* as soon as it is given, and a batch of them is serialized later. Rows of plain
numbers and text become Arrow columns, for the column writers. Media, tensors and unusual values are
encoded one by one, by TFDS's features or else by the fields. Both ways give the same bytes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.formats import record_arrays, row_writers
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.tfds.encoder import Serialized
from shardwright.formats.tfrecord.batch_encoding import ExampleEncoder
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.media import MediaOptions
from shardwright.schema import given
from shardwright.schema.batches import UnfitError
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import MEDIA, Example, Field, StoredExample, walk
from shardwright.schema.traversal import Converter, make_sizer, map_leaves

_HEADERS_ONLY = MediaOptions(check="header")
_NOT_IN_COLUMNS = frozenset({"map", "tensor", *MEDIA})


class OneByOne(Protocol):
    """Encodes examples of any kind."""

    size: int  # About how many bytes it has captured. The caller resets it.

    def capture(self, example: Any) -> Any:
        """Returns what shares nothing with the example, and is not a plain dict."""

    def serialize(self, captured: Sequence[Any]) -> Serialized: ...


class Serializer:
    """Uses columns if `is_plain`, which says that `one_by_one` stores usual values unchanged."""

    def __init__(self, fields: Sequence[Field], one_by_one: OneByOne, is_plain: bool) -> None:
        self.fields, self._one_by_one = fields, one_by_one
        is_flat = _NOT_IN_COLUMNS.isdisjoint(field.kind for field in walk(fields))
        self.uses_columns = is_plain and is_flat and row_writers.can_write(fields)
        self._copier = given.RowCopier(fields)
        if self.uses_columns:
            self._converters, self._encoder = given.Converters(fields), ExampleEncoder(fields)

    @property
    def size(self) -> int:
        """About how many bytes it has taken since the last `reset_size`."""
        return self._copier.size + self._one_by_one.size

    def reset_size(self) -> None:
        self._copier.size = self._one_by_one.size = 0

    def take(self, example: Any) -> Any:
        """Returns what `serialize` needs. The example, and any file that it names, may then go."""
        if not self.uses_columns:
            return self._one_by_one.capture(example)
        try:
            return self._copier.copy(example)
        except UnfitError:
            pass  # An error of the next line must not seem to follow from this one.
        return self._one_by_one.capture(example)

    def serialize(self, taken: list[Any]) -> Serialized:
        if set(map(type, taken)) == {dict}:
            stored = self._converters.from_rows(taken)
            if stored is not None:
                return self._serialize_stored(stored)
        capture = self._one_by_one.capture
        return self._one_by_one.serialize([capture(t) if type(t) is dict else t for t in taken])

    def serialize_arrow(self, batch: pa.RecordBatch) -> Serialized | None:
        """Returns None if it must be given the `rows_of` the batch instead."""
        if not self.uses_columns:
            return None
        stored = self._converters.from_arrow(given.with_columns(batch, self.fields))
        return None if stored is None else self._serialize_stored(stored)

    def rows_of(self, batch: pa.RecordBatch) -> Iterator[Example]:
        if not isinstance(self._one_by_one, FieldEncoder):  # The fields may not be what it takes.
            return iter(batch.to_pylist())
        return given.rows_of(given.with_columns(batch, self.fields), self.fields)

    def _serialize_stored(self, batch: pa.RecordBatch) -> Serialized:
        collector = StatisticsCollector(self.fields)
        collector.add(batch)
        return Serialized(self._encoder.encode(batch), None, collector.statistics(), set())


class FieldEncoder:
    """Is the `OneByOne` of examples that have the values that `shardwright.open` gives."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.size = 0
        self._fields, self._codec = fields, ExampleCodec(fields)
        self._encode, self._size_of = make_encoder(fields), make_sizer(fields)
        self._check_media = map_leaves(fields, _header_check)

    def capture(self, example: Any) -> StoredExample:
        try:
            stored = self._encode(example)
        except TypeError as error:  # Here the data is at fault, and not any code.
            raise BadInputError(str(error)) from error
        self.size += self._size_of(stored)
        return StoredExample(self._check_media(stored) if self._check_media else stored)

    def serialize(self, captured: Sequence[StoredExample]) -> Serialized:
        collector = StatisticsCollector(self._fields)
        records = record_arrays.of(list(self._codec.encode_all(map(collector.add, captured))))
        of_media = np.frombuffer(collector.fingerprints, np.uint64) if self._check_media else None
        return Serialized(records, of_media, collector.statistics(), set())


def _header_check(field: Field) -> Converter | None:
    """Unlike a build, it converts nothing."""
    if field.kind not in MEDIA:
        return None
    codec = field.codec()

    def check(data: bytes) -> bytes:
        if field.kind == "audio":
            codec.prepare(data, _HEADERS_ONLY)
        else:
            codec.measure(data)
        return bytes(data)

    return check
