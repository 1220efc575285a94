"""Reads a table of labels into memory, as values that can travel as JSON."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError, BuildError, ShardwrightError, UsageError
from shardwright.media.audio.kinds import has_audio_extension
from shardwright.media.image.kinds import has_image_extension
from shardwright.media.video.kinds import has_video_extension
from shardwright.schema.field import Example, Field, Kind, walk
from shardwright.schema.traversal import map_leaves
from shardwright.sources.base import load_all
from shardwright.sources.labels.names import Finder
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree

_TEXT_OPTIONS = ("encoding", "delimiter", "quote", "escape", "decimal", "skip_rows", "header")
_TEXT_FLAG = re.compile(rf"--({'|'.join(_TEXT_OPTIONS).replace('_', '-')})\b")
_SCHEMA_ADVICE = re.compile(r" To [a-z ]+, give its type in a --schema.*")
_IS_PLAIN_TEXT = re.compile(r"\.(csv|tsv|txt|lst|list)$", re.IGNORECASE)
_MEDIA_EXTENSIONS = (has_image_extension, has_audio_extension, has_video_extension)


class LabelTable(NamedTuple):
    name: str
    fields: list[Field]
    rows: list[Example]
    rejected: list[tuple[str, str]]
    notes: list[str]
    has_header: bool


def locate(tree: FileTree, others: Sequence[FileRange], path: str, flag: str) -> FileRange:
    """Finds the file that an option names, from the working folder or else in the source."""
    full = storage.absolute(path)
    in_source = {file.name: file for file in others}
    found = in_source.get(full.removeprefix(f"{tree.root}/"))
    if found:
        return found
    try:
        return FileRange.of(full)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        ending = [file for name, file in in_source.items() if f"/{name}".endswith(f"/{path}")]
        if path in in_source or len(ending) == 1:
            return in_source.get(path) or ending[0]
        raise UsageError(f"{flag}: {path} is not one file, here or in {tree.root}") from error


def read_table(tree: FileTree, file: FileRange, find: Finder, given: Sequence[str]) -> LabelTable:
    """Reads it as the table builder would. `given` holds options of that builder, as NAME=VALUE."""
    # Late, since most folders have no table.
    from shardwright.sources.table import TableOptions, TableSource

    # The table builder lists its source, so it gets a copy and not the folder or archive.
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, os.path.basename(file.name))
        try:
            if file.name in tree.problems:
                raise BadInputError(tree.problems[file.name])
            data = InputFile(tree.root, file).read()
            storage.write(path, data)
            options = {**_dialect(file.name, data, find), **_parse_options(given)}
            source = TableSource(path, TableOptions(**options))
            listing = source.list()
            loaded = list(load_all(source, listing))
        except ShardwrightError as error:
            reason = str(error).replace(f"{path}: ", "").replace(path, "it")
            flag = _TEXT_FLAG.search(reason)
            if flag:
                reason += f". For this table, write that as --table-option {flag[1]}=VALUE"
            kind = UsageError if isinstance(error, UsageError) else BuildError
            raise kind(f"Cannot read the labels in {file.name}: {reason}") from error
    reasons = [why for _, why in listing.rejected]
    reasons += [str(row) for row in loaded if isinstance(row, BadInputError)]
    rows = [dict(row) for row in loaded if not isinstance(row, BadInputError)]
    if not rows:
        raise BuildError(f"Cannot read the labels in {file.name}: {[*reasons, 'it is empty'][0]}")
    fields = [f for f in listing.fields if all(part.held_as != "bytes" for part in walk([f]))]
    notes = [
        f"Left out the column {field.name} of {file.name}, which holds bytes."
        for field in listing.fields
        if field not in fields
    ]
    # They say how cells were read. A table of labels takes no schema.
    notes += [_SCHEMA_ADVICE.sub("", note) for note in listing.notes]
    parse = map_leaves(fields, lambda field: json.loads if field.kind == "json" else None)
    if parse:
        rows = list(map(parse, rows))
    rejected = [(file.name, why) for why in reasons]
    has_header = options.get("header") != "no"
    return LabelTable(file.name, list(map(_plain, fields)), rows, rejected, notes, has_header)


def _dialect(name: str, data: bytes, find: Finder) -> dict[str, Any]:
    """The files tell what a table alone cannot: a first line that names one is not a header."""
    if not _IS_PLAIN_TEXT.search(name) or os.path.basename(name).lower() == "metadata.csv":
        return {}
    first = data[:4096].decode(json.detect_encoding(data), "replace").strip().split("\n")[0].strip()
    has_spaces = " " in first and not re.search(r"[\t,;|]", first)
    cells = [cell.strip('" ') for cell in re.split(" " if has_spaces else r"[\t,;|]", first)]
    options = {"delimiter": "space"} if has_spaces and not name.lower().endswith("sv") else {}
    if any(find(cell) or any(has(cell) for has in _MEDIA_EXTENSIONS) for cell in cells[:2]):
        options["header"] = "no"
    return options


def _parse_options(given: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for text in given:
        name, equals, value = text.partition("=")
        name = name.replace("-", "_")
        if name not in _TEXT_OPTIONS or not equals:
            raise UsageError(f"table_option sets one of {', '.join(_TEXT_OPTIONS)}; got {text!r}")
        options[name] = int(value) if name == "skip_rows" and value.isdecimal() else value
    return options


def _plain(field: Field) -> Field:
    """Decimals and UUIDs travel as text, and stay text."""
    kind: Kind = "text" if field.kind in ("decimal", "uuid") else field.kind
    return dataclasses.replace(field, kind=kind, children=tuple(map(_plain, field.children)))
