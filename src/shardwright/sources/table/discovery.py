"""Finds the table files of a source, recognizes their formats, and scans them."""

import collections
import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import table
from shardwright.formats.file_sets import list_files
from shardwright.formats.table import COMPRESSED, FileScan, TableScan
from shardwright.schema.splits import Fractions
from shardwright.sources.table import json_values
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.reader import Reader, ScanRequest
from shardwright.sources.table.summary import BlockSummary, drop_repeated_labels
from shardwright.storage import scanning
from shardwright.storage.input_file import FileRange, InputFile, describe, keep_downloads
from shardwright.storage.listing import FileTree
from shardwright.util import concurrency, forking
from shardwright.util.terminal import sample_names

Scan = Callable[[str, FileRange, ScanRequest], FileScan]

_SNIFF_SIZE = 256
_MANY_FILES, _SMALL_FILE = 200, 256 << 10
_READERS = {
    "csv": "csv_file.CsvReader",
    "jsonl": "json_lines.JsonLinesReader",
    "json": "json_array.JsonArrayReader",
    "parquet": "parquet_file.ParquetReader",
    "arrow": "arrow_file.ArrowReader",
    "avro": "avro_file.AvroReader",
    "text": "text_units.TextReader",
}
# Files with these names are tables only in a folder that has no others.
_ARROW_NAME = re.compile(rf"\.(arrows?|feather|ipc){COMPRESSED}$", re.IGNORECASE)
_JSON_NAME = re.compile(rf"\.json{COMPRESSED}$", re.IGNORECASE)
_ARROW_SIGNATURE = re.compile(rb"ARROW1\0\0|FEA1\0|\xff{4}...\0", re.DOTALL)
_WORKBOOKS = {
    "an Excel workbook": re.compile(r"(^|/)xl/workbook\.(xml|bin)$|\.xls[xmb]?$", re.IGNORECASE),
    "an OpenDocument spreadsheet": re.compile(r"^META-INF/manifest\.xml$|\.ods$"),
}
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")
# Spark and Hugging Face leave these files beside their data.
_NOT_DATA = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|_temporary/.*"
    r"|dataset_(infos?|dict)\.json|state\.json)$"
)


def reader_class(format_name: str) -> type[Reader]:
    module, name = _READERS[format_name].split(".")
    return getattr(importlib.import_module(f"shardwright.sources.table.{module}"), name)


def scan_tables(
    root: str,
    options: TableOptions,
    fractions: Fractions | None,
    chosen: Sequence[FileRange] | None,
) -> TableScan:
    tree = list_files(root)
    found = scan_files(tree, chosen or _choose(tree, options), options, fractions, _recognize)
    _check_single_objects(found)
    return found


