"""Infers the schema of external Examples and SequenceExamples from the records themselves."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.formats.tfrecord import example, framing
from shardwright.formats.tfrecord.key_columns import KeyColumn, KeyReader
from shardwright.media.image import kinds, png
from shardwright.schema.field import MEDIA, Field, Kind, list_of, walk
from shardwright.storage.input_file import FileRange

_KINDS: dict[str | None, Kind] = {"int64_list": "int", "float_list": "float"}
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_IMAGE_STARTS = (0xFF, 0x89)  # The first byte of a JPEG, and of a PNG.
# Records are read in groups of this many bytes. A few large ones are parsed one by one.
_GROUP_SIZE, _MIN_GROUP = 256 << 10, 16


class RecordSource(Protocol):
    """What inference needs of a file. `discovery.RecordFile` describes the members."""

    @property
    def where(self) -> FileRange: ...

    @property
    def records(self) -> int: ...

    def read_records(self, root: str) -> Iterator[tuple[int, bytes]]: ...


@dataclasses.dataclass
class _FeatureScan:
    lists: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The list sizes seen: 0, 1, or 2 for more.
    sizes: set[int] = dataclasses.field(default_factory=set)
    is_text: bool = True
    images: int = 0
    deep_images: int = 0
    first_empty: str | None = None
    first_missing: str | None = None

    def add(self, feature: Any, location: str) -> None:
        list_name = feature.WhichOneof("kind")
        values = getattr(feature, list_name).value if list_name else ()
        self.sizes.add(min(len(values), 2))
        if list_name:
            self.lists[list_name] += bool(values)
        if not values:
            self.first_empty = self.first_empty or location
        for value in values if list_name == "bytes_list" else ():
            self._count_image(value)
            self.is_text = self.is_text and _is_text(value)

    @property
    def list_name(self) -> str | None:
        return next((name for name, _ in self.lists.most_common(1)), None)

    def add_column(self, column: KeyColumn, locate: Callable[[int], str]) -> None:
        """Does what `add` does, for many records whose values are all in a `list_name`."""
        sizes = np.diff(column.offsets)
        self.sizes.update(np.unique(np.minimum(sizes[column.present], 2)).tolist())
        self.lists[str(self.list_name)] += int(np.count_nonzero(sizes))
        empty, missing = (
            np.flatnonzero(column.present & (sizes == 0)),
            np.flatnonzero(~column.present),
        )
        self.first_empty = self.first_empty or (locate(empty[0]) if len(empty) else None)
        self.first_missing = self.first_missing or (locate(missing[0]) if len(missing) else None)
        if self.list_name != "bytes_list":
            return
        data, filled = bytes(column.data), np.flatnonzero(np.diff(column.ends))
        starts = np.frombuffer(data, np.uint8)[column.ends[filled]]
        for number in filled[np.isin(starts, _IMAGE_STARTS)].tolist():
            self._count_image(data[column.ends[number] : column.ends[number + 1]])
        # Valid text is cut into valid parts, unless one starts inside a character.
        self.is_text = self.is_text and _is_text(data) and not (starts >> 6 == 0b10).any()

    def _count_image(self, value: bytes) -> None:
        self.images += _is_plain_image(value)
        self.deep_images += not _is_plain_image(value) and kinds.sniff(value) == "PNG"

    def field(self, name: str, in_steps: bool, strict: bool) -> Field:
        # Any other value in it is then a broken image.
        is_image = self.images and not self.deep_images
        kind = _KINDS.get(self.list_name) or (
            "image" if is_image else "text" if self.is_text else "bytes"
        )
        # A missing video frame is an error, and must not turn each frame into a list.
        is_single = self.sizes <= {1} or (strict and kind == "image" and 2 not in self.sizes)
        field = Field(name, kind) if is_single else list_of(name, kind)
        field = list_of(name, field, packing="steps") if in_steps else field
        is_optional = not strict and self.first_missing is not None
        return field.replace(nullable=is_optional, omits_null=is_optional)


class RecordScan:
    """Reads about `budget` bytes, spread over the files, or all of them if that is None.

    It infers nothing about the keys in `described`, whose features are known by other means.
    """

    def __init__(
        self,
        root: str,
        files: Sequence[RecordSource],
        budget: int | None,
        described: Collection[str] = (),
    ) -> None:
        self._described = described
        self._seen: dict[tuple[str, bool], _FeatureScan] = {}
        self._first_location = ""
        self._errors = 0
        self.first_error: str | None = None
        self.records = 0
        self.max_steps = 0
        self.total = sum(file.records for file in files)
        size = sum(file.where.size for file in files)
        spent = 0
        for number, file in enumerate(files, 1):
            allowed = size if budget is None or size <= budget else budget * number // len(files)
            group: list[bytes] = []
            first, flushed = 0, spent
            for position, record in file.read_records(root) if spent < allowed or not spent else ():
                spent += len(record)
                group.append(record)
                if spent > allowed:
                    break
                if spent - flushed >= _GROUP_SIZE:
                    self._add_group(file.where.name, first, group)
                    group, first, flushed = [], position + 1, spent
            self._add_group(file.where.name, first, group)

    @property
    def has_sequences(self) -> bool:
        return any(in_steps for _, in_steps in self._seen)

    @property
    def description(self) -> str:
        kind = "SequenceExample" if self.has_sequences else "Example" if self._seen else "record"
        text = f"{self.total:,} {kind}{'s' * (self.total != 1)}"
        if self.has_sequences and self.total == 1:
            return f"{text} of {self.max_steps:,} frames"
        bound = "up to" if self.records == self.total else "about"
        return f"{text} of {bound} {self.max_steps:,} frames" if self.has_sequences else text

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._seen}

    def fields(self, strict: bool) -> tuple[Field, ...]:
        """Returns the schema. Unless `strict`, a feature that some records lack is nullable."""
        for name, in_steps in self._seen:
            if in_steps and (name, False) in self._seen:
                raise BuildError(f"{name!r} is both in the records' context and a feature list")
        order = sorted(self._seen, key=lambda key: key[::-1])
        return tuple(self._seen[key].field(*key, strict) for key in order)

    def notes(self, strict: bool) -> list[str]:
        notes = []
        for (name, in_steps), seen in sorted(self._seen.items()):
            if seen.first_missing and not strict:
                notes.append(
                    f"{seen.first_missing} lacks {name!r}, which is null where it is missing."
                )
            value = seen.field(name, in_steps, strict)
            if seen.first_empty and (value.element if in_steps else value).kind == "list":
                notes.append(f"In {seen.first_empty}, {name!r} is empty or unset: an empty list.")
        if self.records + self._errors < self.total:
            notes.append(f"Inferred the features from {self.records:,} of {self.total:,} records.")
        return notes

    def _add_group(self, file_name: str, first: int, records: Sequence[bytes]) -> None:
        """`first` is the number of the first record in its file."""

        def locate(number: int) -> str:
            return f"{file_name}, record {first + number}"

        columns = self._known_columns(records) if len(records) >= _MIN_GROUP else None
        if columns is None:
            for number, record in enumerate(records):
                self._add(locate(number), record)
            return
        for seen, column in zip(self._seen.values(), columns, strict=True):
            seen.add_column(column, locate)
        self.records += len(records)

    def _known_columns(self, records: Sequence[bytes]) -> list[KeyColumn] | None:
        """Returns None unless all are sound Examples, with only the keys and lists seen so far."""
        keys = [(name, seen.list_name) for (name, _), seen in self._seen.items() if seen.list_name]
        if not self.records or self.has_sequences or len(keys) < len(self._seen):
            return None
        payloads = framing.split(b"".join(records))
        return KeyReader(keys, self._described).read(payloads) if payloads else None

    def _add(self, location: str, record: bytes) -> None:
        try:
            message = example.parse(framing.payload_of(record))
        except BadInputError as error:
            self._errors += 1  # Loading the record will report the error.
            self.first_error = self.first_error or f"{location}: {error}"
            return
        found = {
            (name, False): [feature]
            for name, feature in message.context.feature.items()
            if name not in self._described
        }
        for name, steps in message.feature_lists.feature_list.items():
            found[name, True] = steps.feature
            self.max_steps = max(self.max_steps, len(steps.feature))
        for key, features in found.items():
            seen = self._seen.get(key) or self._seen.setdefault(
                key, _FeatureScan(first_missing=self._first_location or None)
            )
            for feature in features:
                seen.add(feature, location)
        if len(found) < len(self._seen):
            for key in self._seen.keys() - found.keys():
                self._seen[key].first_missing = self._seen[key].first_missing or location
        self._first_location = self._first_location or location
        self.records += 1


def check_decodable(field: Field) -> None:
    """Checks that a field of a user's schema describes one feature or feature list of a record."""
    *_, leaf = walk([field])
    is_native = leaf.kind in (*MEDIA, "bytes", "text", "int", "float") and not leaf.dtype
    if not (is_native and field.replace(nullable=True).can_omit_null):
        raise UsageError(
            f"{field.name!r} must be image, audio, bytes, text, int64 or float32, or a list of "
            "them, as a feature of a record is"
        )


def _is_plain_image(value: bytes) -> bool:
    """Returns False for a depth map or a mask with alpha, which conversion to RGB would change."""
    kind = kinds.sniff(value)
    return kind == "JPEG" or (kind == "PNG" and png.is_eight_bit_without_alpha(value))


def _is_text(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return not _CONTROL_CHARACTER.search(value)
