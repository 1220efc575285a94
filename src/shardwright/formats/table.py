"""Describes a set of table files in any format: their splits, columns and blocks of rows."""

import dataclasses
import functools
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.file_sets import scan_files
from shardwright.schema.field import Field, is_utf8, walk
from shardwright.schema.inference import InferredType, merge_columns
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, describe, downloading_once
from shardwright.storage.listing import FileTree
from shardwright.storage.scanning import Scan
from shardwright.util import concurrency, spilling
from shardwright.util.terminal import sample_names

# A block is parsed at once, and its rows then take about twenty times this size.
BLOCK_SIZE = 1 << 20
MAX_ROW = 128 << 20

COMPRESSED = r"(?:\.(?:gz|bz2|xz|zstd?))?"  # It may end the name of any table.

_MIN_THREADS = 4
_BLOCK_WEIGHT = 4  # A block takes about as much memory as this many files.
_EXTENSIONS = re.compile(
    r"\.(?:(?P<csv>csv|tsv|tab|psv)|(?P<jsonl>jsonl|ndjson|jsonlines)|(?P<parquet>parquet|pq)"
    rf"|(?P<avro>avro)){COMPRESSED}$",
    re.IGNORECASE,
)
_SIGNATURES = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_SPARK_PART = re.compile(r"(^|/)part-\d+[^/]*$")  # Spark writes one even for an empty partition.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


# It gives the columns whose values follow from a file's path.
Constants = Callable[[FileRange], dict[str, str | None]]


class RowBlock(NamedTuple):
    files: tuple[FileRange, ...]
    meta: Any  # Whatever else the format needs in order to read the rows. It travels as JSON.
    rows: int
    size: int  # The decompressed size of its values.
    summary: Any = None  # What the scan found in its rows, if it read them.
    lines: int = 0  # In a format that usually has a row on each line.


@dataclasses.dataclass
class FileScan:
    """What the scan of one file found.

    Attributes:
      format: the name of the file's format.
      fallback_kind: the kind of a column with mixed types, or None if the format has none.
      index: what the format needs in order to read the file by position, if it can.
      features: Hugging Face's description of each column, if the file has one.
      doubt: why the file's only row may really be a whole table.
    """

    format: str
    fallback_kind: str | None = None
    columns: dict[str, InferredType] = dataclasses.field(default_factory=dict)
    blocks: list[RowBlock] = dataclasses.field(default_factory=list)
    bad_rows: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    index: Any = None
    features: dict[str, Any] = dataclasses.field(default_factory=dict)
    doubt: str | None = None


class Table(NamedTuple):
    file: FileRange  # The decompressed file.
    split: str
    constants: dict[str, str | None]  # The columns that its path gives, as `year=2024/` does.
    scan: FileScan