def scan_files(
    tree: FileTree,
    files: Sequence[FileRange],
    options: TableOptions,
    fractions: Fractions | None,
    recognize: Callable[[str, FileRange], tuple[str, Scan]],
    constants: table.Constants | None = None,
) -> TableScan:
    """`recognize(root, file)` gives the name of a file's format, and the function that scans it."""
    threads = scanning.Threads(-(-concurrency.core_count() // max(1, len(files) // 2)))
    scan_file = functools.partial(_scan_file, recognize, options, fractions, threads)
    if fractions or options.split_column:
        keep_downloads(tree.root, files)  # The shards of each split read every block.
    if scanning.is_delegated() or not _is_worth_forking(tree, files):
        return TableScan(tree, files, scan_file, constants)
    pool = forking.ForkPool(concurrency.core_count(), lambda arguments: scan_file(*arguments))
    with contextlib.closing(pool):
        return TableScan(tree, files, lambda *arguments: pool.call(arguments), constants)


def _scan_file(
    recognize: Callable[[str, FileRange], tuple[str, Scan]],
    options: TableOptions,
    fractions: Fractions | None,
    threads: int,
    root: str,
    file: FileRange,
    split: str,
    constants: dict[str, str | None],
) -> FileScan:
    name, scan = recognize(root, file)
    new_summary = functools.partial(
        BlockSummary, options, fractions, split, constants, name == "csv"
    )
    found = scan(root, file, ScanRequest(options, threads, new_summary))
    drop_repeated_labels(block.summary for block in found.blocks if block.summary)
    return found


def _recognize(root: str, file: FileRange) -> tuple[str, Scan]:
    name = _format_of(file.name, InputFile(root, file).head(_SNIFF_SIZE))
    return name, reader_class(name).scan


def _is_worth_forking(tree: FileTree, files: Sequence[FileRange]) -> bool:
    """Scanning a small file is mostly Python, which threads cannot spread over the cores."""
    is_small = sum(file.size for file in files) < _SMALL_FILE * len(files)
    is_local = not storage.get_filesystem(tree.root).remote
    has_cores = concurrency.core_count() > 1 and forking.can_fork(runs_users_code=False)
    return len(files) >= _MANY_FILES and is_small and is_local and has_cores


def _format_of(name: str, head: bytes) -> str:
    known = table.format_by_signature(head)
    if known:
        return known
    if _ARROW_SIGNATURE.match(head) or _ARROW_NAME.search(name):
        return "arrow"
    is_json = _JSON_NAME.search(name)
    known = "jsonl" if is_json else table.format_by_name(name)
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # In any Unicode form.
    if known in (None, "jsonl") and re.match(rb"\[" if is_json else rb"\[\s*\{", start):
        return "json"
    return known or ("jsonl" if re.match(rb'\W{0,3}\{\s*"', head) else "csv")


def _check_single_objects(found: TableScan) -> None:
    """A folder may have a JSON file for each example, but a split with one example is a mistake."""
    files = collections.Counter(each.split for each in found.tables)
    doubtful = [each for each in found.tables if each.scan.doubt]
    for file, split, _, scan in doubtful:
        if files[split] == 1 or scan.doubt == json_values.PANDAS:
            raise BuildError(f"{describe(found.tree.root, file.name)}: {scan.doubt}")
    if doubtful:
        first = doubtful[0]
        found.notes.append(
            f"Each JSON object is one example. {first.file.name}: {first.scan.doubt}."
        )


def _choose(tree: FileTree, options: TableOptions) -> Sequence[FileRange]:
    if tree.is_one_file:
        _reject_workbooks(tree)
        return tree.files
    logs = [file.name for file in tree.files if _TABLE_LOG.search(file.name)]
    if logs:
        raise BuildError(
            f"{tree.root} is a Delta or Iceberg table ({logs[0]}), whose files also hold deleted "
            "rows. Export it to Parquet first"
        )
    tree.files = [file for file in tree.files if not _NOT_DATA.search(file.name)]
    has_media = (
        options.image_column or options.mask_column or options.audio_column or options.schema
    )
    no_extension = [file for file in tree.files if "." not in file.name.rpartition("/")[2]]
    unnamed = FileTree(tree.root, no_extension, problems=tree.problems)
    files = [file for file in tree.files if table.format_by_name(file.name)]
    files += unnamed.choose(lambda name: False, table.format_by_signature, 4)[0]
    for pattern in (_ARROW_NAME, _JSON_NAME):
        files = files or [file for file in tree.files if pattern.search(file.name)]
    others = {file.name for file in tree.files} - {file.name for file in files}
    if not files and not tree.broken:
        _reject_workbooks(tree)
        only = f", only {sample_names(others)}" if others else ""
        raise BuildError(f"{tree.root} holds no CSV, TSV, JSON, Parquet, Arrow or Avro file{only}")
    if others and not has_media:
        tree.notes.append(f"Skipped files that are not tables: {sample_names(others)}.")
    return files


def _reject_workbooks(tree: FileTree) -> None:
    """A workbook is a zip file, so the tree may list its members."""
    for what, pattern in _WORKBOOKS.items():
        for file in filter(lambda file: pattern.search(file.name), tree.files):
            # Some programs give a file of tab-separated text the extension .xls.
            if file.packing or InputFile(tree.root, file).head(2) in (b"PK", b"\xd0\xcf"):
                name = describe(tree.root, file.path)
                raise BuildError(f"{name} is {what}. Save each sheet as CSV")
