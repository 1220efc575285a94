"""Finds the table files of a source, recognizes their formats, and chooses the reader of each."""

import importlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from shardwright.errors import BuildError
from shardwright.formats import table
from shardwright.formats.table import FileScan, NumberedRow, TableScan
from shardwright.sources.table.options import TableOptions
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree, list_files
from shardwright.terminal import sample_names

_SNIFF_SIZE = 256
_READERS = {
    "csv": "sources.table.csv_file",
    "jsonl": "sources.table.json_lines",
    "parquet": "sources.table.parquet_file",
    "avro": "formats.avro.table",
}
_JSON_NAME = re.compile(r"\.json(\.gz)?$", re.IGNORECASE)
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")
# Spark and Hugging Face leave these files beside their data.
_NOT_DATA = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|_temporary/.*"
    r"|dataset_(infos?|dict)\.json|state\.json)$"
)


class Reader(Protocol):
    """The module that reads one format. It scans a file once, and can then read any block."""

    UNIT: str  # What its row numbers count, such as "line".

    def scan(self, root: str, file: FileRange, options: TableOptions) -> FileScan:
        """Raises BadInputError for a broken file, and BuildError for an ambiguous one."""

    def rows(self, files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
        """Yields the valid rows of a block, except for the first `skip` of them."""


def reader(format_name: str) -> Reader:
    """Imports a reader on first use, so that a CSV file does not cost the import of Arrow."""
    module: Any = importlib.import_module(f"shardwright.{_READERS[format_name]}")
    return module


def scan_tables(root: str, options: TableOptions, chosen: Sequence[FileRange] | None) -> TableScan:
    def scan_file(root: str, file: FileRange) -> FileScan:
        head = InputFile(root, file).head(_SNIFF_SIZE)
        is_json = _JSON_NAME.search(file.name) or re.match(rb'\W{0,3}\{\s*"', head)
        known = table.format_by_signature(head) or table.format_by_name(file.name)
        return reader(known or ("jsonl" if is_json else "csv")).scan(root, file, options)

    tree = list_files(root)
    return TableScan(tree, chosen or _choose(tree, options), scan_file)


def _choose(tree: FileTree, options: TableOptions) -> list[FileRange]:
    if tree.is_one_file:
        return tree.files
    if logs := [file.name for file in tree.files if _TABLE_LOG.search(file.name)]:
        raise BuildError(
            f"{tree.root} is a Delta or Iceberg table ({logs[0]}), whose files also hold deleted "
            "rows. Export it to Parquet first"
        )
    tree.files = [file for file in tree.files if not _NOT_DATA.search(file.name)]
    has_media = options.image_column or options.audio_column or options.schema
    no_extension = [file for file in tree.files if "." not in file.name.rpartition("/")[2]]
    unnamed = FileTree(tree.root, no_extension, problems=tree.problems)
    files = [file for file in tree.files if table.format_by_name(file.name)]
    files += unnamed.choose(lambda name: False, table.format_by_signature, 4)[0]
    files = files or [file for file in tree.files if _JSON_NAME.search(file.name)]
    others = {file.name for file in tree.files} - {file.name for file in files}
    if not files and not tree.broken:
        only = f", only {sample_names(others)}" if others else ""
        raise BuildError(f"{tree.root} holds no CSV, TSV, JSON Lines, Parquet or Avro file{only}")
    if others and not has_media:
        tree.notes.append(f"Skipped files that are not tables: {sample_names(others)}.")
    return files
