"""Finds the classes and the splits of a block's rows, in the pass that infers the schema."""

import dataclasses
import functools
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.errors import UsageError
from shardwright.schema.inference import InferredType
from shardwright.schema.splits import DEFAULT_SPLIT, Fractions
from shardwright.schema.stable_repr import as_on_python_3_11
from shardwright.sources.table import cell_parsing, cell_types
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.row_batch import RowBatch, can_hash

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
            splits = self._assign(batch)
            for split in dict.fromkeys(splits):
                self._codes.setdefault(split, len(self._codes))
            check_split_count(self.options, self._codes.keys() - {""})
            self._packed.append(zlib.compress(bytes(map(self._codes.__getitem__, splits)), 1))
            if "" in self._codes:
                pairs = zip(batch.numbers(), splits, strict=True)
                self.unassigned += [number for number, split in pairs if not split]

    def is_valid_for(self, constants: Mapping[str, Any], key_type: InferredType | None) -> bool:
        is_same_key = not self.key_type or _reading(self.key_type) == _reading(key_type)
        return self.constants == constants and is_same_key

    def splits(self) -> tuple[list[str], np.ndarray]:
        """Returns the names of the splits, and each row's index in them. "" is no split."""
        return list(self._codes), np.frombuffer(b"".join(map(zlib.decompress, self._packed)), "u1")

    def _assign(self, batch: RowBatch) -> Sequence[str]:
        splits = [self.file_split] * batch.size
        column = self.options.split_column
        if column:
            splits = ["" if v is None else str(v).strip().lower() for v in batch.values(column)]
        self.original_splits.update(splits)
        if not self.fractions or DEFAULT_SPLIT not in splits:
            return splits
        key = self.options.split_key
        if key:
            hashed = self._hash_keys(batch, key)
        else:
            hashed = self._hash(as_on_python_3_11(_row_texts(batch)))
        return [
            new if old == DEFAULT_SPLIT else old for old, new in zip(splits, hashed, strict=True)
        ]

    def _hash_keys(self, batch: RowBatch, name: str) -> Iterator[str]:
        values: Iterable[Any] = batch.values(name)
        if self.is_csv:
            decimal, cells = self.options.decimal, batch.column(name)
            self.key_type = self.key_type or cell_types.infer_column(name, cells, decimal)
            values = map(cell_parsing.as_found(self.key_type, decimal), values)
        return self._hash(map(_key_text, values), repeats=True)

    def _hash(self, texts: Iterable[str], repeats: bool = False) -> Iterator[str]:
        assert self.fractions
        split_of = self.fractions.split_of
        return map(functools.cache(split_of) if repeats else split_of, texts)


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


def _row_texts(batch: RowBatch) -> Iterable[str]:
    """Returns what is hashed for each whole row. Changing it would move rows between splits."""
    if batch.parse or batch.columns is None:
        return (str(sorted(row.items())) for row in batch.rows)
    names = sorted(batch.columns.schema.names)
    pairs = (f"({name!r}, ".replace("%", "%%") + "%r)" for name in names)
    return map(f"[{', '.join(pairs)}]".__mod__, zip(*map(batch.values, names), strict=True))


def _key_text(value: object) -> str:
    """Returns what is hashed for a split key."""
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # 7.0 goes to the same split as 7.
    [text] = as_on_python_3_11([str(value)])  # A list or a dict shows the `repr` of its text.
    return text


def _reading(found: Any) -> tuple[str, str | None]:
    """Two types with the same reading give a cell the same hash."""
    return "int" if found.kind == "double" else found.kind, found.unit
