"""Infers the features of Examples and SequenceExamples from the records themselves."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import DamageError
from shardwright.formats.tfrecord import example
from shardwright.formats.tfrecord.files import RecordFile, payload_of, records
from shardwright.media.image import kinds as image_kinds
from shardwright.media.image import png
from shardwright.schema.field import Field, Kind, list_of

_KINDS: dict[str | None, Kind] = {"int64_list": "int", "float_list": "float"}
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


@dataclasses.dataclass
class _Seen:
    lists: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    sizes: set[int] = dataclasses.field(default_factory=set)  # 0, 1, or 2 for more.
    is_text: bool = True
    images: int = 0
    deep_images: int = 0
    first_empty: str | None = None
    first_lacking: str | None = None

    def add(self, feature: Any, place: str) -> None:
        list_name = feature.WhichOneof("kind")
        values = getattr(feature, list_name).value if list_name else ()
        self.sizes.add(min(len(values), 2))
        if list_name:
            self.lists[list_name] += bool(values)
        if not values:
            self.first_empty = self.first_empty or place
        for value in values if list_name == "bytes_list" else ():
            self.images += _is_picture(value)
            self.deep_images += not _is_picture(value) and image_kinds.sniff(value) == "PNG"
            self.is_text = self.is_text and _is_text(value)

    def field(self, name: str, in_steps: bool, strict: bool) -> Field:
        list_name = next((name for name, _ in self.lists.most_common(1)), None)
        is_image = self.images and not self.deep_images  # Any other value is a broken image.
        kind = _KINDS.get(list_name) or (
            "image" if is_image else "text" if self.is_text else "bytes"
        )
        # A video's frame that is missing is a fault, and does not make each frame a list.
        is_single = self.sizes <= {1} or (strict and kind == "image" and 2 not in self.sizes)
        field = Field(name, kind) if is_single else list_of(name, kind)
        field = list_of(name, field, packing="steps") if in_steps else field
        is_optional = not strict and self.first_lacking is not None
        return field.replace(nullable=is_optional, omits_null=is_optional)


class RecordScan:
    """Reads about `budget` bytes, spread over the files; or all of them, if that is None."""

    def __init__(self, root: str, files: Sequence[RecordFile], budget: int | None) -> None:
        self._seen: dict[tuple[str, bool], _Seen] = {}
        self._first_place = ""
        self._faults = 0
        self.first_fault: str | None = None
        self.records = 0
        self.most_steps = 0
        self.total = sum(file.records for file in files)
        size = sum(file.where.size for file in files)
        spent = 0
        for number, file in enumerate(files, 1):
            allowed = size if budget is None or size <= budget else budget * number // len(files)
            for position, record in records(root, file) if spent < allowed or not spent else ():
                spent += len(record)
                self._add(f"{file.where.name}, record {position}", record)
                if spent > allowed:
                    break

    @property
    def is_of_sequences(self) -> bool:
        return any(in_steps for _, in_steps in self._seen)

    @property
    def description(self) -> str:
        kind = "SequenceExample" if self.is_of_sequences else "Example" if self._seen else "record"
        text = f"{self.total:,} {kind}{'s' * (self.total != 1)}"
        if self.is_of_sequences and self.total == 1:
            return f"{text} of {self.most_steps:,} frames"
        bound = "up to" if self.records == self.total else "about"
        return f"{text} of {bound} {self.most_steps:,} frames" if self.is_of_sequences else text

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self._seen}

    def fields(self, strict: bool) -> tuple[Field, ...]:
        """Unless `strict`, a feature that some records lack is null in them."""
        for name, in_steps in self._seen:
            if in_steps and (name, False) in self._seen:
                raise BuildError(f"{name!r} is both in the records' context and a feature list")
        order = sorted(self._seen, key=lambda key: key[::-1])
        return tuple(self._seen[key].field(*key, strict) for key in order)

    def notes(self, strict: bool) -> list[str]:
        notes = []
        for (name, in_steps), seen in sorted(self._seen.items()):
            if seen.first_lacking and not strict:
                notes.append(
                    f"{seen.first_lacking} lacks {name!r}, which is null where it is missing."
                )
            value = seen.field(name, in_steps, strict)
            if seen.first_empty and (value.element if in_steps else value).kind == "list":
                notes.append(f"In {seen.first_empty}, {name!r} is empty or unset: an empty list.")
        if self.records + self._faults < self.total:
            notes.append(f"Inferred the features from {self.records:,} of {self.total:,} records.")
        return notes

    def _add(self, place: str, record: bytes) -> None:
        try:
            message = example.parse(payload_of(record))
        except (BadInputError, DamageError) as error:
            self._faults += 1  # Reading it for its values will name it.
            self.first_fault = self.first_fault or f"{place}: {error}"
            return
        found = {(name, False): [each] for name, each in message.context.feature.items()}
        for name, steps in message.feature_lists.feature_list.items():
            found[name, True] = steps.feature
            self.most_steps = max(self.most_steps, len(steps.feature))
        for key, features in found.items():
            seen = self._seen.get(key) or self._seen.setdefault(
                key, _Seen(first_lacking=self._first_place or None)
            )
            for feature in features:
                seen.add(feature, place)
        if len(found) < len(self._seen):
            for key in self._seen.keys() - found.keys():
                self._seen[key].first_lacking = self._seen[key].first_lacking or place
        self._first_place = self._first_place or place
        self.records += 1


def _is_picture(value: bytes) -> bool:
    """Not a depth map or a mask with alpha, whose values a conversion to RGB would change."""
    kind = image_kinds.sniff(value)
    return kind == "JPEG" or (kind == "PNG" and png.is_eight_bit_without_alpha(value))


def _is_text(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return not _CONTROL_CHARACTER.search(value)
