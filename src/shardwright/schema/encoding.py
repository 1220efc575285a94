"""Validates a source's values against their fields, and converts them to their stored form.

A value of the wrong type raises TypeError. That is a bug in the source, and is never skipped. A
value of the right type that does not fit raises BadInputError.
"""

import array
import contextlib
import dataclasses
import datetime
import decimal
import json
import numbers
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.errors import BadInputError
from shardwright.schema.field import (
    MEDIA,
    NO_LABEL,
    TEMPORAL,
    TICKS_PER_SECOND,
    Example,
    Field,
    is_utf8,
)
from shardwright.schema.traversal import Converter, check_size, or_null, tensor_size

_TRANSLATION = ["language", "translation"]
_EPOCH = datetime.datetime(1970, 1, 1)


def make_encoder(fields: Sequence[Field]) -> Callable[[object], Example]:
    """Returns an encoder of examples, which must have every required field and no others."""
    converters = [(field.name, make_value_encoder(field)) for field in fields]
    names = {field.name for field in fields}
    required = {field.name for field in fields if not field.nullable}

    def encode(given: object) -> Example:
        example = given if type(given) is dict else named_values(given)
        if example is None:
            raise TypeError(f"expected a dict of {sorted(names)}, not {type(given).__name__}")
        if not required <= example.keys() <= names:
            raise TypeError(f"the example has the features {sorted(example)}, not {sorted(names)}")
        return {name: convert(example.get(name)) for name, convert in converters}

    return encode


def named_values(row: Any) -> Mapping[str, Any] | None:
    """Returns the values of a mapping, a `beam.Row`, a NamedTuple or a dataclass, and else None."""
    if hasattr(type(row), "_asdict"):
        return row._asdict()
    if isinstance(row, Mapping):
        return row
    if dataclasses.is_dataclass(type(row)):
        return {each.name: getattr(row, each.name) for each in dataclasses.fields(row)}
    return None


def make_value_encoder(field: Field) -> Converter:
    convert = _ENCODERS[field.kind](field)
    return or_null(convert) if field.nullable else convert


def _wrong_type(field: Field, value: Any, wanted: str) -> TypeError:
    found = "null" if value is None else type(value).__name__
    return TypeError(f"feature {field.name!r} takes {wanted}, not {found}")


def _bytes(field: Field) -> Converter:
    def convert(value: Any) -> bytes:
        if isinstance(value, str):  # TFDS's string tensors accept it too.
            return _checked_text(field, value).encode()
        if not isinstance(value, bytes | bytearray | memoryview):
            raise _wrong_type(field, value, "bytes")
        return bytes(value)

    return convert


def _checked_text(field: Field, text: str) -> str:
    if is_utf8(text):
        return text
    half = next(character for character in text if not is_utf8(character))
    if "\udc80" <= half <= "\udcff":  # Python also keeps a byte that it could not decode so.
        raise BadInputError(
            f"its {field.name} is not valid UTF-8: it has {half!r}, which is a stray byte or half "
            "of a surrogate pair"
        )
    raise BadInputError(
        f"its {field.name} has {half!r}, half of a surrogate pair, which is not valid UTF-8"
    )


def _text(field: Field) -> Converter:
    def convert(value: Any) -> str:
        if isinstance(value, bytes):
            check_size(len(value))
            try:
                return value.decode()
            except UnicodeDecodeError as error:
                raise BadInputError(f"its {field.name} is not valid UTF-8") from error
        if not isinstance(value, str):
            raise _wrong_type(field, value, "str")
        value = str.__str__(value)  # This converts an instance of a subclass.
        return value if value.isascii() else _checked_text(field, value)

    return convert


def _stringified(*types: type) -> Callable[[Field], Converter]:
    def make(field: Field) -> Converter:
        def convert(value: Any) -> str:
            if not isinstance(value, types) or isinstance(value, bool):
                raise _wrong_type(field, value, types[0].__name__)
            return str(value)

        return convert

    return make


def _json(field: Field) -> Converter:
    def convert(value: Any) -> str:
        try:
            return _checked_text(field, json.dumps(value, ensure_ascii=False))
        except TypeError as error:
            raise TypeError(
                f"feature {field.name!r} is stored as JSON, as values of mixed types are: {error}"
            ) from error

    return convert


def _int(field: Field) -> Converter:
    limits = np.iinfo(str(field.range_dtype))
    what = "a date, which counts days since 1970" if field.kind == "date" else limits.dtype
    lowest, highest = limits.min, limits.max

    def convert(value: Any) -> int:
        if type(value) is not int:
            if not isinstance(value, int | np.integer):
                raise _wrong_type(field, value, "int")
            value = int(value)
        if not lowest <= value <= highest:
            raise BadInputError(f"its {field.name}, {value}, does not fit in {what}")
        return value

    return convert


