"""Applies Avro's schema resolution to columns, from the writer's schema to the reader's."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.formats.avro import arrays
from shardwright.formats.avro.arrays import BadValueError
from shardwright.formats.avro.types import NO_DEFAULT, Member, Type
from shardwright.readers.tfio_avro import keys

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "int": (int,),
    "long": (int,),
    "float": (int, float),
    "double": (int, float),
    "array": (list,),
    "map": (dict,),
    "record": (dict,),
}


class MismatchError(Exception):
    """No value of the writer's type can be read as the reader's."""


class Plan(NamedTuple):
    stored: Type  # The part of the writer's type that has to be decoded.
    # It takes decoded values, and how many of them are null only because their parent is.
    convert: Callable[[pa.Array, int], pa.Array]


def plan(writer: Type, reader: Type, where: str = "") -> Plan:
    """Plans a conversion to a non-recursive `reader`. `where` is the values' key, for messages."""
    if writer.kind in ("union", "null"):
        return _from_union(writer, reader, where)
    if reader.kind == "union":
        return _into_union(writer, reader, where)
    promoted = reader.kind in _PROMOTIONS.get(writer.kind, ())
    if not promoted and (writer.kind, writer.size) != (reader.kind, reader.size):
        raise _mismatch(writer, reader, where)
    if writer.unit and reader.unit and writer.unit != reader.unit:
        raise _mismatch(writer.unit, reader.unit, where)
    if writer.kind == "record":
        return _record(writer, reader, where)
    if writer.kind == "enum":
        return _enum(writer, reader, where)
    if writer.kind in ("array", "map"):
        items = plan(writer.items, reader.items, f"{where}[*]")
        return Plan(
            dataclasses.replace(writer, children=(items.stored,)),
            lambda values, _: arrays.lists(
                items.convert(values.flatten(), 0), arrays.lengths(values), values
            ),
        )

    def convert(values: pa.Array, _: int) -> pa.Array:
        if writer.kind == "int":
            try:
                values = values.cast(pa.int32())
            except pa.ArrowInvalid as error:
                raise BadValueError(f"{where} is an int, and does not fit in 32 bits") from error
        leaf = arrays.LEAVES[reader.kind]
        return values if values.type == leaf else values.cast(leaf, safe=False)

    return Plan(writer, convert)


def _mismatch(writer: Type | str, reader: Type | str, where: str) -> MismatchError:
    return MismatchError(
        f"{where or 'a record'} is stored as {writer}, and cannot be read as {reader}"
    )


def _record(writer: Type, reader: Type, where: str) -> Plan:
    by_name = {member.name: member for member in writer.members}
    sources: dict[str, tuple[str, Plan]] = {}
    defaults: dict[str, pa.Array] = {}
    stored: dict[str, Member] = {}
    for member in reader.members:
        key = keys.of_field(where, member.label)
        names = [name for name in (member.name, *member.aliases) if name in by_name]
        if names and names[0] in stored:
            raise MismatchError(f"two fields, one of them {key}, claim the stored {names[0]}")
        if names:
            inner = plan(by_name[names[0]].type, member.type, key)
            sources[member.name] = names[0], inner
            stored[names[0]] = dataclasses.replace(by_name[names[0]], type=inner.stored)
        elif member.default is NO_DEFAULT:
            raise MismatchError(f"{key} is not stored, and the reader's schema gives it no default")
        else:
            try:
                value = _default(member.default, member.type)
                defaults[member.name] = pa.array([value], arrays.arrow_type(member.type))
            except (ValueError, OverflowError) as error:
                raise MismatchError(f"the default of {key} is wrong: {error}") from error

    def column(values: pa.Array, name: str) -> pa.Array:
        if name in defaults:
            return defaults[name].take(np.zeros(len(values), np.int64))
        source, inner = sources[name]
        return inner.convert(arrays.child(values, source), values.null_count)

    return Plan(
        dataclasses.replace(writer, members=tuple(stored.values())),
        lambda values, _: arrays.structs(
            {member.name: column(values, member.name) for member in reader.members}, values
        ),
    )


