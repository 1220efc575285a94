"""Plain examples to and from `tf.train.Example` or `SequenceExample`, without TensorFlow."""

import functools
import itertools
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardwright.formats.base import DamageError
from shardwright.formats.tfrecord import wire
from shardwright.formats.tfrecord.columns import Column, Columns, scalar_columns
from shardwright.formats.tfrecord.values import all_to_wire, has_free_shape, storing
from shardwright.schema.field import Example, Field

# TFDS's keys for lists of lists.
FLAT_VALUES, ROW_LENGTHS = "ragged_flat_values", "ragged_row_lengths_"
_SMALL = ("text", "int", "float", "double", "bool")
_BATCH_BYTES = 1 << 20


class ExampleCodec:
    """Decodes only the `wanted` fields. Holds no state, so threads can share it."""

    def __init__(self, fields: Sequence[Field], wanted: Sequence[Field] | None = None) -> None:
        self.columns = Columns(fields, wanted)
        self.is_sequence = any(field.packing == "steps" for field in fields)
        self._writers = [(_omitting_writer(c), c.in_steps) for c in self.columns.all]
        self._readers = [(c.key, _omitting_reader(c)) for c in self.columns.all]
        self._fields = wanted or fields
        # Its records are small, as a rule, so the cost of a call to Python is what counts.
        self._is_of_small_scalars = all(
            field.held_as in _SMALL and not field.omits_null for field in self._fields
        )
        self._heads = [
            wire.Heads(c.key, storing(c.field, False).list_name) for c in self.columns.all
        ]

    def encode_all(self, examples: Iterable[Example]) -> Iterator[bytes]:
        """Holds on to no large example once it is encoded."""
        if not self._is_of_small_scalars:
            return map(self.encode, examples)
        return itertools.chain.from_iterable(self._encode_in_batches(iter(examples)))

    def _encode_in_batches(self, examples: Iterator[Example]) -> Iterator[list[bytes]]:
        at_once = 1
        while batch := list(itertools.islice(examples, at_once)):
            parts: list[Iterable[bytes]] = []
            found = scalar_columns(self._fields, batch)
            for column, heads, values in zip(self.columns.all, self._heads, found, strict=True):
                encoded = all_to_wire(column.field, values)
                parts += map(heads.__getitem__, map(len, encoded)), encoded
            records = wire.messages(list(map(b"".join, zip(*parts, strict=True))))
            fitting = 1 + _BATCH_BYTES * len(batch) // sum(map(len, records))
            at_once = min(2 * at_once, fitting, 256)
            yield records

    def encode(self, example: Example) -> bytes:
        features: wire.Parts = []
        feature_lists: wire.Parts = []
        for (write, in_steps), value in zip(
            self._writers, self.columns.split(example), strict=True
        ):
            (feature_lists if in_steps else features).extend(write(value))
        return wire.message(features, feature_lists if self.is_sequence else None)

    def decode(self, record: bytes | memoryview) -> Example:
        message = parse(record)
        features, values = message.context.feature, []
        key = ""
        try:
            for key, read in self._readers:  # noqa: B007
                values.append(read(features, message))
            return self.columns.join(values)
        except (ValueError, struct.error, zlib.error) as error:
            raise DamageError(f"feature {key!r} is missing or malformed ({error})") from error


def parse(record: bytes | memoryview) -> Any:
    """A SequenceExample message. On the wire, an Example is one that has only a context."""
    message_class, decode_error = load_parser()
    try:
        return message_class.FromString(record)
    except decode_error as error:
        raise DamageError("not a tf.train.Example or SequenceExample") from error


@functools.cache
def load_parser() -> tuple[Any, type[Exception]]:
    # Late, since only readers need it and it brings in all of TFDS.
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.SequenceExample, DecodeError


def _omitting_writer(column: Column) -> Callable[[Any], Sequence[bytes]]:
    write = _writer(column)
    return (lambda value: () if value is None else write(value)) if column.omits_null else write


def _omitting_reader(column: Column) -> Callable[[Any, Any], Any]:
    key, read = column.key, _reader(column)

    def read_if_there(features: Any, message: Any) -> Any:
        present = message.feature_lists.feature_list if column.in_steps else features
        return read(features, message) if key in present else None

    return read_if_there if column.omits_null else read


def _writer(column: Column) -> Callable[[Any], Sequence[bytes]]:
    key, depth = column.key, len(column.lists)
    list_name, pack, _, to_wire = storing(column.field, depth > 0)

    def feature(values: Sequence[Any]) -> wire.Parts:
        return wire.feature(list_name, pack(values))

    def write_ragged(rows: Sequence[Any]) -> wire.Parts:
        parts = []
        for level in range(depth - 1):
            lengths = wire.feature("int64_list", list(map(len, rows)))
            parts += wire.entry(f"{key}/{ROW_LENGTHS}{level}", lengths)
            rows = list(itertools.chain.from_iterable(rows))
        return parts + wire.entry(f"{key}/{FLAT_VALUES}", feature(rows))

    if column.in_steps:
        return lambda steps: wire.entry(
            key, wire.feature_list([feature(step if depth > 1 else [step]) for step in steps])
        )
    if depth:
        return write_ragged if depth > 1 else lambda values: wire.entry(key, feature(values))
    if has_free_shape(column.field):
        return lambda array: [
            *wire.entry(f"{key}/shape", wire.feature("int64_list", array.shape)),
            *wire.entry(f"{key}/value", feature([array])),
        ]
    if to_wire is None:
        return lambda value: wire.entry(key, feature([value]))
    heads = wire.Heads(key, list_name)
    return lambda value: (heads[len(data := to_wire(value))], data)


def _reader(column: Column) -> Callable[[Any, Any], Any]:
    key, depth = column.key, len(column.lists)
    list_name, _, unpack, _ = storing(column.field, depth > 0)

    def values(feature: Any) -> list[Any]:
        return unpack(_entries(feature, list_name))

    def one(feature: Any) -> Any:
        (value,) = values(feature)
        return value

    def read_steps(_: Any, message: Any) -> list[Any]:
        steps = message.feature_lists.feature_list.get(key)
        if steps is None:
            raise ValueError("no such list")
        return list(map(values if depth > 1 else one, steps.feature))

    def read_ragged(features: Any, _: Any) -> list[Any]:
        rows = values(features[f"{key}/{FLAT_VALUES}"])
        for level in reversed(range(depth - 1)):
            lengths = _entries(features[f"{key}/{ROW_LENGTHS}{level}"], "int64_list")
            bounds = [0, *itertools.accumulate(lengths)]
            if bounds[-1] != len(rows):
                raise ValueError("its row lengths do not add up")
            rows = [rows[start:stop] for start, stop in itertools.pairwise(bounds)]
        return rows

    if column.in_steps:
        return read_steps
    if depth:
        return read_ragged if depth > 1 else lambda features, _: values(features[key])
    if has_free_shape(column.field):
        return lambda features, _: one(features[f"{key}/value"]).reshape(
            _entries(features[f"{key}/shape"], "int64_list")
        )
    return lambda features, _: one(features[key])


def _entries(feature: Any, list_name: str) -> list[Any]:
    entries = getattr(feature, list_name).value[:]
    if not entries and not feature.HasField(list_name):
        raise ValueError(f"no {list_name}")
    return entries
