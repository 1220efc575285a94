"""Finds the classes and the splits of a block's rows, in the pass that infers the schema."""

import dataclasses
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from shardwright.errors import UsageError
from shardwright.schema.inference import InferredType
from shardwright.schema.splits import DEFAULT_SPLIT, Fractions
from shardwright.sources.table import cell_parsing, cell_types, split_hashes
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.row_batch import RowBatch, can_hash, has_exact_values

MAX_SPLITS = 100


@dataclasses.dataclass
class BlockSummary:
    """Is gathered before the types are final, so `is_valid_for` must confirm what it assumed.

    Attributes:
      file_split: the split that the file's path names.
      constants: the columns that the file's folders give.
      key_type: the type of the split key, if the table is CSV. By default the rows decide.
      labels: the distinct values of each label column.
      original_splits: the splits that rows had before the fractions applied.
      unassigned: the number of each row that names no split.
    """

    options: TableOptions
    fractions: Fractions | None
    file_split: str
    constants: Mapping[str, str | None]
    is_csv: bool
    key_type: InferredType | None = None
    labels: dict[str, set[Any]] = dataclasses.field(default_factory=dict)
    original_splits: set[str] = dataclasses.field(default_factory=set)
    unassigned: list[int] = dataclasses.field(default_factory=list)
    _codes: dict[str, int] = dataclasses.field(default_factory=dict)
    _packed: list[bytes] = dataclasses.field(default_factory=list)  # The code of each row's split.

    @property
    def assigns_splits(self) -> bool:
        return bool(self.fractions or self.options.split_column)

    @property
    def needs_rows(self) -> bool:
        return self.assigns_splits or bool(self.options.label_column)

    @property
    def weight(self) -> int:
        """About how many listed files take as much memory as this does."""
        values = len(self.unassigned) + sum(map(len, self.labels.values()))
        return 2 + values // 4 + sum(map(len, self._packed)) // 512

    def add(self, batch: RowBatch) -> None:
        if not self.needs_rows:
            return
        batch = batch.with_constants(self.constants)
        for name in self.options.label_column:
            found = (value for value in _distinct(batch, name) if isinstance(value, Hashable))
            self.labels.setdefault(name, set()).update(found)
        if self.assigns_splits:
            codes = self._assign(batch)
            self._packed.append(zlib.compress(codes.astype(np.uint8).tobytes(), 1))
            if "" in self._codes:
                numbers = np.asarray(batch.numbers())
                self.unassigned += numbers[codes == self._codes[""]].tolist()

    def is_valid_for(self, constants: Mapping[str, Any], key_type: InferredType | None) -> bool:
        is_same_key = not self.key_type or _reading(self.key_type) == _reading(key_type)
        return self.constants == constants and is_same_key

    def splits(self) -> tuple[list[str], np.ndarray]:
        """Returns the names of the splits, and each row's index in them. "" is no split."""
        return list(self._codes), np.frombuffer(b"".join(map(zlib.decompress, self._packed)), "u1")

    def _assign(self, batch: RowBatch) -> np.ndarray:
        """Returns the code of each row's split."""
        names, numbers = [self.file_split], np.zeros(batch.size, np.int64)
        if self.options.split_column:
            names, numbers = _named_splits(batch, self.options.split_column)
        self.original_splits.update(names)
        if self.fractions and DEFAULT_SPLIT in names:
            places = self._hashes(batch) / 2.0**64
            hashed = len(names) + np.searchsorted(self.fractions.bounds, places, "right")
            is_divided = np.array([name == DEFAULT_SPLIT for name in names])[numbers]
            names, numbers = [*names, *self.fractions.names], np.where(is_divided, hashed, numbers)
        codes = np.zeros(len(names), np.int64)
        for number in np.flatnonzero(np.bincount(numbers)):
            codes[number] = self._codes.setdefault(names[number], len(self._codes))
        check_split_count(self.options, self._codes.keys() - {""})
        return codes[numbers]

    def _hashes(self, batch: RowBatch) -> np.ndarray:
        name, parse = self.options.split_key, None
        if not name:
            return split_hashes.of_rows(batch)
        if self.is_csv:
            decimal, cells = self.options.decimal, batch.column(name)
            self.key_type = self.key_type or cell_types.infer_column(name, cells, decimal)
            kind = self.key_type.kind
            if not (kind == "text" or (kind == "int" and split_hashes.are_plain_integers(cells))):
                parse = cell_parsing.as_found(self.key_type, decimal)
        return split_hashes.of_keys(batch, name, parse)


def drop_repeated_labels(summaries: Iterable[BlockSummary]) -> None:
    """Leaves each label of a file in one of the summaries that are valid or invalid together."""
    seen: dict[Any, set[Any]] = {}
    for summary in summaries:
        for name, values in summary.labels.items():
            known = seen.setdefault((name, summary.key_type and _reading(summary.key_type)), set())
            summary.labels[name] = values - known
            known |= values


def check_split_count(options: TableOptions, splits: set[str]) -> None:
    if len(splits) > MAX_SPLITS:
        raise UsageError(f"The column {options.split_column} names over {MAX_SPLITS} splits")


def _distinct(batch: RowBatch, name: str) -> list[Any]:
    column = batch.column(name)
    if column is not None and can_hash(column):
        return column.unique().to_pylist()
    return batch.values(name)


def _named_splits(batch: RowBatch, name: str) -> tuple[list[str], np.ndarray]:
    """Returns the splits that a column names, and each row's index in them. Names may repeat."""
    column = batch.column(name)
    if column is not None and has_exact_values(column) and can_hash(column):
        distinct = column.dictionary_encode(null_encoding="encode")
        values, numbers = distinct.dictionary.to_pylist(), distinct.indices.to_numpy()
    else:
        values, numbers = batch.values(name), np.arange(batch.size)
    return ["" if value is None else str(value).strip().lower() for value in values], numbers


def _reading(found: Any) -> tuple[str, str | None]:
    """Two types with the same reading give a cell the same hash."""
    return "int" if found.kind == "double" else found.kind, found.unit
