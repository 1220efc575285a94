"""`Field` describes a feature, in a form that workers and readers can use without TFDS."""

import dataclasses
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from shardwright import media

Example = dict[str, Any]
Kind = Literal[
    "image", "audio", "video", "bytes",
    "text", "decimal", "uuid", "json",
    "int", "label", "timestamp", "date", "time", "duration",
    "float", "double", "bool", "tensor",
    "list", "record", "map",
]  # fmt: skip

NO_LABEL = -1  # This is TFDS's convention.
MAX_DEPTH = 32
MAX_KEYED = 100_000
MEDIA: tuple[Any, ...] = media.KINDS
TEMPORAL = ("timestamp", "date", "time", "duration")
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

_DTYPES = (*INTEGERS, "bool", "float16", "float32", "float64")
_DEFAULT_DTYPES = {"int": "int64", "float": "float32", "double": "float64", "bool": "bool"}
_PACKINGS = {"tensor": ("bytes", "zlib"), "list": ("steps", "keyed")}
# Formats store each of these kinds as a simpler one.
_HELD_AS: dict[str, Kind] = {
    **dict.fromkeys(MEDIA, "bytes"),
    **dict.fromkeys(("decimal", "uuid", "json"), "text"),
    **dict.fromkeys(("label", *TEMPORAL), "int"),
}


