"""Encodes and decodes `tf.train.Example` and `SequenceExample`, without TensorFlow."""

import functools
import itertools
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.formats.base import DamageError
from shardwright.formats.serialized import ColumnDecoder, fast_path
from shardwright.formats.tfrecord import views, wire
from shardwright.formats.tfrecord.columns import (
    FLAT_VALUES,
    ROW_LENGTHS,
    Column,
    Columns,
    scalar_columns,
    stored_keys,
)
from shardwright.formats.tfrecord.values import all_to_wire, has_free_shape, value_codec
from shardwright.schema.field import Example, Field

_SMALL = ("text", "int", "float", "double", "bool")
_BATCH_BYTES = 1 << 20
_LIST_NAMES = {bytes: "bytes_list", float: "float_list", int: "int64_list"}

# It takes the values of each of a record's features, and its feature lists as protobuf gives them.
_Reader = Callable[[Mapping[str, list[Any]], Mapping[str, Any]], Any]


class NotTextError(DamageError):
    """The text under `key` is not UTF-8, which TFDS's Text allows."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class _MismatchError(ValueError):
    """A feature does not fit its field. The message follows the feature's name."""


class ExampleCodec:
    """Converts between stored examples and records. It holds no state, so threads can share it.

    Args:
      wanted: the only fields to decode.
      known: the keys that a record may have, if the schema was inferred from a sample of records.
        Any other key is an error, since its value would be lost.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        wanted: Sequence[Field] | None = None,
        known: Collection[str] | None = None,
    ) -> None:
        self.fields, self._known = tuple(fields), known
        self.columns = Columns(fields, wanted)
        self.is_sequence = any(field.packing == "steps" for field in fields)
        self._writers = [(_omitting_writer(c), c.in_steps) for c in self.columns.all]
        self._readers = [(c, _omitting_reader(c)) for c in self.columns.all]
        self._keys = frozenset(key for c in self.columns.all for key, _ in stored_keys(c))
        self._wanted = wanted or fields
        # Such records are usually small, so the cost of each Python call dominates.
        self._has_only_small_scalars = all(
            field.held_as in _SMALL and not field.omits_null for field in self._wanted
        )
        self._heads = [
            wire.Heads(c.key, value_codec(c.field, False).list_name) for c in self.columns.all
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleCodec, (self.fields, self._wanted, self._known)

    def select(self, wanted: Sequence[Field]) -> "ExampleCodec":
        is_same = tuple(wanted) == tuple(self._wanted)
        return self if is_same else ExampleCodec(self.fields, wanted, self._known)

    def column_decoder(self) -> ColumnDecoder | None:
        """Implements `BatchParser`. A SequenceExample is large, and gains little from C."""
        if self.is_sequence or not fast_path:
            return None
        # Late: only batches need pyarrow.
        from shardwright.formats.tfrecord.column_decoder import ExampleColumnDecoder

        return ExampleColumnDecoder(self.fields, self._wanted, self._known or ())

    def encode_all(self, examples: Iterable[Example]) -> Iterator[bytes]:
        """Yields each example's record, and frees a large example as soon as it is encoded."""
        if not self._has_only_small_scalars:
            return map(self.encode, examples)
        return itertools.chain.from_iterable(self._encode_in_batches(iter(examples)))

    def _encode_in_batches(self, examples: Iterator[Example]) -> Iterator[list[bytes]]:
        batch_size = 1
        while True:
            batch = list(itertools.islice(examples, batch_size))
            if not batch:
                return
            parts: list[Iterable[bytes]] = []
            found = scalar_columns(self._wanted, batch)
            for column, heads, values in zip(self.columns.all, self._heads, found, strict=True):
                encoded = all_to_wire(column.field, values)
                parts += map(heads.__getitem__, map(len, encoded)), encoded
            records = wire.messages(list(map(b"".join, zip(*parts, strict=True))))
            fitting = 1 + _BATCH_BYTES * len(batch) // sum(map(len, records))
            batch_size = min(2 * batch_size, fitting, 256)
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
        is_plain = fast_path and not self.is_sequence
        features = fast_path.example_features(record, self._keys) if is_plain else None
        if features is None:
            return self.decode_message(parse(record))
        return self._decode_features(features, {})

    def decode_with_views(self, record: memoryview, name: str) -> Example:
        """Does what `decode` does, but the bytes of the field `name` may be views of `record`."""
        column = self._viewable.get(name)
        taken = views.take_values(record, column) if column else None
        if column and taken:
            values, rest = taken
            if column.lists and values:
                return {**self.decode(rest), name: values}
            if len(values) == 1:
                return {**self.decode(rest), name: values[0]}
        return self.decode(record)

    @functools.cached_property
    def _viewable(self) -> dict[str, Column]:
        """The columns that each hold a whole field of bytes, or of a list of bytes."""
        return {
            column.key: column
            for column in self.columns.all
            if column.field.held_as == "bytes" and len(column.path) == 1 and len(column.lists) < 2
            if not any(field.nullable for field in (column.field, *column.lists))
        }

    def decode_message(self, message: Any) -> Example:
        features = {
            key: _values_of(feature) if key in self._keys else []
            for key, feature in message.context.feature.items()
        }
        return self._decode_features(features, message.feature_lists.feature_list)

    def _decode_features(
        self, features: Mapping[str, list[Any]], feature_lists: Mapping[str, Any]
    ) -> Example:
        values = []
        try:
            for column, read in self._readers:  # noqa: B007
                values.append(read(features, feature_lists))
            example = self.columns.join(values)
        except KeyError as error:
            kind = "list" if column.in_steps else "feature"
            raise DamageError(f"it lacks the {kind} {column.key!r}") from error
        except (ValueError, struct.error, zlib.error) as error:
            step = "".join(getattr(error, "__notes__", ()))
            if isinstance(error, UnicodeError):
                raise NotTextError(f"{column.key!r} is not UTF-8 text{step}", column.key) from error
            problem = error if isinstance(error, _MismatchError) else f"is malformed ({error})"
            raise DamageError(f"{column.key!r} {problem}{step}") from error
        if self._known is not None:
            for key in (*features, *feature_lists):
                if key not in self._known:
                    raise DamageError(f"it has {key!r}, which is not in the inferred schema")
        return example


