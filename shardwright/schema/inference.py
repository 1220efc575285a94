"""What is known of a column so far, and the narrowest type that fits two such guesses."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.errors import BuildError
from shardwright.schema.field import Field

EXACT_IN_A_DOUBLE = 2**53
# An object with more keys than this is a mapping of data, and not a record.
MAX_KEYS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferredType(Field):
    """Its `kind` may also be "null", while no value has been seen."""

    large: bool = False  # An int that a double may not hold, or a time that nanoseconds cannot.
    absent: bool = False  # From some file.
    # The rest concerns the text of a CSV file.
    mark: str | None = None  # The decimal mark.
    doubt: str | None = None  # If every value's mark could be a thousands separator: one of them.
    stray: str | None = None  # A value that is not a number, in a column that is text.
    has_numbers: bool = False
    has_several_zones: bool = False
    beside_commas: bool = False
    beside_semicolons: bool = False  # Which suggests decimal commas.


def inferred_type(name: str, kind: Any, **details: Any) -> InferredType:
    return InferredType(name, kind, **details)


def changed(known: InferredType, **changes: Any) -> InferredType:
    return dataclasses.replace(known, **changes)


def widen(first: Any, second: Any, any_kind: str | None) -> InferredType:
    """`any_kind` takes what nothing narrower does. Without one, that is an error."""
    flags = {flag: getattr(first, flag) or getattr(second, flag) for flag in _FLAGS}
    flags["has_several_zones"] |= bool(first.zone and second.zone and first.zone != second.zone)
    if "null" in (first.kind, second.kind):
        return changed(second if first.kind == "null" else first, **flags)
    first, second = sorted((first, second), key=lambda each: each.kind)
    kinds = first.kind, second.kind
    if kinds == ("record", "record"):
        children = merged([_by_name(first.children), _by_name(second.children)], any_kind, False)
        if len(children) <= MAX_KEYS or not any_kind:
            return changed(first, children=tuple(children.values()), **flags)
    elif kinds in (("list", "list"), ("map", "map")):
        return changed(first, children=(widen(first.element, second.element, any_kind),), **flags)
    elif found := _widen_scalars(first, second, any_kind):
        return changed(found, **flags)
    if not any_kind:
        raise BuildError(
            f"The column {first.name!r} is {_spelled(first)} in one place and {_spelled(second)} "
            "in another, and no one type holds both exactly"
        )
    flags["has_numbers"] |= not {"int", "double"}.isdisjoint(kinds)
    return inferred_type(first.name, any_kind, stray=first.stray or second.stray, **flags)


def merged(
    tables: Iterable[Mapping[str, InferredType]], any_kind: str | None, are_files: bool
) -> dict[str, InferredType]:
    """The columns of all. One that some lack is null there."""
    tables = list(tables)
    columns: dict[str, InferredType] = {}
    for table in tables:
        for name, known in table.items():
            columns[name] = widen(columns[name], known, any_kind) if name in columns else known
    return {
        name: known
        if all(name in t for t in tables)
        else changed(known, nullable=True, absent=are_files)
        for name, known in columns.items()
    }


def to_field(known: Any) -> Field:
    """With no value to go by, a column is text. A record with no fields is JSON."""
    details = {each.name: getattr(known, each.name) for each in dataclasses.fields(Field)}
    if known.kind == "null" or (known.kind == "record" and not known.children):
        details["kind"] = "text" if known.kind == "null" else "json"
    return Field(**{**details, "children": tuple(map(to_field, known.children))})


_FLAGS = (
    "nullable",
    "large",
    "absent",
    "has_numbers",
    "has_several_zones",
    "beside_commas",
    "beside_semicolons",
)


def _by_name(children: Iterable[Any]) -> dict[str, InferredType]:
    return {child.name: child for child in children}


def _widen_scalars(
    first: InferredType, second: InferredType, any_kind: str | None
) -> InferredType | None:
    """`first` comes before `second` in the alphabet."""
    kinds = first.kind, second.kind
    if kinds in (("double", "int"), ("float", "int"), ("double", "float")):
        return None if second.large else changed(first, kind="double", dtype=None)
    if first.kind != second.kind:
        return None
    if first.kind == "double":
        if first.mark and second.mark and first.mark != second.mark:
            return None
        marked = [each for each in (first, second) if each.mark]
        doubt = marked[0].doubt if marked and all(each.doubt for each in marked) else None
        return changed(first, mark=first.mark or second.mark, doubt=doubt)
    if first.dtype != second.dtype:
        return None if "uint64" in (first.dtype, second.dtype) else changed(first, dtype=None)
    if bool(first.zone) != bool(second.zone):
        return None
    if first.unit != second.unit:  # Only text, which is parsed anew, can change its unit.
        fits = any_kind and not (first.large or second.large)
        return changed(first, unit="ns", zone=_zone(first, second)) if fits else None
    return changed(first, zone=_zone(first, second), stray=first.stray or second.stray)


def _zone(first: InferredType, second: InferredType) -> str | None:
    return first.zone if first.zone == second.zone else "UTC"


def _spelled(known: InferredType) -> str:
    details = ", ".join(filter(None, (known.dtype, known.unit, known.zone)))
    return f"{known.kind}[{details}]" if details else known.kind