def _temporal(field: Field) -> Converter:
    """Takes a number of the field's own ticks, or a value that says what it counts."""
    to_int = _int(field)

    def convert(value: Any) -> int:
        if isinstance(value, np.datetime64 | np.timedelta64):
            return to_int(_numpy_ticks(field, value))
        if isinstance(value, int | np.integer):
            return to_int(value)
        if field.kind == "date" and type(value) is datetime.date:
            return (value - _EPOCH.date()).days
        nanoseconds = _nanoseconds(field, value)
        ticks, remainder = divmod(nanoseconds * TICKS_PER_SECOND[str(field.unit)], 10**9)
        if remainder:
            raise BadInputError(f"its {field.name}, {value}, is finer than the unit {field.unit}")
        return to_int(ticks)

    return convert


def _numpy_ticks(field: Field, value: Any) -> int:
    if isinstance(value, np.datetime64) != (field.kind in ("timestamp", "date")):
        raise _wrong_type(field, value, f"a {field.kind}")
    cast = value.astype(f"{value.dtype.kind}8[{field.unit or 'D'}]")
    if cast.astype(value.dtype) != value:
        raise BadInputError(f"its {field.name}, {value}, does not fit in {cast.dtype}")
    return int(cast.astype(np.int64))


def _nanoseconds(field: Field, value: Any) -> int:
    """Counts from 1970 or from midnight."""
    if field.kind == "timestamp" and field.zone and hasattr(value, "to_utc_datetime"):
        return value.nanos  # It is Beam's Timestamp.
    if field.kind == "timestamp" and isinstance(value, datetime.datetime):
        if bool(value.tzinfo) != bool(field.zone):
            need = "needs a time zone" if field.zone else "must have no time zone"
            raise BadInputError(f"its {field.name}, {value}, {need}")
        elapsed = value - _EPOCH.replace(tzinfo=datetime.UTC if field.zone else None)
    elif field.kind == "time" and isinstance(value, datetime.time):
        if value.tzinfo:
            raise BadInputError(f"its {field.name}, {value}, must have no time zone")
        elapsed = datetime.datetime.combine(_EPOCH, value) - _EPOCH
    elif field.kind in ("time", "duration") and isinstance(value, datetime.timedelta):
        elapsed = value
    else:
        raise _wrong_type(field, value, f"a {field.kind}")
    microseconds = (elapsed.days * 86_400 + elapsed.seconds) * 10**6 + elapsed.microseconds
    return microseconds * 1000 + getattr(elapsed, "nanoseconds", 0)  # pandas has those.


def _label(field: Field) -> Converter:
    numbers = {name: number for number, name in enumerate(field.class_names)}
    to_int = _int(field)

    def convert(value: Any) -> int:
        if isinstance(value, str):
            if value not in numbers:
                raise BadInputError(f"its {field.name}, {value!r}, is not one of the classes")
            return numbers[value]
        number = to_int(value)
        if not NO_LABEL <= number < len(numbers):
            raise BadInputError(
                f"its {field.name} is {number}, but there are {len(numbers)} classes"
            )
        return number

    return convert


def _real(field: Field) -> Converter:
    limits = np.finfo(str(field.numpy_dtype))
    highest = float(limits.max)

    def convert(value: Any) -> float:
        is_real: bool = type(value) is float or isinstance(value, numbers.Real)
        if not is_real:
            raise _wrong_type(field, value, "float")
        if isinstance(value, np.integer):
            value = int(value)
        elif isinstance(value, np.float16 | np.float32):  # NumPy would cast `highest` to its type.
            value = float(value)
        too_large = highest < abs(value) < float("inf")
        if too_large or (type(value) is int and field.kind == "double" and float(value) != value):
            raise BadInputError(f"its {field.name}, {value}, does not fit in {limits.dtype}")
        return float(limits.dtype.type(value) if field.dtype else value)

    return convert