@dataclasses.dataclass(frozen=True)
class Field:
    """One feature, or a part of one. docs/format.md gives each kind's stored form.

    Attributes:
      name: the feature's name in an example.
      kind: the type of its values, such as "text", "int", "float", "label", "image" or "list".
      nullable: whether a value may be None.
      omits_null: whether TFRecord omits a null, as external files do, instead of marking it.
      children: a record's fields, or the one element of a list or value of a map.
      class_names: the classes of a label, in the order of their numbers.
      dtype: the NumPy type of a tensor, or of an int, float or image if it is not the default.
      shape: the shape of a tensor or a constrained image, or (length,) for a fixed-length list.
      unit: the unit of a timestamp, time or duration.
      zone: the time zone of a timestamp, or None for a local time.
      packing: how TFRecord stores it. A tensor is "bytes" or "zlib". A list is "steps", which is a
        feature list of a SequenceExample, or "keyed", which has one key for each element.
      sample_rate: the rate that audio must have.
      is_mask: whether an image's pixels are classes, which must never be blended or recolored.
      is_sound: whether a tensor holds the samples of a recording, as TFDS's Audio does.
      array_format: "jpeg" if a build encodes an image's pixels so, and not as PNG. Readers do not
        need it, so it is not stored.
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
    is_mask: bool = False
    is_sound: bool = False
    array_format: str | None = dataclasses.field(default=None, compare=False)

    @property
    def element(self) -> "Field":
        return self.children[0]

    @property
    def held_as(self) -> Kind:
        return _HELD_AS.get(self.kind, self.kind)

    @property
    def numpy_dtype(self) -> str | None:
        """The NumPy type of its stored values, or None if they are not numbers."""
        return None if self.kind in MEDIA else self.dtype or _DEFAULT_DTYPES.get(self.held_as)

    @property
    def range_dtype(self) -> str | None:
        """The NumPy type whose range its values have. Avro and Arrow give some times 32 bits."""
        is_narrow = self.kind == "date" or (self.kind == "time" and self.unit in ("s", "ms"))
        return "int32" if is_narrow else self.numpy_dtype

    @property
    def batch_dtype(self) -> str | None:
        """The wider NumPy type in which loaders batch it, or None if it is not a scalar number."""
        dtype = _DEFAULT_DTYPES.get(self.held_as)
        return "uint64" if dtype and self.dtype == "uint64" else dtype

    @property
    def can_omit_null(self) -> bool:
        """Whether it is nullable, and TFRecord holds all of it under one key."""
        value = self.element if self.packing == "steps" else self
        leaf = value.element if value.kind == "list" and not value.packing else value
        inner = [part for part in (value, leaf) if part is not self]
        is_simple = not leaf.children and leaf.kind != "tensor"
        return self.nullable and is_simple and not any(part.nullable for part in inner)

    def codec(self) -> media.Codec:
        details = self.shape, self.dtype, self.sample_rate, self.array_format, self.is_mask
        return media.create_codec(self.kind, self.name, *details)

    def replace(self, **changes: Any) -> typing.Self:
        return dataclasses.replace(self, **changes)

    def without_classes(self) -> "Field":
        children = tuple(child.without_classes() for child in self.children)
        return self.replace(children=children, class_names=())

    def to_dict(self) -> dict[str, Any]:
        """Returns its JSON form, which omits attributes that have their default values."""
        given = {
            each.name: getattr(self, each.name)
            for each in dataclasses.fields(Field)
            if each.compare and getattr(self, each.name) != each.default
        }
        if self.children:
            given["children"] = [child.to_dict() for child in self.children]
        return given

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], depth: int = 0) -> "Field":
        """Raises ValueError, TypeError or KeyError if `stored` is not a valid field."""
        given: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        if depth > MAX_DEPTH:
            raise ValueError("its fields are nested too deeply")
        given["children"] = tuple(cls.from_dict(c, depth + 1) for c in given.get("children", ()))
        field = cls(**given)
        if field.kind not in typing.get_args(Kind):
            raise ValueError(f"unknown kind of field {field.kind!r}")
        if not field._has_valid_details():
            raise ValueError(f"the field {field.name!r} has a detail of the wrong type")
        if field.kind in ("list", "map", "record") and not field.children:
            raise ValueError(f"the {field.kind} {field.name!r} has no children")
        if field.omits_null and (depth or not field.can_omit_null):
            raise ValueError(f"the field {field.name!r} cannot omit a null")
        if field.kind in ("timestamp", "time", "duration") and field.unit not in TICKS_PER_SECOND:
            raise ValueError(f"the {field.kind} {field.name!r} has no known unit")
        return field

    def _has_valid_details(self) -> bool:
        texts = (self.name, *self.class_names, self.zone or "")
        is_tensor, is_keyed = self.kind == "tensor", self.packing == "keyed"
        return (
            all(isinstance(text, str) for text in texts)
            and {type(self.nullable), type(self.omits_null), type(self.is_mask)} == {bool}
            and (self.kind == "image" or not self.is_mask)
            and self.is_sound in (False, is_tensor)
            and (self.dtype in _DTYPES or (self.dtype is None and not is_tensor))
            and self.packing in (None, *_PACKINGS.get(self.kind, ()))
            and all(size is None or (type(size) is int and size > 0) for size in self.shape or ())
            and (not is_keyed or 0 < ((self.shape or (0,))[0] or 0) <= MAX_KEYED)
        )


def list_of(name: str, element: Field | Kind, **details: Any) -> Field:
    """Returns a list field. Its element takes the same name, for use in messages."""
    element = Field(name, element) if isinstance(element, str) else element.replace(name=name)
    return Field(name, "list", children=(element,), **details)


def mask_field(name: str, **details: Any) -> Field:
    """Returns the field of a mask of one channel and any size."""
    return Field(name, "image", shape=(None, None, 1), is_mask=True, **details)


def walk(fields: Iterable[Field]) -> Iterator[Field]:
    """Yields the fields and all of their descendants."""
    for field in fields:
        yield field
        yield from walk(field.children)


def selected(fields: Iterable[Field], names: Iterable[str]) -> tuple[Field, ...]:
    """Returns the named fields, in their stored order. "steps/action" names a part of a record."""
    chosen, names = [], set(names)
    for field in fields:
        parts = [path for path in paths(_members(field)) if f"{field.name}/{path}" in names]
        if field.name in names:
            chosen.append(field)
        elif parts:
            chosen.append(_with_parts(field, parts))
    return tuple(chosen)


def paths(fields: Iterable[Field]) -> Iterator[str]:
    """Yields each name that `selected` takes."""
    for field in fields:
        yield field.name
        yield from (f"{field.name}/{path}" for path in paths(_members(field)))


def _members(field: Field) -> tuple[Field, ...]:
    """Returns the fields of a record, through any lists around it."""
    if field.kind == "list":
        return _members(field.element)
    return field.children if field.kind == "record" else ()


def _with_parts(field: Field, names: Iterable[str]) -> Field:
    if field.kind == "list":
        return field.replace(children=(_with_parts(field.element, names),))
    return field.replace(children=selected(field.children, names))


def free_name(wanted: str, taken: typing.Container[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def is_utf8(text: str) -> bool:
    """Returns False for text with surrogates, such as a file name that is not valid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class StoredExample(Example):
    """An example whose values are already in their stored form and match its fields."""
