"""The source of tables. It scans each file once to plan, and rows keep their order."""

import dataclasses
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.table import RowBlock, Table, TableScan, collect_tables
from shardwright.schema import classes
from shardwright.schema.field import walk
from shardwright.schema.inference import to_field
from shardwright.schema.splits import Fractions
from shardwright.sources.base import Item, Listing, Processing
from shardwright.sources.masks import with_mask_types
from shardwright.sources.settings import settings_of
from shardwright.sources.table.conversion import (
    Conversion,
    as_label,
    check_columns,
    plan_conversion,
)
from shardwright.sources.table.discovery import scan_tables
from shardwright.sources.table.media_rows import MediaRows
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.rows import MIN_RANGE, RowLoader, RowRange, as_hint
from shardwright.sources.table.summary import BlockSummary, check_split_count
from shardwright.storage.input_file import FileRange
from shardwright.storage.scanning import Scan
from shardwright.util import spilling
from shardwright.util.terminal import sample_names

_MAX_RANGES = 64
_VALUE_OVERHEAD = 12


class _Totals:
    """Merges the summaries of all blocks."""

    def __init__(self, found: TableScan, options: TableOptions) -> None:
        self.labels: dict[str, set[Any]] = {name: set() for name in options.label_column}
        self.original_splits: set[str] = set()
        self.unassigned: list[tuple[str, int]] = []
        self.has_a_row_on_each_line = True
        for table in found.tables:
            self.has_a_row_on_each_line &= all(b.lines == b.rows for b in table.scan.blocks)
            for summary in (block.summary for block in table.scan.blocks):
                for name, values in summary.labels.items():
                    self.labels[name] |= values
                self.original_splits |= summary.original_splits
                self.unassigned += [(table.file.name, number) for number in summary.unassigned]


@dataclasses.dataclass(frozen=True)
class TableSource:
    root: str
    options: TableOptions = dataclasses.field(default_factory=TableOptions)
    split_fractions: str | None = None
    files: Sequence[FileRange] | None = None  # By default, the tables that are found in `root`.

    def __post_init__(self) -> None:
        if self.options.split_key and not self.split_fractions:
            raise UsageError("split_key says what split_fractions hash, so it needs them")

    def scan(self, fractions: Fractions | None) -> TableScan:
        return scan_tables(self.root, self.options, fractions, self.files)

    def list(self) -> Listing:
        options = self.options
        fractions = Fractions.parse(self.split_fractions) if self.split_fractions else None
        found = self.scan(fractions)
        pa.default_memory_pool().release_unused()  # The scan's threads have ended.
        if not found.has_rows:
            no_columns = Conversion(fields=(), found={}, is_csv=False, decimal=None, declared={})
            return Listing([], rejected=found.rejected, loader=RowLoader(found.format, no_columns))
        check_columns([c for c in (options.split_column, options.split_key) if c], found.columns)
        conversion = plan_conversion(found, options)
        _complete_summaries(RowLoader(found.format, conversion), found, options, fractions)
        totals = _Totals(found, options)
        conversion = _with_classes(conversion, totals, options, found.notes)
        rows = RowLoader(found.format, conversion, totals.has_a_row_on_each_line)
        why = f"its {options.split_column} names no split"
        found.rejected += [
            (name, f"{rows.reader.UNIT} {n}: {why}") for name, n in totals.unassigned
        ]
        blocks = ((table, block) for table in found.tables for block in table.scan.blocks)
        media = MediaRows(rows.conversion, found.columns) if rows.conversion.path_columns else None
        fields = media.fields if media else rows.conversion.fields
        if media:
            found_items = (_media_items(rows, media, found, *each) for each in blocks)
        else:
            overhead = 16 + sum(len(f.name) + _VALUE_OVERHEAD for f in walk(fields))
            found_items = (_items(*each, overhead) for each in blocks)
        items = spilling.collect(itertools.chain.from_iterable(found_items), _item_weight)
        _check_splits(found, {item.split for item in items}, totals, options, fractions)
        if media:
            items = media.with_files(items, found, options.media_root)
        listing = Listing(
            items,
            rejected=found.rejected,
            notes=found.notes,
            settings=settings_of(options),
            fields=fields,
            ordered=True,
            shuffle_seed=options.seed,
            dealt=True,
            loader=media or rows,
            processing=_processing(found, options, fractions),
        )
        return with_mask_types(self, listing)


def _processing(found: TableScan, options: TableOptions, fractions: Fractions | None) -> Processing:
    processing = Processing(incidental=list(filter(None, [options.split_column])))
    matrices = [name for name, known in found.columns.items() if known.is_matrix]
    if matrices and (fractions or options.split_column):
        fault = f"gave rows the values of other rows in {sample_names(matrices)}"
        return dataclasses.replace(processing, revision=1, earlier_fault=fault)
    return processing