def _bool(field: Field) -> Converter:
    def convert(value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise _wrong_type(field, value, "bool")
        return bool(value)

    return convert


def _tensor(field: Field) -> Converter:
    shape, dtype = field.shape or (), np.dtype(field.dtype)

    def convert(value: Any) -> np.ndarray:
        given = np.asarray(value)
        if given.shape == (0,) and None in shape:
            return np.empty([size or 0 for size in shape], dtype)
        if type(value) is list and not given.size:  # Empty lists hide the type and the later sizes.
            given = np.empty([*given.shape, *(size or 0 for size in shape[given.ndim :])], dtype)
        elif type(value) is list and (dtype, given.dtype) == (np.uint64, np.float64):
            exact = np.array(value, object)  # NumPy takes large and small integers for floats.
            if all(type(each) is int and each >= 0 for each in exact.flat):
                given = exact.astype(dtype)
        if given.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            raise _wrong_type(field, given.flat[0] if given.size else value, f"{dtype} values")
        if given.ndim != len(shape) or any(
            size not in (None, found) for size, found in zip(shape, given.shape, strict=True)
        ):
            raise BadInputError(f"its {field.name} has the shape {given.shape}, not {shape}")
        check_size(tensor_size(field, given))
        with np.errstate(over="ignore"):
            cast = given.astype(dtype)
        kept = np.isinf(cast) == np.isinf(given) if dtype.kind == "f" else cast == given
        if dtype == np.float64 and given.dtype.kind != "f":  # NumPy would compare them as floats.
            large = np.abs(cast) >= 2**53
            kept = np.array(cast[large].tolist() == given[large].tolist())
        if not kept.all():
            raise BadInputError(f"its {field.name} has a value that does not fit in {dtype}")
        return cast

    return convert


def _list(field: Field) -> Converter:
    convert_element = make_value_encoder(field.element)
    takes_languages = [child.name for child in field.element.children] == _TRANSLATION
    integers = np.dtype(field.element.numpy_dtype).char if field.element.kind == "int" else None

    def convert(value: Any) -> list[Any]:
        if isinstance(value, Mapping) and field.element.kind == "record":  # TFDS's dict of lists.
            is_by_language = takes_languages and value.keys().isdisjoint(_TRANSLATION)
            value = _translations(value) if is_by_language else _transposed(field, value)
        elif isinstance(value, Iterator | range):
            value = list(value)
        if not isinstance(value, list | tuple | np.ndarray):
            raise _wrong_type(field, value, "a list")
        if field.shape and (len(value),) != field.shape:
            raise BadInputError(f"its {field.name} has {len(value)} elements, not {field.shape[0]}")
        if integers and type(value) is list:  # Such as tokens, which C checks far faster.
            with contextlib.suppress(TypeError, OverflowError):  # The next line names the fault.
                return array.array(integers, value).tolist()
        return list(map(convert_element, value))

    return convert


def _translations(by_language: Mapping[str, Any]) -> list[Example]:
    """Accepts one text or several for each language, as TranslationVariableLanguages does."""
    pairs = sorted(
        (language, text)
        for language, texts in by_language.items()
        for text in (texts if isinstance(texts, list | tuple) else [texts])
    )
    return [{"language": language, "translation": text} for language, text in pairs]


def _transposed(field: Field, lists: Mapping[str, Any]) -> list[Example]:
    for column in lists.values():
        if isinstance(column, str | bytes):  # It would be split into characters.
            raise _wrong_type(field, column, "a list under each key")
    columns = [_transposed(field, v) if isinstance(v, Mapping) else v for v in lists.values()]
    if len(set(map(len, columns))) > 1:
        raise BadInputError(f"the lists of its {field.name} differ in length")
    return [dict(zip(lists, row, strict=True)) for row in zip(*columns, strict=True)]


def _map(field: Field) -> Converter:
    convert_key, convert_value = _text(field), make_value_encoder(field.element)

    def convert(value: Any) -> dict[str, Any]:
        is_pairs = isinstance(value, list) and all(map(_is_pair, value))  # Arrow gives these.
        if not (is_pairs or isinstance(value, Mapping)):
            raise _wrong_type(field, value, "a dict")
        entries = {convert_key(key): convert_value(each) for key, each in dict(value).items()}
        if len(entries) != len(value):
            raise BadInputError(f"its {field.name} has a duplicate key")
        return entries

    return convert


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


_ENCODERS: dict[str, Callable[[Field], Converter]] = {
    **dict.fromkeys(MEDIA, lambda field: field.codec().encode),
    "bytes": _bytes,
    "text": _text,
    "decimal": _stringified(decimal.Decimal, int),
    "uuid": _stringified(uuid.UUID),
    "json": _json,
    "int": _int,
    **dict.fromkeys(TEMPORAL, _temporal),
    "label": _label,
    "float": _real,
    "double": _real,
    "bool": _bool,
    "tensor": _tensor,
    "list": _list,
    "record": lambda field: make_encoder(field.children),
    "map": _map,
}
