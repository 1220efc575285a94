"""The source of tables in CSV, TSV, JSON Lines, Parquet or Avro. Rows keep their order."""

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.table import RowBlock, Table, TableScan
from shardwright.schema import classes
from shardwright.schema.field import walk
from shardwright.schema.inference import to_field
from shardwright.sources.base import InferringSource, Item, Listing, Processing
from shardwright.sources.table import discovery
from shardwright.sources.table.conversion import as_label, check_columns, plan_conversion
from shardwright.sources.table.discovery import scan_tables
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.rows import MediaRows, RowLoader
from shardwright.splits import Fractions
from shardwright.storage.input_file import FileRange

_MAX_SPLITS = 100
_MIN_RANGE, _MAX_RANGES = 20_000, 64
_VALUE_OVERHEAD = 12


@dataclasses.dataclass(frozen=True)
class TableSource(InferringSource):
    root: str
    options: TableOptions = dataclasses.field(default_factory=TableOptions)
    split_fractions: str | None = None
    files: Sequence[FileRange] | None = None  # By default, the tables that are found in `root`.

    def __post_init__(self) -> None:
        if self.options.split_key and not self.split_fractions:
            raise UsageError("split_key says what split_fractions hash, so it needs them")

    def list(self) -> Listing:
        options, found = self.options, scan_tables(self.root, self.options, self.files)
        if not found.has_rows:
            return Listing([], rejected=found.rejected)
        check_columns([c for c in (options.split_column, options.split_key) if c], found.columns)
        conversion = plan_conversion(found.columns, found.format == "csv", options, found.notes)
        fractions = Fractions.parse(self.split_fractions) if self.split_fractions else None
        rows = self._with_classes(RowLoader(found.format, conversion, options, fractions), found)
        media = MediaRows(rows.conversion, found.columns) if rows.conversion.path_columns else None
        fields = media.fields if media else rows.conversion.fields
        row_overhead = 16 + sum(len(f.name) + _VALUE_OVERHEAD for f in walk(fields))
        original_splits: set[str] = set()
        items = [
            item
            for table in found.tables
            for block in table.scan.blocks
            for item in _items(rows, media, found, table, block, row_overhead, original_splits)
        ]
        _check_splits(rows, found, {item.split for item in items}, original_splits)
        if media:
            items = media.with_files(items, found, options.media_root)
        return Listing(
            items,
            rejected=found.rejected,
            notes=found.notes,
            settings=dataclasses.asdict(dataclasses.replace(options, schema=None, media_root=None)),
            fields=fields,
            ordered=True,
            dealt=True,
            loader=media or rows,
            processing=Processing(incidental=list(filter(None, [options.split_column]))),
        )

    def _with_classes(self, rows: RowLoader, found: TableScan) -> RowLoader:
        fields = {field.name: field for field in rows.conversion.fields}
        for name in self.options.label_column:
            if fields[name].kind != "label":
                read = rows.conversion.reader(name)
                blocks = (
                    rows.read_block(self.root, t, b) for t in found.tables for b in t.scan.blocks
                )
                values = (read(row.get(name)) for _, row in itertools.chain.from_iterable(blocks))
                fields[name] = as_label(to_field(found.columns[name]), values, found.notes)
        for field in fields.values():
            classes.check_storable(field.class_names)
        conversion = dataclasses.replace(rows.conversion, fields=tuple(fields.values()))
        return dataclasses.replace(rows, conversion=conversion)


def _items(
    rows: RowLoader,
    media: MediaRows | None,
    found: TableScan,
    table: Table,
    block: RowBlock,
    row_overhead: int,
    original_splits: set[str],
) -> Iterator[Item]:
    """Yields an item for each split in each range of the block's rows, or for each media row."""
    counts: collections.Counter[tuple[int, str]] = collections.Counter()
    unit, name = discovery.reader(rows.format).UNIT, table.file.name
    if not (rows.assigns_splits or media):
        counts[0, table.split] = block.rows
    convert, assign = rows.conversion.converter(), rows.split_assigner(table.split)
    # A worker assigns splits from the start of a range, so a large row group needs several.
    length = max(_MIN_RANGE, -(-block.rows // _MAX_RANGES))
    numbered = () if counts else rows.read_block(found.tree.root, table, block)
    for position, (number, row) in enumerate(numbered):
        original, split = assign(row)
        original_splits.add(original)
        try:
            if not split:
                raise BadInputError(f"its {rows.options.split_column} names no split")
            if media:
                meta: Any = [posixpath.dirname(name), media.pack(convert(row))]
                yield Item(split, f"{name}, {unit} {number}", (), meta)
            else:
                counts[position // length * length, split] += 1
        except BadInputError as error:
            found.rejected.append((name, f"{unit} {number}: {error}"))
    for (first_row, split), count in counts.items():
        size = count * (block.size + row_overhead * block.rows) // block.rows
        meta = [block.meta, table.split, table.constants, first_row]
        yield Item(split, name, block.files, meta, span=(0, count), size=size)


def _check_splits(rows: RowLoader, found: TableScan, splits: set[str], original: set[str]) -> None:
    if len(splits) > _MAX_SPLITS:
        raise UsageError(f"The column {rows.options.split_column} names {len(splits)} splits")
    if rows.fractions:
        rows.fractions.require_room(original - {""})
        rows.fractions.require_filled(splits)
    elif not rows.assigns_splits:
        found.reject_empty_splits(splits)
