"""Reconciles the fields that a source has now with those of the stored dataset."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.schema import classes, notation
from shardwright.schema.field import Field, walk
from shardwright.util.terminal import sample_names
from shardwright.writer.updating.versions import Parent


def stable_fields(
    parent: Parent, listed: Sequence[Field], can_reload: bool = False
) -> tuple[Field, ...]:
    """Returns the stored fields, with the new classes of `listed` after their own.

    It raises if the stored shards cannot be read as the examples that `listed` describes. If the
    caller `can_reload` every input, a feature may become nullable.
    """
    stored = {field.name: field for field in parent.dataset.fields}
    now = {field.name: field for field in listed}
    problems = [f"the feature {name!r} is new" for name in now if name not in stored]
    problems += [f"the feature {name!r} is gone" for name in stored if name not in now]
    merged = {name: _merged(old, now[name]) for name, old in stored.items() if name in now}
    problems += [
        f"the feature {name!r} {_change(stored[name], now[name])}"
        for name, field in merged.items()
        if _compared(field, can_reload) != _compared(stored[name], can_reload)
    ]
    if problems:
        raise parent.refusal(", and ".join(problems[:5]))
    for field in walk(merged.values()):
        classes.check_storable(field.class_names)
    return tuple(merged.values())


def _change(old: Field, new: Field) -> str:
    if _type(old) == _type(new):  # A detail differs, such as a sample rate.
        return "is declared differently"
    return f"was {_type(old)} and is now {_type(new)}"


def with_masks(parent: Parent, listed: Sequence[Field]) -> tuple[Parent, list[str]]:
    """Gives the parent's images the types of the masks that they now are.

    It also returns the masks whose stored values may differ from those that a build now stores.
    """
    was_shrunk = bool(parent.dataset.settings.get("short_side"))
    outdated = []

    def matched(stored: Sequence[Field], now: Sequence[Field]) -> Iterator[Field]:
        by_name = {field.name: field for field in now}
        for old in stored:
            new = by_name.get(old.name, old)
            if old.kind != "image" or not new.is_mask:
                yield old.replace(children=tuple(matched(old.children, new.children)))
                continue
            if (old.shape, old.dtype) != (new.shape, new.dtype) or (was_shrunk and not old.is_mask):
                outdated.append(old.name)
            yield new.replace(nullable=old.nullable)

    dataset = dataclasses.replace(
        parent.dataset, fields=tuple(matched(parent.dataset.fields, listed))
    )
    return Parent(parent.folder, dataset), outdated


def with_stored_numbers(
    stored: Sequence[Field], listed: Sequence[Field], listed_before: Mapping[str, Any]
) -> tuple[Field, ...]:
    """Returns `listed`, but no class of a stored label has changed its number.

    A source that now lists its classes in another order than before means to renumber them.
    """
    by_name = {field.name: field for field in stored}

    def stable(old: Field, new: Field, before: Iterator[list[str]]) -> Field:
        if old.kind != new.kind or len(old.children) != len(new.children):
            return new
        if new.kind != "label":
            pairs = zip(old.children, new.children, strict=True)
            return new.replace(children=tuple(stable(*pair, before) for pair in pairs))
        numbers = {name: number for number, name in enumerate(new.class_names)}
        order = [numbers[name] for name in next(before, ()) if name in numbers]
        is_stable = all(numbers.get(name, n) == n for n, name in enumerate(old.class_names))
        if is_stable or order != sorted(order):
            return new
        return new.replace(class_names=tuple(dict.fromkeys((*old.class_names, *new.class_names))))

    return tuple(
        stable(by_name[field.name], field, iter(listed_before.get(field.name, ())))
        if field.name in by_name
        else field
        for field in listed
    )


def newly_nullable(stored: Sequence[Field], fields: Sequence[Field]) -> list[str]:
    """Returns the features whose encoding has changed, in every example, to allow a null."""
    pairs = zip(stored, fields, strict=True)
    return [new.name for old, new in pairs if old.without_classes() != new.without_classes()]


def renumbered(before: dict[str, list[list[str]]], fields: Sequence[Field]) -> Iterator[str]:
    """Yields the features in which a number no longer names the class that it did."""
    for name, labels in classes.class_names(fields).items():
        if any(new[: len(old)] != old for old, new in zip(before[name], labels, strict=True)):
            yield name


def describe_new_classes(stored: Sequence[Field], fields: Sequence[Field]) -> list[str]:
    pairs = zip(walk(stored), walk(fields), strict=True)
    added = [name for old, new in pairs for name in new.class_names[len(old.class_names) :]]
    return [f"New classes, numbered after the others: {sample_names(added)}."] if added else []


def _merged(old: Field, new: Field) -> Field:
    """A feature whose last null has gone stays nullable."""
    children = new.children
    if len(old.children) == len(children):
        children = tuple(map(_merged, old.children, children))
    names = tuple(dict.fromkeys((*old.class_names, *new.class_names)))
    return new.replace(children=children, class_names=names, nullable=old.nullable or new.nullable)


def _compared(field: Field, ignores_nulls: bool) -> Field:
    children = tuple(_compared(child, ignores_nulls) for child in field.children)
    nullable = field.nullable and not ignores_nulls
    return field.replace(children=children, class_names=(), nullable=nullable)


def _type(field: Field) -> str:
    written = notation.written(field.without_classes())
    return written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