def parse(record: bytes | memoryview) -> Any:
    """Returns a SequenceExample message. On the wire, an Example is one with only a context."""
    message_class, decode_error = load_parser()
    try:
        return message_class.FromString(record)
    except decode_error as error:
        raise DamageError("it is not a tf.train.Example or SequenceExample") from error


@functools.cache
def load_parser() -> tuple[Any, type[Exception]]:
    # Late: only readers need protobuf.
    from google.protobuf.message import DecodeError

    from shardwright.formats.tfrecord import messages

    return messages.sequence_example_class(), DecodeError


def _omitting_writer(column: Column) -> Callable[[Any], Sequence[bytes]]:
    write = _writer(column)
    return (lambda value: () if value is None else write(value)) if column.omits_null else write


def _omitting_reader(column: Column) -> _Reader:
    key, read = column.key, _reader(column)

    def read_if_there(features: Any, feature_lists: Any) -> Any:
        present = feature_lists if column.in_steps else features
        return read(features, feature_lists) if key in present else None

    return read_if_there if column.omits_null else read


def _writer(column: Column) -> Callable[[Any], Sequence[bytes]]:
    key, depth = column.key, len(column.lists)
    list_name, pack, _, to_wire = value_codec(column.field, depth > 0)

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

    def write_scalar(value: Any) -> Sequence[bytes]:
        data = to_wire(value)
        return heads[len(data)], data

    return write_scalar


def _reader(column: Column) -> _Reader:
    key, depth = column.key, len(column.lists)
    list_name, _, unpack, _ = value_codec(column.field, depth > 0)

    def values(entries: list[Any]) -> list[Any]:
        return unpack(_checked(entries, list_name))

    def one(entries: list[Any]) -> Any:
        found = unpack(_checked(entries, list_name))
        if len(found) != 1:
            raise _MismatchError(
                f"has {len(found)} values, not 1" if found else "is empty or unset"
            )
        return found[0]

    def read_scalar(features: Any, _: Any) -> Any:
        entries = features[key]
        is_usual = len(entries) == 1 and _LIST_NAMES[type(entries[0])] == list_name
        return unpack(entries)[0] if is_usual else one(entries)

    def read_steps(_: Any, feature_lists: Any) -> list[Any]:
        steps = feature_lists.get(key)
        if steps is None:
            raise KeyError
        found: list[Any] = []
        try:
            found.extend(map(values if depth > 1 else one, map(_values_of, steps.feature)))
        except ValueError as error:
            error.add_note(f" at step {len(found)}")
            raise
        return found

    def read_ragged(features: Any, _: Any) -> list[Any]:
        rows = values(features[f"{key}/{FLAT_VALUES}"])
        for level in reversed(range(depth - 1)):
            lengths = _checked(features[f"{key}/{ROW_LENGTHS}{level}"], "int64_list")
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
            _checked(features[f"{key}/shape"], "int64_list")
        )
    return read_scalar


def _values_of(feature: Any) -> list[Any]:
    list_name = feature.WhichOneof("kind")
    return getattr(feature, list_name).value[:] if list_name else []


def _checked(entries: list[Any], list_name: str) -> list[Any]:
    """An unset feature, or an empty list of any type, has no values, and so fits every list."""
    if entries and _LIST_NAMES[type(entries[0])] != list_name:
        raise _MismatchError(f"is a {_LIST_NAMES[type(entries[0])]}, not a {list_name}")
    return entries
