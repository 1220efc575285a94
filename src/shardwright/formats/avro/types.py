"""Parses an Avro schema into a graph of types, with its names resolved."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
TEXTS = ("bytes", "string", "fixed", "enum")
NO_DEFAULT: Any = object()

_AVRO_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TEMPORAL = re.compile(r"date|(time|timestamp|local-timestamp)-(millis|micros|nanos)")


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """A record's field. `label` is the name that users know it by."""

    name: str
    type: Type
    label: str
    aliases: tuple[str, ...] = ()
    default: Any = NO_DEFAULT


@dataclasses.dataclass(eq=False, repr=False)
class Type:
    """A recursive schema is a cycle. A map is held as an array of `key` and `value` records."""

    kind: str
    name: str = ""  # It has no namespace, which schema resolution ignores.
    aliases: tuple[str, ...] = ()
    members: tuple[Member, ...] = ()
    children: tuple[Type, ...] = ()  # A union's branches, or the one type of an array's items.
    symbols: tuple[str, ...] = ()
    default: str | None = None  # The symbol that replaces those which an enum lacks.
    size: int = 0
    logical: str = ""  # The name of its logical type.
    unit: str = ""  # What the number counts, if the logical type says.

    @property
    def items(self) -> Type:
        return self.children[0]

    @property
    def options(self) -> tuple[Type, ...]:
        """The types that a non-null value may have."""
        branches = self.children if self.kind == "union" else (self,)
        return tuple(branch for branch in branches if branch.kind != "null")

    @property
    def nullable(self) -> bool:
        return len(self.options) < (len(self.children) if self.kind == "union" else 1)

    def member(self, name: str) -> Member | None:
        return self._members_by_name.get(name)

    @functools.cached_property
    def _members_by_name(self) -> dict[str, Member]:
        by_name = {member.name: member for member in self.members}
        return by_name | {member.label: member for member in self.members}

    def __repr__(self) -> str:
        if self.kind == "union":
            return f"[{', '.join(map(repr, self.children))}]"
        return f"{self.kind} {self.name}".strip()


def parse_type(schema: Any) -> Type:
    """Parses a schema. Raises ValueError if it is not valid."""
    ours = isinstance(schema, dict) and schema.get("namespace") == "shardwright"
    try:
        return _Parser(labels_in_doc=ours).parse(schema, "")
    except KeyError as error:
        raise ValueError(f"a type or field lacks {error}") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is malformed ({error})") from error


def parse(schema: Any) -> Type:
    """Like `parse_type`, but wraps a type that is not a record in one with the field `value`."""
    root = parse_type(schema)
    if root.options and all(option.kind == "record" for option in root.options):
        return root
    return _record(value=root)


def _record(**fields: Type) -> Type:
    return Type("record", members=tuple(Member(name, each, name) for name, each in fields.items()))


def _unit(schema: dict[str, Any]) -> str:
    logical = str(schema.get("logicalType"))
    if logical == "decimal":
        return f"a decimal of scale {schema.get('scale', 0)}"
    return logical if _TEMPORAL.fullmatch(logical) else ""


class _Parser:
    def __init__(self, labels_in_doc: bool) -> None:
        self._labels_in_doc = labels_in_doc
        self._named: dict[str, Type] = {}

    def parse(self, schema: Any, namespace: str) -> Type:
        if isinstance(schema, str):
            if schema in PRIMITIVES:
                return Type(schema)
            found = self._named.get(f"{namespace}.{schema}") or self._named.get(schema)
            if found is None:
                raise ValueError(f"the type {schema!r} is not defined")
            return found
        if isinstance(schema, list):
            branches = tuple(self.parse(branch, namespace) for branch in schema)
            if any(branch.kind == "union" for branch in branches):
                raise ValueError("a union directly contains a union")
            return Type("union", children=branches)
        kind = schema["type"]
        if kind == "array":
            return Type(kind, children=(self.parse(schema["items"], namespace),))
        if kind == "map":
            entry = _record(key=Type("string"), value=self.parse(schema["values"], namespace))
            return Type(kind, children=(entry,))
        if kind in ("record", "error", "enum", "fixed"):
            return self._define(schema, namespace)
        if kind not in PRIMITIVES:
            return self.parse(kind, namespace)
        return Type(kind, logical=str(schema.get("logicalType", "")), unit=_unit(schema))

    def _define(self, schema: dict[str, Any], namespace: str) -> Type:
        written, _, name = schema["name"].rpartition(".")
        namespace = written or schema.get("namespace", namespace) or ""
        aliases = tuple(alias.rpartition(".")[2] for alias in schema.get("aliases", ()))
        defined = Type("record" if schema["type"] == "error" else schema["type"], name, aliases)
        self._named[f"{namespace}.{name}".lstrip(".")] = defined
        if defined.kind == "enum":
            defined.symbols, defined.default = tuple(schema["symbols"]), schema.get("default")
            if not all(isinstance(symbol, str) for symbol in defined.symbols):
                raise ValueError(f"a symbol of {name} is not a string")
        elif defined.kind == "fixed":
            defined.size, defined.unit = schema["size"], _unit(schema)
            defined.logical = str(schema.get("logicalType", ""))
            if not isinstance(defined.size, int) or not 0 <= defined.size < 2**31:
                raise ValueError(f"{name} has the size {defined.size!r}")
        else:
            defined.members = tuple(self._member(field, namespace) for field in schema["fields"])
            if len({member.name for member in defined.members}) < len(defined.members):
                raise ValueError(f"two fields of {name} have the same name")
        return defined

    def _member(self, field: dict[str, Any], namespace: str) -> Member:
        name, doc = field["name"], field.get("doc")
        if not isinstance(name, str):
            raise ValueError(f"a field has the name {name!r}")
        renamed = self._labels_in_doc and isinstance(doc, str) and not _AVRO_NAME.fullmatch(doc)
        return Member(
            name,
            self.parse(field["type"], namespace),
            str(doc) if renamed else name,
            tuple(field.get("aliases", ())),
            field.get("default", NO_DEFAULT),
        )