class TableScan:
    """Scans each of `files`, and merges their columns.

    `scan_file(root, file, split, constants)` may run on a worker, as `scanning.Scan` describes.
    """

    def __init__(
        self,
        tree: FileTree,
        files: Sequence[FileRange],
        scan_file: Callable[..., FileScan],
        constants: Constants | None = None,
    ) -> None:
        constants_of = constants or functools.partial(partition_values, tree)

        def scan_of(file: FileRange, split: str) -> Scan:
            return Scan(_scan_table, (scan_file, file, split, constants_of(file)), (file,))

        self.tree, self.notes = tree, list(tree.notes)
        threads = max(_MIN_THREADS, concurrency.core_count())
        scans, self.rejected = scan_files(tree, files, scan_of, threads)
        self.tables = collect_tables(table for _, _, table in scans if table)
        formats: dict[str, str] = {}
        for file, _, _, found in self.tables:
            formats.setdefault(found.format, file.name)
            self.rejected += [(file.name, problem) for problem in found.bad_rows]
            self.notes += [f"{file.name}: {note}." for note in found.notes]
        if len(formats) > 1:
            raise BuildError(
                f"{tree.root} holds tables of several kinds, such as "
                f"{sample_names(formats.values())}. Give one file, or a folder of one kind"
            )
        self.format = next(iter(formats), "")
        self.has_rows = any(table.scan.blocks for table in self.tables)
        self.columns = self._merge_columns()
        if absent := [name for name, known in self.columns.items() if known.absent]:
            names = sample_names(absent)
            self.notes.append(f"Some files lack these columns, which are null there: {names}.")
        if not self.columns if self.has_rows else not self.rejected:
            raise BuildError(f"{tree.root} has no {'columns' if self.has_rows else 'rows'}")

    def reject_empty_splits(self, filled: Collection[str]) -> None:
        if files := [table.file.name for table in self.tables if table.split not in filled]:
            self.rejected.append((sample_names(files), "a split with no rows"))

    def _merge_columns(self) -> dict[str, InferredType]:
        """A file that has only a header counts only if no file has rows."""
        so_far: list[dict[str, InferredType]] = []
        for file, _, _, scan in self.tables:
            if so_far == [scan.columns] or (self.has_rows and not scan.blocks):
                continue
            try:
                so_far = [merge_columns([*so_far, scan.columns], scan.fallback_kind, True)]
            except BuildError as error:
                name = describe(self.tree.root, file.name)
                raise BuildError(f"{name} differs from the files before it. {error}") from error
        return so_far[0] if so_far else {}


def collect_tables(tables: Iterable[Table]) -> Sequence[Table]:
    def weight(table: Table) -> int:
        summaries = (block.summary for block in table.scan.blocks)
        own = len(table.scan.columns) + _BLOCK_WEIGHT * len(table.scan.blocks)
        return own + sum(summary.weight for summary in summaries if summary)

    return spilling.collect(tables, weight)


def _scan_table(
    root: str,
    scan_file: Callable[..., FileScan],
    file: FileRange,
    split: str,
    constants: dict[str, str | None],
) -> Table | None:
    if not file.size and _SPARK_PART.search(file.name):
        return None
    if not all(is_utf8(f"{name}{value}") for name, value in constants.items()):
        raise BadInputError("its path is not UTF-8, so a column cannot hold it; rename it")
    try:
        with downloading_once(root, file):  # A checksum or a size takes a pass of its own.
            file = archives.uncompressed(root, file)
            found = scan_file(root, file, split, constants)
    except BuildError as error:
        raise BuildError(f"{describe(root, file.name)}: {error}") from error
    return Table(file, split, _add_constants(constants, found), found)


def format_by_name(name: str) -> str | None:
    match = _EXTENSIONS.search(name)
    return match.lastgroup if match else None


def format_by_signature(head: bytes) -> str | None:
    return _SIGNATURES.get(head[:4])


def notes_on_json(fields: Iterable[Field]) -> list[str]:
    names = sample_names({part.name for part in walk(fields) if part.kind == "json"})
    return [f"Stored as JSON text, since no one type fits: {names}."] if names else []


def partition_values(tree: FileTree, file: FileRange) -> dict[str, str | None]:
    """Returns Hive's partition columns, whose values are in folder names and not in the file."""
    values: dict[str, str | None] = {}
    for name, equals, value in (each.partition("=") for each in tree.place(file).split("/")[:-1]):
        if name and equals:
            text = urllib.parse.unquote(value, errors="surrogateescape")  # The scan rejects these.
            values.setdefault(name, None if value == _HIVE_NULL else text)
    return values


def _add_constants(given: dict[str, str | None], scan: FileScan) -> dict[str, str | None]:
    """Adds the constant columns that the file lacks to its scan, and returns their values."""
    constants = {name: value for name, value in given.items() if name not in scan.columns}
    for name, value in constants.items():
        is_null = value is None
        scan.columns[name] = InferredType(name, "text", nullable=is_null, absent=is_null)
    return constants
