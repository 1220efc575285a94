"""Reads the fields of an example from the type that Beam knows of a PCollection's elements."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from apache_beam.typehints import typehints
from apache_beam.typehints.row_type import RowTypeConstraint

from shardwright.schema.field import MAX_DEPTH, Field, list_of
from shardwright.schema.inference import to_field
from shardwright.writer.keyed.inferring import type_of_class

_LISTS = (
    typehints.ListHint.ListConstraint,
    typehints.SequenceHint.ABCSequenceTypeConstraint,
    typehints.IterableHint.IterableTypeConstraint,
    typehints.TupleHint.TupleSequenceConstraint,
)
_MAPS = (typehints.DictHint.DictConstraint, typehints.MappingHint.MappingTypeConstraint)


def shared_fields(element_types: Iterable[Any]) -> dict[str, Field | None]:
    """Returns the columns that the rows of every PCollection have, or none if their names differ.

    A column is None if its type is unknown, or is not the same in all of them.
    """
    first, *others = map(_columns_of_element, element_types)
    if any(other.keys() != first.keys() for other in others):
        return {}
    return {
        name: field if all(other[name] == field for other in others) else None
        for name, field in first.items()
    }


def _columns_of_element(hint: Any) -> dict[str, Field | None]:
    if isinstance(hint, typehints.TupleConstraint) and len(hint.tuple_types) == 2:
        _, hint = hint.tuple_types
    return _columns(hint, depth=0)


def _columns(hint: Any, depth: int) -> dict[str, Field | None]:
    members: Iterable[tuple[str, Any]] = ()
    if isinstance(hint, RowTypeConstraint):
        members = hint._fields
    elif dataclasses.is_dataclass(hint):
        members = [(each.name, each.type) for each in dataclasses.fields(hint)]
    elif hasattr(hint, "_asdict") and hasattr(hint, "_fields"):  # It may have no annotations.
        members = [(name, hint.__annotations__.get(name, Any)) for name in hint._fields]
    return {name: _field(name, its, depth) for name, its in members}


def _field(name: str, hint: Any, depth: int) -> Field | None:
    if depth >= MAX_DEPTH:
        return None
    hint = typehints.normalize(hint, none_as_type=True)
    if isinstance(hint, typehints.UnionConstraint):
        present = [each for each in hint.union_types if each is not type(None)]
        field = _field(name, present[0], depth) if len(present) == 1 else None
        return field and field.replace(nullable=True)
    if isinstance(hint, _LISTS):
        element = _field(name, hint.inner_type, depth + 1)
        return element and list_of(name, element)
    if isinstance(hint, _MAPS):
        value = _field(name, hint.value_type, depth + 1) if hint.key_type is str else None
        return value and Field(name, "map", children=(value,))
    columns = _columns(hint, depth + 1)
    if columns:
        children = tuple(filter(None, columns.values()))
        return Field(name, "record", children=children) if len(children) == len(columns) else None
    known = type_of_class(name, hint) if isinstance(hint, type) else None
    return known and to_field(known)
