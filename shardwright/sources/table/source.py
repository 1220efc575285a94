"""Tables: CSV, TSV, JSON Lines, Parquet and Avro. Rows keep their order."""

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError, UsageError
from shardwright.schema import classes
from shardwright.schema.field import Example, walk
from shardwright.schema.inference import to_field
from shardwright.sources.base import FileRange, InputFile, Item, Listing, input_files
from shardwright.sources.hooks import Hooks
from shardwright.sources.table import kinds, labels
from shardwright.sources.table.base import NumberedRow, RowBlock
from shardwright.sources.table.conversion import Conversion, decide, require_columns
from shardwright.sources.table.media import MediaRows
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.scan import Table, TableScan, scan_tables
from shardwright.splits import DEFAULT_SPLIT, Fractions
from shardwright.terminal import sample_names

_MAX_SPLITS = 100
_MIN_STRETCH, _MAX_STRETCHES = 20_000, 64
_BYTES_AROUND_A_VALUE = 12
_BATCH_BYTES = 1 << 20


class TableSource(Hooks):
    """`list` settles the fields, which `load` then needs."""

    def __init__(
        self,
        root: str,
        options: TableOptions | None = None,
        split_fractions: str | None = None,
        files: Sequence[FileRange] | None = None,
    ) -> None:
        self.root = root
        self._files = files  # By default, the tables that are found in `root`.
        self._options = options = options or TableOptions()
        self._fractions = Fractions.parse(split_fractions) if split_fractions else None
        if options.split_key and not split_fractions:
            raise UsageError("split_key says what split_fractions hash, so it needs them")
        self.incidental = [options.split_column] if options.split_column else []
        self._kind = "csv_file"
        self._conversion = Conversion((), {}, False, None)
        self._media: MediaRows | None = None

    def list(self) -> Listing:
        options, found = self._options, scan_tables(self.root, self._options, self._files)
        if not any(table.blocks for table in found.tables):
            if found.rejected:
                return Listing([], rejected=found.rejected)
            raise BuildError(f"{self.root} has no rows")
        if not found.columns:
            raise BuildError(f"{self.root} has no columns")
        self._kind = found.kind
        require_columns([c for c in (options.split_column, options.split_key) if c], found.columns)
        self._conversion = decide(found.columns, found.kind == "csv_file", options, found.notes)
        self._find_classes(found)
        if self._conversion.path_columns:
            self._media = MediaRows(self._conversion, found.columns)
        fields = self._media.fields if self._media else self._conversion.fields
        row_overhead = 16 + sum(len(f.name) + _BYTES_AROUND_A_VALUE for f in walk(fields))
        before_dealing: set[str] = set()
        items = [
            item
            for table in found.tables
            for block in table.blocks
            for item in self._items(found, table, block, row_overhead, before_dealing)
        ]
        self._check_splits(found, {item.split for item in items}, before_dealing)
        if self._media:
            items = self._media.with_files(items, found, options.media_root)
        settings = dataclasses.asdict(dataclasses.replace(options, schema=None, media_root=None))
        return Listing(
            items,
            (),
            found.rejected,
            found.notes,
            settings,
            fields=fields,
            ordered=True,
            dealt=True,
        )

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        if self._media:
            yield self._media.load(item, files)
            return
        start, stop = item.span or (0, 0)
        meta, split, constants, first_row = item.meta
        if self._deals_rows:
            rows = self._rows(files, meta, constants, skip=first_row)
            deal = self._dealer(split)
            ours = (each for each in rows if deal(each[1])[1] == item.split)
            rows = itertools.islice(ours, start, None)
        else:
            rows = self._rows(files, meta, constants, skip=start)
        unit, rows = kinds.reader(self._kind).UNIT, itertools.islice(rows, stop - start)
        convert, convert_many = self._conversion.converter(), self._conversion.batch_converter()
        # Sized by the block's rows, which may be large.
        at_once = max(1, min(256, _BATCH_BYTES * (stop - start) // (item.size or 1)))
        for batch in _batches(rows, at_once):
            if converted := convert_many([row for _, row in batch]):
                yield from converted
                continue
            for number, row in batch:
                try:
                    yield convert(row)
                except BadInputError as error:
                    yield BadInputError(f"{unit} {number}: {error}")

    @property
    def _deals_rows(self) -> bool:
        return bool(self._fractions or self._options.split_column)

    def _rows(
        self, files: Sequence[InputFile], meta: Any, constants: Mapping[str, Any], skip: int
    ) -> Iterator[NumberedRow]:
        rows = kinds.reader(self._kind).rows(files, meta, skip)
        return ((number, {**row, **constants}) for number, row in rows) if constants else rows

    def _read(self, table: Table, block: RowBlock) -> Iterator[NumberedRow]:
        files = input_files(self.root, Item("", "", block.files))
        try:
            yield from self._rows(files, block.meta, table.constants, skip=0)
        except BadInputError as error:
            raise BadInputError(f"{table.file.name}: {error}") from error

    def _dealer(self, of_file: str) -> Callable[[Mapping[str, Any]], tuple[str, str]]:
        """Gives a row's split before and after the fractions; "" if its column names none."""
        column, key = self._options.split_column, self._options.split_key
        fractions = self._fractions
        read_key = self._conversion.reader(key) if key else None

        def deal(row: Mapping[str, Any]) -> tuple[str, str]:
            split = of_file
            if column:
                split = "" if row.get(column) is None else str(row[column]).strip().lower()
            if not fractions or split != DEFAULT_SPLIT:
                return split, split
            value: Any = read_key(row.get(key or "")) if read_key else sorted(row.items())
            is_whole = isinstance(value, float) and value.is_integer()  # 7.0 goes where 7 does.
            return split, fractions.split_of(str(int(value) if is_whole else value))

        return deal

    def _items(
        self, found: TableScan, table: Table, block: RowBlock, overhead: int, before: set[str]
    ) -> Iterator[Item]:
        """One for each split that a stretch of the block has rows of; with media, one a row."""
        counts: collections.Counter[tuple[int, str]] = collections.Counter()
        unit, name = kinds.reader(self._kind).UNIT, table.file.name
        if not (self._deals_rows or self._media):
            counts[0, table.split] = block.rows
        convert, deal = self._conversion.converter(), self._dealer(table.split)
        # A worker deals from the start of a stretch, so a large row group needs several.
        stretch = max(_MIN_STRETCH, -(-block.rows // _MAX_STRETCHES))
        for place, (number, row) in enumerate(() if counts else self._read(table, block)):
            first, split = deal(row)
            before.add(first)
            try:
                if not split:
                    raise BadInputError(f"its {self._options.split_column} names no split")
                if self._media:
                    meta: Any = [posixpath.dirname(name), self._media.pack(convert(row))]
                    yield Item(split, f"{name}, {unit} {number}", (), meta)
                else:
                    counts[place // stretch * stretch, split] += 1
            except BadInputError as error:
                found.rejected.append((name, f"{unit} {number}: {error}"))
        for (first_row, split), count in counts.items():
            size = count * (block.size + overhead * block.rows) // block.rows
            meta = [block.meta, table.split, table.constants, first_row]
            yield Item(split, name, block.files, meta, span=(0, count), size=size)

    def _find_classes(self, found: TableScan) -> None:
        fields = {field.name: field for field in self._conversion.fields}
        for name in self._options.label_column:
            if fields[name].kind != "label":
                read = self._conversion.reader(name)
                blocks = (self._read(t, block) for t in found.tables for block in t.blocks)
                values = (read(row.get(name)) for _, row in itertools.chain.from_iterable(blocks))
                fields[name] = labels.as_label(to_field(found.columns[name]), values, found.notes)
        for field in fields.values():
            classes.require_storable(field.class_names)
        self._conversion = dataclasses.replace(self._conversion, fields=tuple(fields.values()))

    def _check_splits(self, found: TableScan, splits: set[str], before_dealing: set[str]) -> None:
        if len(splits) > _MAX_SPLITS:
            raise UsageError(f"The column {self._options.split_column} names {len(splits)} splits")
        if self._fractions:
            self._fractions.require_room(before_dealing - {""})
            self._fractions.require_filled(splits)
        elif not self._deals_rows and (empty := {t.split for t in found.tables} - splits):
            files = [table.file.name for table in found.tables if table.split in empty]
            found.rejected.append((sample_names(files), "a split with no rows"))


def _batches(rows: Iterator[NumberedRow], size: int) -> Iterator[Sequence[NumberedRow]]:
    """The rows before a damaged place come before its error."""
    while True:
        batch: list[NumberedRow] = []
        try:
            batch.extend(itertools.islice(rows, size))
        except BadInputError:
            yield batch
            raise
        if not batch:
            return
        yield batch
