"""The second half of encoding with TFDS's features: captured values become `tf.train.Example`s.

It works on a batch of examples, one key of the record at a time, and gathers the batch's statistics
from the same values. The records parse to what TFDS's `ExampleSerializer` would write.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from tensorflow_datasets.core import example_serializer, utils

from shardwright.errors import BadInputError
from shardwright.formats import record_arrays
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.formats.tfds.capture import Capturer, Postponed
from shardwright.formats.tfrecord import wire
from shardwright.formats.tfrecord.columns import Column, Columns
from shardwright.media.image.decode import stored_size
from shardwright.schema.field import Field


class Serialized(NamedTuple):
    records: pa.LargeBinaryArray
    # They are equal for duplicates: see `StatisticsCollector`. None stands for the records' hashes.
    fingerprints: np.ndarray | None
    statistics: FeatureStatistics
    not_utf8: set[str]  # The keys of the text features that hold other bytes.


class FeatureEncoder:
    """If it `checks_images`, one whose header is broken is an error. TFDS would store it."""

    def __init__(
        self, capturer: Capturer, fields: Sequence[Field], checks_images: bool = False
    ) -> None:
        self._capturer, self.capture = capturer, capturer.capture
        self._size_of = stored_size if checks_images else _size_if_valid
        self._columns = {column.key: column for column in Columns(fields).all}
        self._writers = {key: _KeyWriter(key, info) for key, info in capturer.infos.items()}

    @property
    def size(self) -> int:
        return self._capturer.size

    @size.setter
    def size(self, size: int) -> None:
        self._capturer.size = size

    def serialize(self, examples: Sequence[list[Any]]) -> Serialized:
        statistics, not_utf8 = FeatureStatistics(), set[str]()
        parts: list[Sequence[bytes]] = []
        media = [b""] * len(examples)
        for (key, writer), values in zip(
            self._writers.items(), zip(*examples, strict=True), strict=True
        ):
            try:
                written, flat = writer.write(self._resolved(values))
                column = self._columns.get(key)
                if column:
                    _observe(column, flat, writer.is_scalar, self._size_of, statistics, not_utf8)
            except Exception as error:
                error.add_note(f"In the feature {key!r}.")
                raise
            parts += written
            if column and column.field.kind == "image":
                media = list(map(bytes.__add__, media, map(_digests, flat)))
        records, fingerprints = _joined(parts), None
        if any(media):
            pairs = zip(media, record_arrays.views(records), strict=True)
            contents = (its_media or record for its_media, record in pairs)
            fingerprints = np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)
        return Serialized(records, fingerprints, statistics, not_utf8)

    def _resolved(self, values: Sequence[Any]) -> Sequence[Any]:
        """Replaces each future, and each postponed call, with its result."""
        if {Future, Postponed, list}.isdisjoint(map(type, values)):
            return values
        return list(map(self._result, values))

    def _result(self, value: Any) -> Any:
        if type(value) is Postponed:
            return self._capturer.users_features[value.feature].encode_example(value.value)
        if type(value) is Future:
            return value.result()
        return self._resolved(value) if type(value) is list else value


class _KeyWriter:
    """Writes the map entries of one key of the record, or of the several keys of a ragged one."""

    def __init__(self, key: str, info: Any) -> None:
        self._key, self._info = key, info
        self._dtype = np.dtype(info.np_dtype)
        self._list_name = _list_name(self._dtype)
        self._heads = wire.Heads(key, self._list_name)
        self.is_scalar = not info.shape

    def write(self, values: Sequence[Any]) -> tuple[list[Sequence[bytes]], Sequence[Any]]:
        """Returns the parts of the entries, and each value: a scalar, a flat sequence, or None."""
        encoded = self._encode_scalars(values) if self.is_scalar else None
        if encoded is not None:
            return [list(map(self._heads.__getitem__, map(len, encoded))), encoded], values
        entries, flat = zip(*map(self._write_one, values), strict=True)
        if self.is_scalar:
            return [entries], [None if each is None else each[0] for each in flat]
        return [entries], flat

    def _encode_scalars(self, values: Sequence[Any]) -> Sequence[bytes] | None:
        """Returns None unless each value is a Python object of the usual type."""
        kinds = set(map(type, values))
        if kinds == {bytes} and self._list_name == "bytes_list":
            return values
        if (kinds, self._dtype) in (({int}, np.int64), ({bool}, np.bool_)):
            return wire.varints(values, is_unsigned=False)
        if kinds == {float} and self._dtype == np.float32:
            return np.array(values, "<f4").view("V4").tolist()
        return None

    def _write_one(self, value: Any) -> tuple[bytes, Any]:
        info, key = self._info, self._key
        if value is None and info.optional and not info.sequence_rank:
            return b"", None
        if (flat := self._as_flat_sequence(value)) is not None:
            return _entry(key, self._list_name, flat), flat
        # TFDS's own functions check the shapes, and lay out a list of lists.
        parts = example_serializer._add_ragged_fields(value, info)
        parts = (
            {f"{key}/{name}": part for name, part in parts.items()}
            if isinstance(parts, dict)
            else {key: parts}
        )
        entries = []
        for name, (item, its_info) in parts.items():  # The flat values come last.
            flat = example_serializer._item_to_np_array(
                item, its_info.np_dtype, its_info.shape
            ).ravel()
            if (list_name := _list_name(flat.dtype)) == "bytes_list":
                flat = list(map(example_serializer._as_bytes, flat))
            entries.append(_entry(name, list_name, flat))
        return b"".join(entries), flat

    def _as_flat_sequence(self, value: Any) -> Any:
        """Returns the values of a plain sequence, which TFDS would check one by one; else None."""
        shape = self._info.shape
        if self._info.sequence_rank != 1 or type(value) not in (list, np.ndarray) or not len(value):
            return None
        if self._list_name == "bytes_list":
            fits = len(shape) == 1 and shape[0] in (None, len(value))
            return value if fits and set(map(type, value)) == {bytes} else None
        if type(value) is list and any(each is None for each in value):
            return None
        array = np.asarray(value, self._dtype)
        utils.assert_shape_match(array.shape, shape)
        return array.ravel()


def _joined(parts: Sequence[Sequence[bytes]]) -> pa.LargeBinaryArray:
    """Returns Examples, given each part of their entries for all of them. It copies them once."""
    sizes = np.sum([list(map(len, part)) for part in parts], axis=0)
    starts = wire.message_starts(sizes.tolist())
    offsets = np.append(0, np.cumsum(sizes + list(map(len, starts))))
    in_order = itertools.chain.from_iterable(zip(starts, *parts, strict=True))
    return record_arrays.of_parts(in_order, offsets)


def _list_name(dtype: np.dtype) -> str:
    return (
        "bytes_list"
        if dtype.kind in "OUS"
        else "int64_list"
        if dtype.kind in "biu"
        else "float_list"
    )


def _entry(key: str, list_name: str, flat: Any) -> bytes:
    return b"".join(wire.entry(key, wire.feature(list_name, flat)))


def _digests(images: bytes | Sequence[bytes] | None) -> bytes:
    return b"".join(
        map(xxhash.xxh3_64_digest, [images] if isinstance(images, bytes) else images or ())
    )


def _observe(
    column: Column,
    flat: Sequence[Any],
    is_scalar: bool,
    size_of: Callable[[bytes], tuple[int, int] | None],
    statistics: FeatureStatistics,
    not_utf8: set[str],
) -> None:
    """Gathers what `StatisticsCollector` would from the parsed records."""
    name, kind = column.key, column.field.kind

    def count(measure: str, numbers: Iterable[int]) -> None:
        if counts := collections.Counter(numbers):
            statistics.spreads[f"{name}: {measure}"] = LogHistogram.of(counts)

    if column.omits_null:
        statistics.nulls[name] = sum(each is None for each in flat)
        flat = [each for each in flat if each is not None]
    if kind not in ("label", "text", "bytes", "image"):
        return
    values = flat if is_scalar else list(itertools.chain.from_iterable(flat))
    if kind == "label":
        statistics.classes[name] = collections.Counter(map(int, values))
    elif kind == "text":
        try:
            count("characters", map(len, map(bytes.decode, values)))
        except UnicodeDecodeError:
            not_utf8.add(name)
            count("characters", (len(value.decode(errors="replace")) for value in values))
    else:
        count("bytes", map(len, values))
    if kind == "image":
        sizes = list(filter(None, map(size_of, values)))
        count("width", (width for width, _ in sizes))
        count("height", (height for _, height in sizes))
        if len(column.lists) == 1 and column.lists[0].element.kind == "image":
            count("frames", map(len, flat))


def _size_if_valid(image: bytes) -> tuple[int, int] | None:
    """TFDS stores an image unchecked. `inspect` says how many have a broken header."""
    try:
        return stored_size(image)
    except BadInputError:
        return None
