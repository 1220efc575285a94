"""Generates command-line flags from the fields of an options dataclass.

A field's name gives the flag's name, its annotation gives the type, and `options.option` can add
help. A flag that is not given stays out of the parsed arguments, so the field's default applies.
"""

import argparse
import collections.abc
import dataclasses
import pathlib
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from shardwright.util.options import flag_of

# This keeps a field such as `source` apart from the command's own argument of that name.
_DEST_PREFIX = "option:"
_METAVARS = {str: "TEXT", int: "N", float: "X", pathlib.Path: "PATH"}
_SEQUENCES = (list, tuple, collections.abc.Sequence)


@dataclasses.dataclass(frozen=True)
class FieldFlag:
    field: str
    flag: str
    group: str
    exclusive: str | None
    arguments: dict[str, Any]  # The keywords of `add_argument`.

    def hidden(self) -> "FieldFlag":
        """Returns the same flag, which `--help` does not list."""
        return dataclasses.replace(self, arguments={**self.arguments, "help": argparse.SUPPRESS})


class _AppendToTuple(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, (*getattr(namespace, self.dest, ()), value))


def from_dataclass(options: type | None, group: str) -> Iterator[FieldFlag]:
    """Yields a flag for each field of a type that a command line can express.

    `group` is the heading in the help for those fields that declare none.
    """
    for field in dataclasses.fields(options) if options else ():
        if not field.init or field.name.startswith("_"):
            continue
        declared = flag_of(field)
        arguments = _for_type(_annotation(options, field), field.default)
        if declared.parse:
            arguments = {**(arguments or {}), "type": declared.parse}
        if arguments is None:
            continue
        if declared.choices:
            arguments.update(choices=declared.choices, metavar=None)
        if declared.metavar:
            arguments["metavar"] = declared.metavar
        elif arguments.get("choices"):
            arguments["metavar"] = "{" + ",".join(map(str, arguments["choices"])) + "}"
        text = declared.help or _default_help(field)
        arguments.update(help=text.replace("%", "%%"), required=_is_required(field))
        flag = "--" + field.name.replace("_", "-")
        yield FieldFlag(field.name, flag, declared.group or group, declared.exclusive, arguments)


def add_to(parser: argparse.ArgumentParser, flags: Iterable[FieldFlag]) -> None:
    """Raises `argparse.ArgumentError` if the parser already has one of the flags."""
    groups: dict[Any, Any] = {}
    for each in flags:
        if each.group not in groups:
            groups[each.group] = parser.add_argument_group(each.group)
        key = (each.group, each.exclusive) if each.exclusive else each.group
        if key not in groups:
            groups[key] = groups[each.group].add_mutually_exclusive_group()
        groups[key].add_argument(
            each.flag, dest=_DEST_PREFIX + each.field, default=argparse.SUPPRESS, **each.arguments
        )


def given(parsed: argparse.Namespace) -> dict[str, Any]:
    """Returns the value of each generated flag that was given, by the name of its field."""
    return {
        dest.removeprefix(_DEST_PREFIX): value
        for dest, value in vars(parsed).items()
        if dest.startswith(_DEST_PREFIX)
    }


def _annotation(options: Any, field: dataclasses.Field[Any]) -> Any:
    """Evaluates one field's annotation, so that another that cannot be evaluated does no harm."""
    owner = next(c for c in options.__mro__ if field.name in vars(c).get("__annotations__", ()))
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(holder, scope)[field.name]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None  # For example, it names a class that is imported only for type checkers.


def _for_type(annotation: Any, default: Any) -> dict[str, Any] | None:
    """Returns the keywords of `add_argument` for a type, or None if it cannot be a flag."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = set(typing.get_args(annotation)) - {type(None)}
        return _for_type(members.pop(), default) if len(members) == 1 else None
    if annotation is bool:
        return {"action": "store_true" if default is False else argparse.BooleanOptionalAction}
    container = typing.get_origin(annotation) or annotation
    if container not in _SEQUENCES:
        return _for_value(annotation)
    element, *rest = typing.get_args(annotation) or (str, ...)
    if (container is tuple and rest != [...]) or not (arguments := _for_value(element)):
        return None
    return {**arguments, "action": _AppendToTuple if container is tuple else "append"}


def _for_value(annotation: Any) -> dict[str, Any] | None:
    if typing.get_origin(annotation) is typing.Literal:
        choices = typing.get_args(annotation)
        kinds = set(map(type, choices))
        return {"type": kinds.pop(), "choices": choices} if kinds in ({str}, {int}) else None
    known = isinstance(annotation, type) and annotation in _METAVARS
    return {"type": annotation, "metavar": _METAVARS[annotation]} if known else None


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def _default_help(field: dataclasses.Field[Any]) -> str:
    if _is_required(field):
        return "required"
    default = field.default
    if field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    return f"default: {default!r}"
