"""Finds the tables of a source and scans them: their splits, blocks and columns."""

import dataclasses
import re
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from shardwright import concurrency
from shardwright.errors import BadInputError, BuildError
from shardwright.schema.inference import InferredType, inferred_type, merged
from shardwright.sources.table import kinds
from shardwright.sources.table.base import FileScan, RowBlock
from shardwright.sources.table.options import TableOptions
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, InputFile, describe
from shardwright.storage.listing import FileTree, list_files, natural_order
from shardwright.terminal import sample_names

_THREADS = 4
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")
# What Spark and Hugging Face leave beside their data.
_NOT_DATA = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|_temporary/.*"
    r"|dataset_(infos?|dict)\.json|state\.json)$"
)
_SPARK_PART = re.compile(r"(^|/)part-\d+[^/]*$")  # It writes one for an empty partition too.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Table(NamedTuple):
    file: FileRange
    split: str
    constants: dict[str, str | None]  # From folders such as `year=2024`.
    blocks: Sequence[RowBlock]


@dataclasses.dataclass
class TableScan:
    tree: FileTree
    kind: str = "csv_file"
    tables: list[Table] = dataclasses.field(default_factory=list)
    columns: dict[str, InferredType] = dataclasses.field(default_factory=dict)
    rejected: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def scan_tables(root: str, options: TableOptions, chosen: Sequence[FileRange] | None) -> TableScan:
    tree = list_files(root)
    found = TableScan(tree, notes=list(tree.notes))
    files, found.rejected = tree.readable(chosen or _choose(tree, options, found.notes))

    def scan(file: FileRange) -> tuple[str, FileScan] | BadInputError:
        try:
            file = archives.gunzipped(root, file)
            kind = kinds.identify(file.name, InputFile(root, file).head(kinds.SNIFF_SIZE))
            return kind, kinds.reader(kind).scan(root, file, options)
        except BadInputError as error:
            return error
        except BuildError as error:
            raise BuildError(f"{describe(root, file.name)}: {error}") from error

    splits, strays = tree.splits(files)
    found.rejected += strays
    empty = {f.name for f in files if not f.size and _SPARK_PART.search(f.name)}
    files = [file for file in files if file.name in splits and file.name not in empty]
    files.sort(key=lambda file: natural_order(file.name))
    by_kind: dict[str, str] = {}
    columns: dict[str, dict[str, InferredType]] = {}
    headers_only: dict[str, dict[str, InferredType]] = {}
    for file, result in zip(files, concurrency.ordered_map(scan, files, _THREADS), strict=True):
        if isinstance(result, BadInputError):
            found.rejected.append((file.name, str(result)))
            continue
        found.kind, scanned = result
        by_kind.setdefault(found.kind, file.name)
        constants = _constants(tree.place(file), scanned)
        found.tables.append(Table(file, splits[file.name], constants, scanned.blocks))
        (columns if scanned.blocks else headers_only)[describe(root, file.name)] = scanned.columns
        found.rejected += [(file.name, problem) for problem in scanned.bad_rows]
        found.notes += [f"{file.name}: {note}." for note in scanned.notes]
    if len(by_kind) > 1:
        raise BuildError(
            f"{root} holds tables of several kinds, such as {sample_names(by_kind.values())}. Give one "
            "file, or a folder of one kind"
        )
    found.columns = _columns_of_all(columns or headers_only, kinds.reader(found.kind).ANY)
    if absent := [name for name, known in found.columns.items() if known.absent]:
        found.notes.append(
            f"Some files lack these columns, which are null there: {sample_names(absent)}."
        )
    return found


def _columns_of_all(
    files: dict[str, dict[str, InferredType]], any_kind: str | None
) -> dict[str, InferredType]:
    so_far: list[dict[str, InferredType]] = []
    for name, columns in files.items():
        try:
            so_far = [merged([*so_far, columns], any_kind, are_files=True)]
        except BuildError as error:
            raise BuildError(f"{name} differs from the files before it. {error}") from error
    return so_far[0] if so_far else {}


def _choose(tree: FileTree, options: TableOptions, notes: list[str]) -> list[FileRange]:
    if tree.is_one_file:
        return tree.files
    if logs := [file.name for file in tree.files if _TABLE_LOG.search(file.name)]:
        raise BuildError(
            f"{tree.root} is a Delta or Iceberg table ({logs[0]}), whose files also hold deleted "
            "rows. Export it to Parquet first"
        )
    tree.files = [file for file in tree.files if not _NOT_DATA.search(file.name)]
    has_media = options.image_column or options.audio_column or options.schema

    def is_decided(name: str) -> bool:
        return bool(kinds.by_name(name)) or "." in name.rpartition("/")[2]

    unnamed = FileTree(
        tree.root, [f for f in tree.files if not is_decided(f.name)], problems=tree.problems
    )
    files = [file for file in tree.files if kinds.by_name(file.name)]
    files += unnamed.choose(lambda name: False, kinds.by_signature, 4)[0]
    files = files or [f for f in tree.files if re.search(r"\.json(\.gz)?$", f.name, re.IGNORECASE)]
    others = {file.name for file in tree.files} - {file.name for file in files}
    if not files and not tree.broken:
        only = f", only {sample_names(others)}" if others else ""
        raise BuildError(f"{tree.root} holds no CSV, TSV, JSON Lines, Parquet or Avro file{only}")
    if others and not has_media:
        notes.append(f"Passed over files that are not tables: {sample_names(others)}.")
    return files


def _constants(place: str, scanned: FileScan) -> dict[str, str | None]:
    """Hive's partitions: a column that the files leave out, since the folder's name gives it."""
    constants: dict[str, str | None] = {}
    for name, equals, value in (folder.partition("=") for folder in place.split("/")[:-1]):
        if name and equals and name not in scanned.columns:
            constants[name] = None if value == _HIVE_NULL else urllib.parse.unquote(value)
            is_null = constants[name] is None
            scanned.columns[name] = inferred_type(name, "text", nullable=is_null, absent=is_null)
    return constants
