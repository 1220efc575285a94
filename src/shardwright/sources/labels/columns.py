"""Decides which column of a table of labels names the files, and which holds the classes."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shardwright.errors import BuildError, UsageError
from shardwright.schema.field import Field
from shardwright.schema.inference import InferredType, merge_columns, to_field
from shardwright.sources.folder_options import FolderOptions
from shardwright.sources.labels.names import Finder
from shardwright.sources.labels.reading import LabelTable
from shardwright.util.terminal import sample_names

FILE_NAME = "file_name"  # This is the convention of Hugging Face's folder datasets.
_SAMPLE_ROWS = 1000
_LABEL_NAME = re.compile(r"(label|class|category)(s|[ _]?(name|id))?", re.IGNORECASE)


def with_clean_names(table: LabelTable, wanted: Collection[str]) -> LabelTable:
    """Returns the table without spaces around its columns' names.

    Args:
      table: the table as it was read.
      wanted: names that have a meaning. A column that differs from one of them only in its letter
        case is given that name.
    """
    names = {field.name: field.name.strip() or field.name for field in table.fields}
    for name in wanted:
        alike = [written for written in names if _folded(written) == _folded(name)]
        for written in [name] if name in alike else alike:
            names[written] = name
    for name, count in collections.Counter(names.values()).items():
        if count > 1:
            alike = [repr(written) for written in names if names[written] == name]
            raise BuildError(
                f"The columns {sample_names(alike)} of {table.name} are all {name}. Rename one"
            )
    if all(written == name for written, name in names.items()):
        return table
    return table._replace(
        fields=[field.replace(name=names[field.name]) for field in table.fields],
        rows=[{name: row[written] for written, name in names.items()} for row in table.rows],
    )


def holds_paths(name: str) -> bool:
    """Returns whether a column is `file_name`, or one such as `mask_file_name`."""
    return f"_{name}".endswith(f"_{FILE_NAME}")


def special_names(table: LabelTable, options: FolderOptions, is_metadata: bool) -> list[str]:
    """Returns the names that the options or the conventions give a meaning, for this table."""
    given = [*options.mask_column, options.file_column, options.split_column, options.label_column]
    if options.label_column == "none":
        given.pop()
    named = {_folded(name): name for name in given if name}
    usual = [name for name in (_folded(field.name) for field in table.fields) if holds_paths(name)]
    if is_metadata and not options.label_column:
        usual.append("label")
    return [*named.values(), *(name for name in usual if name not in named)]


def _folded(name: str) -> str:
    folded = name.strip().lower()
    return FILE_NAME if folded == "file name" else folded


def file_column(table: LabelTable, find: Finder, wanted: str | None) -> str:
    """Returns the column that names the most files."""
    names = [field.name for field in table.fields]
    if wanted in names:
        return str(wanted)
    if wanted:
        raise UsageError(f"{table.name} has no column {wanted}, only {sample_names(names, 10)}")
    rows = table.rows[:: max(1, len(table.rows) // _SAMPLE_ROWS)]
    found = {
        field.name: [tuple(find(row[field.name])) for row in rows]
        for field in table.fields
        if field.kind in ("text", "int")
    }
    counts = {name: len(set(files) - {()}) for name, files in found.items()}
    best = [name for name, count in counts.items() if count == max(counts.values()) > 0]
    if not best:
        first = ", ".join(map(str, table.rows[0].values()))[:200]
        raise BuildError(f"No column of {table.name} names a file. Its first row is: {first}")
    # A number that happens to be a file's stem counts for less than a name.
    best = [f.name for f in table.fields if f.name in best and f.kind == "text"] or best
    if any(found[name] != found[best[0]] for name in best):
        raise UsageError(
            f"The columns {sample_names(best)} of {table.name} all name files; choose one with "
            "--file-column"
        )
    return best[0]


def label_column(table: LabelTable, key: str, folders: Collection[str]) -> str | None:
    """Returns the column of classes, if its name, its values or its place shows which it is."""
    fields = [f for f in table.fields if f.name != key and holds_classes(table, f)]
    named = [field.name for field in fields if _LABEL_NAME.fullmatch(field.name)]
    for field in fields:
        values = {row[field.name] for row in table.rows} - {None}
        if field.kind == "text" and values and all(value in folders for value in values):
            return field.name
        is_word = not any(" " in str(value) for value in values)
        if is_word and not table.has_header and len(table.fields) == 2:
            return field.name
    return "label" if "label" in named else next(iter(named), None)


def holds_classes(table: LabelTable, field: Field) -> bool:
    if field.kind != "double":
        return field.kind in ("text", "int", "bool", "label")
    return all(row[field.name] is None or row[field.name].is_integer() for row in table.rows)


def class_name(field: Field, value: Any) -> str:
    """Returns "" for a row that has no class."""
    if value is None or value == -1:
        return ""
    if field.kind == "label":
        return field.class_names[value]
    return str(int(value) if field.kind == "double" else value).strip()


def merge(tables: Iterable[Mapping[str, Field]]) -> Sequence[Field]:
    """Returns the columns of all tables, each with a type that holds the values of all."""
    inferred = [{name: _inferred(field) for name, field in table.items()} for table in tables]
    return [to_field(known) for known in merge_columns(inferred, "json", False).values()]


def _inferred(field: Field) -> InferredType:
    details = {each.name: getattr(field, each.name) for each in dataclasses.fields(Field)}
    return InferredType(**{**details, "children": tuple(map(_inferred, field.children))})
