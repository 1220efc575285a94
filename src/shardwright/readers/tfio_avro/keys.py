"""Parses feature keys such as `friends[job='cook'].name`, and finds the schema that they need."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardwright.errors import UsageError
from shardwright.formats.avro.types import Type

_SIDE = r"'[^']*'|[^\]='\[]+"
_STEP = re.compile(
    rf"""\.(?P<field>[^.\[\]:]+)
    | \[(?P<all>\*)\]
    | \[(?P<index>[0-9]{{1,18}})\]
    | \[(?P<left>{_SIDE})=(?P<right>{_SIDE})\]
    | \['(?P<key>.*?)'\](?=[.\[:]|\Z)
    | :(?P<branch>\w+)""",
    re.VERBOSE | re.DOTALL,
)


class Side(NamedTuple):
    """One side of a filter: a constant, or a path from the item or from the top of the record."""

    constant: str | None = None
    path: Path = ()
    from_top: bool = False


class Step(NamedTuple):
    kind: Literal["field", "all", "index", "key", "branch", "filter"]
    text: str = ""
    sides: tuple[Side, ...] = ()


Path = tuple[Step, ...]
MAP_KEY, MAP_VALUE = Step("field", "key"), Step("field", "value")


def parse(key: str, root: Type) -> Path:
    # A top-level field's name is literal, whatever it holds.
    ends = [found.start() for found in re.finditer(r"[.\[:]|\Z", key)]
    at = next((end for end in reversed(ends) if root.member(key[:end])), 0)
    steps = [Step("field", key[:at])] if at else []
    text = key if at or key.startswith(("[", ":")) else f".{key}"
    while at < len(text):
        found = _STEP.match(text, at)
        if not found:
            raise UsageError(f"the key cannot be parsed from {text[at:]!r} on")
        if found["left"]:
            steps.append(Step("filter", sides=(_side(found["left"]), _side(found["right"]))))
        else:
            kind = str(found.lastgroup)
            steps.append(Step(kind, found[kind]))  # type: ignore[arg-type]
        at = found.end()
    return tuple(steps)


def of_field(parent: str, label: str) -> str:
    """Returns the key of a field of the record at `parent`."""
    if not label or (parent and re.search(r"[.\[\]:]", label)):
        return f"{parent}['{label}']"
    return f"{parent}.{label}" if parent else label


def depth(path: Path) -> int:
    """Returns the number of levels of lists that a path gives."""
    return sum(step.kind in ("all", "filter") for step in path)


def narrowed(root: Type, paths: Sequence[Path]) -> Type:
    """Returns a non-recursive copy of `root` with only the fields that the paths reach."""
    sides = [side for path in paths for step in path for side in step.sides]
    return _narrowed(root, [*paths, *(side.path for side in sides if side.from_top)])


def _side(text: str) -> Side:
    if text.startswith("'"):
        return Side(constant=text[1:-1])
    names = text.removeprefix("@").split(".")
    return Side(path=tuple(Step("field", name) for name in names), from_top=text.startswith("@"))


def _narrowed(of: Type, paths: Sequence[Path]) -> Type:
    paths = [tuple(step for step in path if step.kind != "branch") for path in paths]
    paths = [path for path in paths if path]
    if of.kind == "record":
        members = []
        reached = [(of.member(path[0].text), path[1:]) for path in paths]
        for member in of.members:
            rests = [rest for target, rest in reached if target is member]
            if rests:
                members.append(dataclasses.replace(member, type=_narrowed(member.type, rests)))
        return dataclasses.replace(of, members=tuple(members))
    if of.kind in ("array", "map"):
        paths = [inner for path in paths for inner in _within_items(path)]
    return dataclasses.replace(of, children=tuple(_narrowed(each, paths) for each in of.children))


def _within_items(path: Path) -> list[Path]:
    step, rest = path[0], path[1:]
    if step.kind == "key":
        return [(MAP_KEY,), (MAP_VALUE, *rest)]
    return [rest, *(side.path for side in step.sides if not side.from_top)]
