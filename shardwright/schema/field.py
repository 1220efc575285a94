"""The fields of a dataset, in a form that workers and readers use without TFDS."""

import dataclasses
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

Example = dict[str, Any]
Kind = Literal[
    "image", "audio", "bytes",
    "text", "decimal", "uuid", "json",
    "int", "label", "timestamp", "date", "time", "duration",
    "float", "double", "bool", "tensor",
    "list", "record", "map",
]  # fmt: skip

NO_LABEL = -1  # TFDS's convention.
MAX_DEPTH = 32
MAX_KEYED = 100_000
MEDIA = ("image", "audio")
TEMPORAL = ("timestamp", "date", "time", "duration")
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

_DTYPES = (*INTEGERS, "bool", "float16", "float32", "float64")
_PACKINGS = {"tensor": ("bytes", "zlib"), "list": ("steps", "keyed")}
# The plain values that formats store: each kind is held as one of a few simple ones.
_HELD_AS: dict[str, Kind] = {
    **dict.fromkeys(MEDIA, "bytes"),
    **dict.fromkeys(("decimal", "uuid", "json"), "text"),
    **dict.fromkeys(("label", *TEMPORAL), "int"),
}


@dataclasses.dataclass(frozen=True)
class Field:
    """One feature, or a part of one. docs/format.md gives each kind's stored form.

    Attributes:
      omits_null: whether TFRecord leaves a null out, as files made elsewhere do, with no mark.
      children: a record's fields, or the one element of a list or value of a map.
      dtype: NumPy's name for it, in a tensor, and in an int, float or image that is not the usual.
      shape: a tensor's, an image's if it is constrained, or (length,) for a list of fixed length.
      unit: of a timestamp, time or duration.
      zone: of a timestamp that is an instant, and not a reading of a local clock.
      packing: how TFRecord holds it. A tensor: "bytes" or "zlib". A list: "steps", as a feature
        list of a SequenceExample, or "keyed", under one key for each element.
      sample_rate: that audio must have.
    """

    name: str
    kind: Kind
    _: dataclasses.KW_ONLY
    nullable: bool = False
    omits_null: bool = False
    children: tuple["Field", ...] = ()
    class_names: tuple[str, ...] = ()
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    unit: str | None = None
    zone: str | None = None
    packing: str | None = None
    sample_rate: int | None = None

    @property
    def element(self) -> "Field":
        return self.children[0]

    @property
    def held_as(self) -> Kind:
        return _HELD_AS.get(self.kind, self.kind)

    @property
    def can_omit_null(self) -> bool:
        """Whether it is nullable, and TFRecord holds all of it under one key."""
        value = self.element if self.packing == "steps" else self
        leaf = value.element if value.kind == "list" and not value.packing else value
        inner = [part for part in (value, leaf) if part is not self]
        is_simple = not leaf.children and leaf.kind != "tensor"
        return self.nullable and is_simple and not any(part.nullable for part in inner)

    def replace(self, **changes: Any) -> "Field":
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """Leaves out what has its default."""
        given = {
            each.name: getattr(self, each.name)
            for each in dataclasses.fields(Field)
            if getattr(self, each.name) != each.default
        }
        if self.children:
            given["children"] = [child.to_dict() for child in self.children]
        return given

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], depth: int = 0) -> "Field":
        """Raises ValueError, TypeError or KeyError for what `to_dict` cannot have given."""
        given: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        if depth > MAX_DEPTH:
            raise ValueError("its fields are nested too deeply")
        given["children"] = tuple(cls.from_dict(c, depth + 1) for c in given.get("children", ()))
        field = cls(**given)
        if field.kind not in typing.get_args(Kind):
            raise ValueError(f"unknown kind of field {field.kind!r}")
        if not field._has_sound_details():
            raise ValueError(f"the field {field.name!r} has a detail of the wrong type")
        if field.kind in ("list", "map", "record") and not field.children:
            raise ValueError(f"the {field.kind} {field.name!r} has no children")
        if field.omits_null and (depth or not field.can_omit_null):
            raise ValueError(f"the field {field.name!r} cannot leave out a null")
        if field.kind in ("timestamp", "time", "duration") and field.unit not in TICKS_PER_SECOND:
            raise ValueError(f"the {field.kind} {field.name!r} has no known unit")
        return field

    def _has_sound_details(self) -> bool:
        texts = (self.name, *self.class_names, self.zone or "")
        is_tensor, is_keyed = self.kind == "tensor", self.packing == "keyed"
        return (
            all(isinstance(text, str) for text in texts)
            and {type(self.nullable), type(self.omits_null)} == {bool}
            and (self.dtype in _DTYPES or (self.dtype is None and not is_tensor))
            and self.packing in (None, *_PACKINGS.get(self.kind, ()))
            and all(size is None or (type(size) is int and size > 0) for size in self.shape or ())
            and (not is_keyed or 0 < ((self.shape or (0,))[0] or 0) <= MAX_KEYED)
        )


def list_of(name: str, element: Field | Kind, **details: Any) -> Field:
    """The element takes the list's name, so that a message about it can give one."""
    element = Field(name, element) if isinstance(element, str) else element.replace(name=name)
    return Field(name, "list", children=(element,), **details)


def walk(fields: Iterable[Field]) -> Iterator[Field]:
    """The fields and all of their parts."""
    for field in fields:
        yield field
        yield from walk(field.children)


def free_name(wanted: str, taken: typing.Container[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def is_utf8(text: str) -> bool:
    """False for a file name that Python could only decode with surrogate escapes."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


class StoredExample(Example):
    """An example that is known to be plain and to fit its fields."""
