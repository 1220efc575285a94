"""What every table reader yields: some rows, with the values that they have in the file."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

Row = dict[str, Any]
Positions = range | np.ndarray

_UNHASHED = (pa.float16(), pa.uuid())


@dataclasses.dataclass(frozen=True)
class RowBatch:
    """Rows as Arrow columns, as dicts, or both. The costly forms are made only on demand.

    Attributes:
      numbers: returns the number of each row's line or record, for errors.
      columns: None if Arrow cannot hold the rows.
      parse: returns the rows at some positions, unless `columns` has exactly the same values.
    """

    size: int
    numbers: Callable[[], Sequence[int]]
    columns: pa.RecordBatch | None = None
    parse: Callable[[Positions], Sequence[Row]] | None = None

    @classmethod
    def of_columns(cls, columns: pa.RecordBatch, first: int) -> "RowBatch":
        return cls(len(columns), lambda: range(first, first + len(columns)), columns)

    @classmethod
    def of_rows(cls, rows: Sequence[Row], numbers: Sequence[int]) -> "RowBatch":
        return cls(len(rows), lambda: numbers, parse=functools.partial(_pick, rows))

    @functools.cached_property
    def rows(self) -> Sequence[Row]:
        columns: Any = self.columns
        return self.parse(range(self.size)) if self.parse else columns.to_pylist()

    def column(self, name: str) -> pa.Array | None:
        """Returns None if Arrow cannot hold the rows. A column that the file lacks is null."""
        if self.columns is None:
            return None
        is_there = self.columns.schema.get_field_index(name) >= 0
        return self.columns[name] if is_there else pa.nulls(self.size)

    def values(self, name: str) -> list[Any]:
        column = self.column(name)
        if column is None or (self.parse and not has_exact_values(column)):
            return list(map(dict.get, self.rows, itertools.repeat(name)))
        is_text = column.type in (pa.string(), pa.large_string())  # NumPy converts it faster.
        return column.to_numpy(zero_copy_only=False).tolist() if is_text else column.to_pylist()

    def select(self, positions: Positions) -> "RowBatch":
        """Takes increasing positions."""
        if len(positions) == self.size:
            return self
        columns, parse = self.columns, self.parse
        if columns is not None:
            is_run = isinstance(positions, range)
            columns = (
                columns.slice(positions[0], len(positions)) if is_run else columns.take(positions)
            )
        return RowBatch(
            len(positions),
            lambda: _pick(self.numbers(), positions),
            columns,
            (lambda some: parse(np.asarray(positions)[some])) if parse else None,
        )

    def with_constants(self, constants: Mapping[str, str | None]) -> "RowBatch":
        if not constants:
            return self
        columns = self.columns
        if columns is not None:
            columns = columns.drop_columns(list(constants.keys() & columns.schema.names))
            for name, value in constants.items():
                repeated = pa.repeat(pa.scalar(value, pa.string()), self.size)
                columns = columns.append_column(name, repeated)
        parse = self.parse
        completed = (lambda some: [{**row, **constants} for row in parse(some)]) if parse else None
        return RowBatch(self.size, self.numbers, columns, completed)


def has_exact_values(column: pa.Array) -> bool:
    """Arrow reads JSON's 1 as 1.0 in a column of floats, and a missing key as a null.

    A binary column holds the text of JSON values.
    """
    of = column.type
    return not (pa.types.is_floating(of) or pa.types.is_nested(of) or of == pa.large_binary())


def can_hash(column: pa.Array) -> bool:
    """Returns whether Arrow can find the column's distinct values."""
    of = column.type
    return not (pa.types.is_nested(of) or pa.types.is_decimal(of) or of in _UNHASHED)


def _pick(values: Sequence[Any], positions: Positions) -> list[Any]:
    return list(map(values.__getitem__, positions))