def _enum(writer: Type, reader: Type, where: str) -> Plan:
    known = set(reader.symbols)
    read_as = [symbol if symbol in known else reader.default for symbol in writer.symbols]
    symbols = pa.array(read_as, arrays.TEXT)

    def convert(numbers: pa.Array, _: int) -> pa.Array:
        try:
            found = symbols.take(numbers)
        except pa.ArrowIndexError as error:
            raise BadValueError(f"{where} holds a number that its enum does not have") from error
        if found.null_count > numbers.null_count:
            lost = writer.symbols[numbers.filter(found.is_null()).drop_null()[0].as_py()]
            raise BadValueError(f"{where} is {lost}, which the reader's enum does not have")
        return found

    return Plan(writer, convert)


def _from_union(writer: Type, reader: Type, where: str) -> Plan:
    """A branch that the reader cannot take is an error only in a record that uses it."""
    plans: list[Plan] = []
    mismatches: list[MismatchError] = []
    result = arrays.arrow_type(reader)

    def rejecting_plan(option: Type, error: MismatchError) -> Plan:
        def convert(values: pa.Array, _: int) -> pa.Array:
            if arrays.holds_any(values):
                raise BadValueError(str(error))
            return pa.nulls(len(values), result)

        return Plan(keys.narrowed(option, []), convert)

    for option in writer.options:
        try:
            plans.append(plan(option, reader, where))
        except MismatchError as error:
            mismatches.append(error)
            plans.append(rejecting_plan(option, error))
    if len(mismatches) == len(plans) and not (writer.nullable and reader.nullable):
        raise mismatches[0] if mismatches else _mismatch(writer, reader, where)

    def convert(values: pa.Array, inherited: int) -> pa.Array:
        if values.null_count > inherited and not reader.nullable:
            raise BadValueError(f"{where or 'it'} is null, which the reader's schema forbids")
        pairs = zip(plans, arrays.branches(values, writer), strict=True)
        parts = [each.convert(branch, branch.null_count) for each, (branch, _) in pairs]
        return arrays.merged(parts) if parts else pa.nulls(len(values), result)

    return Plan(Type("union", children=tuple(each.stored for each in plans)), convert)


def _into_union(writer: Type, reader: Type, where: str) -> Plan:
    options = reader.options
    alike = [option for option in options if option.kind == writer.kind]
    named = [option for option in alike if writer.name == option.name]
    aliased = [option for option in alike if writer.name in option.aliases]
    wider = [option for option in options if option.kind in _PROMOTIONS.get(writer.kind, ())]
    chosen = next(iter(named or aliased or wider or (alike if len(options) == 1 else [])), None)
    if chosen is None:
        raise _mismatch(writer, reader, where)
    inner = plan(writer, chosen, where)
    if len(options) == 1:
        return inner
    types = list(map(arrays.arrow_type, options))

    def convert(values: pa.Array, inherited: int) -> pa.Array:
        children = {str(number): pa.nulls(len(values), each) for number, each in enumerate(types)}
        children[str(options.index(chosen))] = inner.convert(values, inherited)
        return arrays.structs(children, values)

    return Plan(inner.stored, convert)


def _default(value: Any, of: Type) -> Any:
    """Converts a JSON default to the Python value that Arrow takes for the type `of`."""
    if value is None and of.nullable:
        return None
    fitting = [each for each in of.options if type(value) in _JSON_TYPES.get(each.kind, (str,))]
    if not fitting:
        raise ValueError(f"{value!r} is not a valid {of}")
    if of.kind == "union":
        inner = _default(value, fitting[0])
        return inner if len(of.options) == 1 else {str(of.options.index(fitting[0])): inner}
    if of.kind == "record":
        return {m.name: _default(value.get(m.name, m.default), m.type) for m in of.members}
    if of.kind == "map":
        value = [{"key": key, "value": each} for key, each in value.items()]
    if of.kind in ("array", "map"):
        return [_default(each, of.items) for each in value]
    if of.kind in ("float", "double"):
        return float(value)
    return value.encode("latin-1") if of.kind in ("bytes", "fixed") else value
