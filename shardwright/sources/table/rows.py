"""Loads the rows of a table's blocks, and assigns each row to its split."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError
from shardwright.schema.field import Example
from shardwright.sources.base import Item, input_files
from shardwright.sources.table import kinds
from shardwright.sources.table.base import NumberedRow, RowBlock
from shardwright.sources.table.conversion import Conversion
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.scan import Table
from shardwright.splits import DEFAULT_SPLIT, Fractions
from shardwright.storage.input_file import InputFile

_BATCH_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RowLoader:
    kind: str
    conversion: Conversion
    options: TableOptions
    fractions: Fractions | None

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        start, stop = item.span or (0, 0)
        meta, split, constants, first_row = item.meta
        if self.assigns_splits:
            rows = self._rows(files, meta, constants, skip=first_row)
            assign = self.split_assigner(split)
            ours = (each for each in rows if assign(each[1])[1] == item.split)
            rows = itertools.islice(ours, start, None)
        else:
            rows = self._rows(files, meta, constants, skip=start)
        unit, rows = kinds.reader(self.kind).UNIT, itertools.islice(rows, stop - start)
        convert, convert_many = self.conversion.converter(), self.conversion.batch_converter()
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
    def assigns_splits(self) -> bool:
        return bool(self.fractions or self.options.split_column)

    def _rows(
        self, files: Sequence[InputFile], meta: Any, constants: Mapping[str, Any], skip: int
    ) -> Iterator[NumberedRow]:
        rows = kinds.reader(self.kind).rows(files, meta, skip)
        return ((number, {**row, **constants}) for number, row in rows) if constants else rows

    def read_block(self, root: str, table: Table, block: RowBlock) -> Iterator[NumberedRow]:
        files = input_files(root, Item("", "", block.files))
        try:
            yield from self._rows(files, block.meta, table.constants, skip=0)
        except BadInputError as error:
            raise BadInputError(f"{table.file.name}: {error}") from error

    def split_assigner(self, of_file: str) -> Callable[[Mapping[str, Any]], tuple[str, str]]:
        """Gives a row's split before and after the fractions; "" if its column names none."""
        column, key = self.options.split_column, self.options.split_key
        fractions = self.fractions
        read_key = self.conversion.reader(key) if key else None

        def assign(row: Mapping[str, Any]) -> tuple[str, str]:
            split = of_file
            if column:
                split = "" if row.get(column) is None else str(row[column]).strip().lower()
            if not fractions or split != DEFAULT_SPLIT:
                return split, split
            value: Any = read_key(row.get(key or "")) if read_key else sorted(row.items())
            is_whole = isinstance(value, float) and value.is_integer()  # 7.0 goes where 7 does.
            return split, fractions.split_of(str(int(value) if is_whole else value))

        return assign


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