def _complete_summaries(
    rows: RowLoader, found: TableScan, options: TableOptions, fractions: Fractions | None
) -> None:
    """Reads a block only if the scan did not, or if it took the split key for another type."""
    is_csv = rows.conversion.is_csv
    key_type = found.columns[options.split_key] if is_csv and options.split_key else None

    def is_complete(table: Table, block: RowBlock) -> bool:
        return bool(block.summary and block.summary.is_valid_for(table.constants, key_type))

    def empty(table: Table) -> BlockSummary:
        return BlockSummary(options, fractions, table.split, table.constants, is_csv, key_type)

    def scan_of(table: Table, block: RowBlock) -> Scan:
        name, bare = table.file.name, block._replace(summary=None)
        return Scan(_summarize, (rows, name, bare, empty(table)), block.files)

    def completed(table: Table) -> Table:
        for number, block in enumerate(table.scan.blocks):
            if not is_complete(table, block):
                summary = next(summaries) if scans else empty(table)
                if isinstance(summary, BadInputError):
                    raise summary
                table.scan.blocks[number] = block._replace(summary=summary)
        return table

    lacking = ((t, b) for t in found.tables for b in t.scan.blocks if not is_complete(t, b))
    first = next(lacking, None)
    if first:
        needed = itertools.chain([first], lacking) if empty(first[0]).needs_rows else ()
        scans = list(itertools.starmap(scan_of, needed))
        summaries = found.tree.scan(scans, threads=1)
        found.tables = collect_tables(map(completed, found.tables))


def _summarize(
    root: str, rows: RowLoader, name: str, block: RowBlock, summary: BlockSummary
) -> BlockSummary:
    for batch in rows.read_block(root, name, block):
        summary.add(batch)
    return summary


def _with_classes(
    conversion: Conversion, totals: _Totals, options: TableOptions, notes: list[str]
) -> Conversion:
    fields = {field.name: field for field in conversion.fields}
    for name in options.label_column:
        if fields[name].kind != "label":
            column, values = to_field(conversion.found[name]), totals.labels[name]
            fields[name] = as_label(column, map(conversion.reader(name), values), notes)
            declare = f'pass --schema with {{"{name}": {{"label": [...]}}}}, listing every class'
            classes.check_letter_case(fields[name].class_names, declare)
    for field in fields.values():
        classes.check_storable(field.class_names)
    return dataclasses.replace(conversion, fields=tuple(fields.values()))


def _item_weight(item: Item) -> int:
    return 2 + len(item.hint or "") // 512


def _items(table: Table, block: RowBlock, row_overhead: int) -> Iterator[Item]:
    """Yields an item for each split in each range of the block's rows."""
    summary = block.summary

    def item(split: str, first_row: int, count: int) -> Item:
        size = count * (block.size + row_overhead * block.rows) // block.rows
        meta = list(RowRange(block.meta, table.split, table.constants, first_row))
        return Item(split, table.file.name, block.files, meta, span=(0, count), size=size)

    if not summary.assigns_splits:
        yield item(table.split, 0, block.rows)
        return
    names, codes = summary.splits()
    length = max(MIN_RANGE, -(-block.rows // _MAX_RANGES))
    for first_row in range(0, block.rows, length):
        for code, split in enumerate(names):
            is_in_split = codes[first_row : first_row + length] == code
            count = int(np.count_nonzero(is_in_split))
            if split and count:
                yield item(split, first_row, count)._replace(hint=as_hint(is_in_split))


def _media_items(
    rows: RowLoader, media: MediaRows, found: TableScan, table: Table, block: RowBlock
) -> Iterator[Item]:
    names, codes = block.summary.splits()
    name, splits = table.file.name, (names[code] for code in codes)
    for batch in rows.read_block(found.tree.root, name, block):
        examples = rows.converter.examples(batch.with_constants(table.constants))
        for number, example in zip(batch.numbers(), examples, strict=True):
            split = next(splits, table.split)
            if not split:
                continue
            if isinstance(example, BadInputError):
                found.rejected.append((name, str(example)))
            else:
                meta = [posixpath.dirname(name), media.pack(example)]
                yield Item(split, f"{name}, {rows.reader.UNIT} {number}", (), meta)


def _check_splits(
    found: TableScan,
    splits: set[str],
    totals: _Totals,
    options: TableOptions,
    fractions: Fractions | None,
) -> None:
    check_split_count(options, splits)
    if fractions:
        fractions.require_room(totals.original_splits - {""})
        fractions.require_filled(splits)
    elif not options.split_column:
        found.reject_empty_splits(splits)
