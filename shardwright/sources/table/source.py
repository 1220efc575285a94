"""The source of tables. It scans each file once to plan, and rows keep their order."""

import dataclasses
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.table import RowBlock, Table, TableScan
from shardwright.schema import classes
from shardwright.schema.field import walk
from shardwright.schema.inference import to_field
from shardwright.sources.base import InferringSource, Item, Listing, Processing
from shardwright.sources.table.conversion import (
    Conversion,
    as_label,
    check_columns,
    plan_conversion,
)
from shardwright.sources.table.discovery import scan_tables
from shardwright.sources.table.media_rows import MediaRows
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.rows import RowLoader, as_hint
from shardwright.sources.table.summary import BlockSummary, check_split_count
from shardwright.splits import Fractions
from shardwright.storage.input_file import FileRange

_MIN_RANGE, _MAX_RANGES = 20_000, 64
_VALUE_OVERHEAD = 12


class _Block(NamedTuple):
    table: Table
    block: RowBlock
    summary: BlockSummary


@dataclasses.dataclass(frozen=True)
class TableSource(InferringSource):
    root: str
    options: TableOptions = dataclasses.field(default_factory=TableOptions)
    split_fractions: str | None = None
    files: Sequence[FileRange] | None = None  # By default, the tables that are found in `root`.

    def __post_init__(self) -> None:
        if self.options.split_key and not self.split_fractions:
            raise UsageError("split_key says what split_fractions hash, so it needs them")

    def scan(self, fractions: Fractions | None) -> TableScan:
        return scan_tables(self.root, self.options, fractions, self.files)

    def recorded_options(self) -> dict[str, Any]:
        """Returns the options that are part of every build's fingerprint."""
        options = dataclasses.asdict(
            dataclasses.replace(self.options, schema=None, media_root=None)
        )
        return {name: value for name, value in options.items() if name not in ("shuffle", "seed")}

    def list(self) -> Listing:
        options = self.options
        fractions = Fractions.parse(self.split_fractions) if self.split_fractions else None
        found = self.scan(fractions)
        pa.default_memory_pool().release_unused()  # The scan's threads have ended.
        if not found.has_rows:
            return Listing([], rejected=found.rejected)
        check_columns([c for c in (options.split_column, options.split_key) if c], found.columns)
        conversion = plan_conversion(found, options)
        blocks = _summarize(RowLoader(found.format, conversion), found, options, fractions)
        rows = RowLoader(found.format, _with_classes(conversion, blocks, options, found.notes))
        for table, _, summary in blocks:
            why = f"its {options.split_column} names no split"
            found.rejected += [
                (table.file.name, f"{rows.reader.UNIT} {n}: {why}") for n in summary.unassigned
            ]
        media = MediaRows(rows.conversion, found.columns) if rows.conversion.path_columns else None
        fields = media.fields if media else rows.conversion.fields
        if media:
            items = [item for block in blocks for item in _media_items(rows, media, found, block)]
        else:
            overhead = 16 + sum(len(f.name) + _VALUE_OVERHEAD for f in walk(fields))
            items = [item for block in blocks for item in _items(block, overhead)]
        _check_splits(found, {item.split for item in items}, blocks)
        if media:
            items = media.with_files(items, found, options.media_root)
        seed, settings = (options.seed or 0) if options.shuffle else None, self.recorded_options()
        return Listing(
            items,
            rejected=found.rejected,
            notes=found.notes,
            settings=settings if seed is None else {**settings, "shuffle_seed": seed},
            fields=fields,
            ordered=True,
            shuffle_seed=seed,
            dealt=True,
            loader=media or rows,
            processing=Processing(incidental=list(filter(None, [options.split_column]))),
        )


def _summarize(
    rows: RowLoader, found: TableScan, options: TableOptions, fractions: Fractions | None
) -> list[_Block]:
    """Reads a block only if the scan did not, or if it took the split key for another type."""
    is_csv = rows.conversion.is_csv
    key_type = found.columns[options.split_key] if is_csv and options.split_key else None

    def summarized(table: Table, block: RowBlock) -> _Block:
        summary = block.summary
        if not (summary and summary.is_valid_for(table.constants, key_type)):
            summary = BlockSummary(
                options, fractions, table.split, table.constants, is_csv, key_type
            )
            for batch in (
                rows.read_block(found.tree.root, table, block) if summary.needs_rows else ()
            ):
                summary.add(batch)
        return _Block(table, block, summary)

    return [summarized(table, block) for table in found.tables for block in table.scan.blocks]


def _with_classes(
    conversion: Conversion, blocks: Sequence[_Block], options: TableOptions, notes: list[str]
) -> Conversion:
    fields = {field.name: field for field in conversion.fields}
    for name in options.label_column:
        if fields[name].kind != "label":
            values = set[Any]().union(*(block.summary.labels[name] for block in blocks))
            column = to_field(conversion.found[name])
            fields[name] = as_label(column, map(conversion.reader(name), values), notes)
    for field in fields.values():
        classes.check_storable(field.class_names)
    return dataclasses.replace(conversion, fields=tuple(fields.values()))


def _items(placed: _Block, row_overhead: int) -> Iterator[Item]:
    """Yields an item for each split in each range of the block's rows."""
    table, block, summary = placed

    def item(split: str, first_row: int, count: int, hint: str | None = None) -> Item:
        size = count * (block.size + row_overhead * block.rows) // block.rows
        meta = [block.meta, table.split, table.constants, first_row]
        return Item(split, table.file.name, block.files, meta, "", (0, count), size, hint)

    if not summary.assigns_splits:
        yield item(table.split, 0, block.rows)
        return
    names, codes = summary.splits()
    length = max(_MIN_RANGE, -(-block.rows // _MAX_RANGES))
    for first_row in range(0, block.rows, length):
        for code, split in enumerate(names):
            is_in_split = codes[first_row : first_row + length] == code
            if split and (count := int(np.count_nonzero(is_in_split))):
                yield item(split, first_row, count, as_hint(is_in_split))


def _media_items(
    rows: RowLoader, media: MediaRows, found: TableScan, placed: _Block
) -> Iterator[Item]:
    table, block, summary = placed
    names, codes = summary.splits()
    name, splits = table.file.name, (names[code] for code in codes)
    for batch in rows.read_block(found.tree.root, table, block):
        examples = rows.converter.examples(batch.with_constants(table.constants))
        for number, example in zip(batch.numbers(), examples, strict=True):
            if not (split := next(splits, table.split)):
                continue
            if isinstance(example, BadInputError):
                found.rejected.append((name, str(example)))
            else:
                meta = [posixpath.dirname(name), media.pack(example)]
                yield Item(split, f"{name}, {rows.reader.UNIT} {number}", (), meta)


def _check_splits(found: TableScan, splits: set[str], blocks: Sequence[_Block]) -> None:
    summary = blocks[0].summary
    check_split_count(summary.options, splits)
    if summary.fractions:
        original = set[str]().union(*(block.summary.original_splits for block in blocks))
        summary.fractions.require_room(original - {""})
        summary.fractions.require_filled(splits)
    elif not summary.assigns_splits:
        found.reject_empty_splits(splits)
