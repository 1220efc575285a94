"""Schema inference: the type of a column so far, and the narrowest type that holds two types."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.errors import BuildError
from shardwright.schema.field import Field

EXACT_IN_A_DOUBLE = 2**53


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferredType(Field):
    """A field, with the evidence that later values may need in order to widen it."""

    kind: Any = dataclasses.field(kw_only=False)  # It is "null" until a value has been seen.
    large: bool = False  # It has an int too large for a double, or a time for nanoseconds.
    absent: bool = False  # Some file lacks the column.
    is_matrix: bool = False  # Some file has it as a fixed-size list of fixed-size lists.
    # The rest concerns the text of a CSV file.
    mark: str | None = None  # The decimal mark.
    ambiguous_value: str | None = None  # An example, if every mark could separate thousands.
    non_number: str | None = None  # An example of a value that makes the column text.
    lookalike: str | None = None  # What its text resembles, such as dates.
    has_numbers: bool = False
    has_several_zones: bool = False
    beside_commas: bool = False  # The delimiter is a comma.
    beside_semicolons: bool = False  # The delimiter is a semicolon, which suggests decimal commas.


def widen(first: Any, second: Any, fallback_kind: str | None) -> InferredType:
    """Returns the narrowest type that holds both, or else `fallback_kind` if there is one."""
    if first == second:
        return first
    flags = {flag: getattr(first, flag) or getattr(second, flag) for flag in _FLAGS}
    flags["has_several_zones"] |= bool(first.zone and second.zone and first.zone != second.zone)
    if "null" in (first.kind, second.kind):
        return (second if first.kind == "null" else first).replace(**flags)
    first, second = sorted((first, second), key=lambda each: each.kind)
    kinds = first.kind, second.kind
    if kinds == ("record", "record"):
        parts = [_by_name(first.children), _by_name(second.children)]
        # A record would give each object a null for the keys that only the others have.
        if parts[0].keys() == parts[1].keys() or not fallback_kind:
            children = merge_columns(parts, fallback_kind, False)
            return first.replace(children=tuple(children.values()), **flags)
    elif kinds in (("list", "list"), ("map", "map")):
        return first.replace(
            children=(widen(first.element, second.element, fallback_kind),), **flags
        )
    elif found := _widen_scalars(first, second, fallback_kind):
        return found.replace(**flags)
    if not fallback_kind:
        raise BuildError(
            f"The column {first.name!r} is {_describe(first)} in one place and {_describe(second)} "
            "in another, and no one type holds both exactly"
        )
    flags["has_numbers"] |= not {"int", "double"}.isdisjoint(kinds)
    non_number = first.non_number or second.non_number
    lookalike = first.lookalike or second.lookalike
    return InferredType(
        first.name, fallback_kind, non_number=non_number, lookalike=lookalike, **flags
    )


def merge_columns(
    tables: Iterable[Mapping[str, InferredType]], fallback_kind: str | None, are_files: bool
) -> dict[str, InferredType]:
    """Returns the union of the tables' columns. A column that some lack is nullable."""
    tables = list(tables)
    columns: dict[str, InferredType] = {}
    for table in tables:
        for name, known in table.items():
            columns[name] = widen(columns[name], known, fallback_kind) if name in columns else known
    return {
        name: known
        if all(name in t for t in tables)
        else known.replace(nullable=True, absent=are_files)
        for name, known in columns.items()
    }


def to_field(known: Any) -> Field:
    """Returns the final field. A column with no values is text, and an empty record is JSON."""
    details = {each.name: getattr(known, each.name) for each in dataclasses.fields(Field)}
    if known.kind == "null" or (known.kind == "record" and not known.children):
        details["kind"] = "text" if known.kind == "null" else "json"
    return Field(**{**details, "children": tuple(map(to_field, known.children))})


_FLAGS = (
    "nullable",
    "large",
    "absent",
    "is_matrix",
    "has_numbers",
    "has_several_zones",
    "beside_commas",
    "beside_semicolons",
)


def _by_name(children: Iterable[Any]) -> dict[str, InferredType]:
    return {child.name: child for child in children}


def _widen_scalars(
    first: InferredType, second: InferredType, fallback_kind: str | None
) -> InferredType | None:
    """The kind of `first` must come before that of `second` in the alphabet."""
    kinds = first.kind, second.kind
    if kinds in (("double", "int"), ("float", "int"), ("double", "float")):
        return None if second.large else first.replace(kind="double", dtype=None)
    if first.kind != second.kind:
        return None
    if first.kind == "double":
        if first.mark and second.mark and first.mark != second.mark:
            return None
        examples = [each.ambiguous_value for each in (first, second) if each.mark]
        example = examples[0] if examples and all(examples) else None
        return first.replace(mark=first.mark or second.mark, ambiguous_value=example)
    if first.dtype != second.dtype:
        return None if "uint64" in (first.dtype, second.dtype) else first.replace(dtype=None)
    if bool(first.zone) != bool(second.zone):
        return None
    if first.unit != second.unit:  # Only text, which is parsed again, can change its unit.
        fits = fallback_kind and not (first.large or second.large)
        return first.replace(unit="ns", zone=_zone(first, second)) if fits else None
    return first.replace(
        zone=_zone(first, second), non_number=first.non_number or second.non_number
    )


def _zone(first: InferredType, second: InferredType) -> str | None:
    return first.zone if first.zone == second.zone else "UTC"


def _describe(known: InferredType) -> str:
    details = ", ".join(filter(None, (known.dtype, known.unit, known.zone)))
    return f"{known.kind}[{details}]" if details else known.kind
