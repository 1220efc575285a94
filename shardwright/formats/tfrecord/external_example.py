"""Reads the values of a record that was made elsewhere, and names what does not fit its fields."""

from collections.abc import Collection, Sequence
from typing import Any

from shardwright.errors import BadInputError, UsageError
from shardwright.formats import DamageError
from shardwright.formats.tfrecord import example as example_proto
from shardwright.formats.tfrecord.values import storing
from shardwright.schema.field import Field, StoredExample

_STORABLE = ("image", "audio", "bytes", "text", "int", "float")


def require_decodable(field: Field) -> None:
    value = field.element if field.packing == "steps" else field
    leaf = value.element if value.kind == "list" else value
    inner_nulls = value.nullable if value is not field else False
    if (
        leaf.kind not in _STORABLE
        or leaf.dtype
        or inner_nulls
        or (leaf is not value and leaf.nullable)
    ):
        raise UsageError(
            f"{field.name!r} must be image, audio, bytes, text, int64 or float32, or a list of "
            "them, as a feature of a record is"
        )


def parse(payload: memoryview) -> Any:
    try:
        return example_proto.parse(payload)
    except DamageError as error:
        raise BadInputError(str(error)) from error


def values_of(message: Any, fields: Sequence[Field], known: Collection[str]) -> StoredExample:
    """A feature that is not `known` is an error, since it would be lost."""
    context, lists = message.context.feature, message.feature_lists.feature_list
    example = StoredExample()
    for field in fields:
        in_steps = field.packing == "steps"
        found = (lists if in_steps else context).get(field.name)
        if found is None and not field.nullable:
            raise BadInputError(f"it lacks the {'list' if in_steps else 'feature'} {field.name!r}")
        if found is None:
            example[field.name] = None
        elif in_steps:
            steps = enumerate(found.feature)
            example[field.name] = [_value(field.element, step, number) for number, step in steps]
        else:
            example[field.name] = _value(field, found, None)
    for name in (*context, *lists):
        if name not in known:
            raise BadInputError(f"it has {name!r}, which the records that gave the features lack")
    return example


def _value(field: Field, feature: Any, step: int | None) -> Any:
    is_list = field.kind == "list"
    list_name, _, unpack, _ = storing(field.element if is_list else field, is_list)
    found = feature.WhichOneof("kind")
    entries = getattr(feature, found).value[:] if found else []
    try:
        if entries and found != list_name:
            raise ValueError(f"is a {found}, not a {list_name}")
        if not is_list and len(entries) != 1:
            raise ValueError(
                f"has {len(entries)} values, not 1" if entries else "is empty or unset"
            )
        values = unpack(entries)
    except ValueError as error:
        problem = "is not UTF-8 text" if isinstance(error, UnicodeError) else error
        at = "" if step is None else f" at step {step}"
        raise BadInputError(f"{field.name!r} {problem}{at}") from error
    return values if is_list else values[0]
