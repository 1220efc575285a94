"""Loads the rows of a table, with any media files that they name, and assigns them to splits."""

import base64
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from shardwright import concurrency, storage
from shardwright.errors import BadInputError
from shardwright.formats.table import NumberedRow, RowBlock, Table, TableScan
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field, StoredExample, free_name
from shardwright.sources.base import Item, input_files
from shardwright.sources.table import discovery
from shardwright.sources.table.conversion import Conversion
from shardwright.sources.table.options import TableOptions
from shardwright.splits import DEFAULT_SPLIT, Fractions
from shardwright.storage.input_file import FileRange, InputFile, locate

_BATCH_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RowLoader:
    format: str
    conversion: Conversion
    options: TableOptions
    fractions: Fractions | None

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        start, stop = item.span or (0, 0)
        meta, split, constants, first_row = item.meta
        if self.assigns_splits:
            rows = self._rows(files, meta, constants, skip=first_row)
            assign = self.split_assigner(split)
            in_split = (each for each in rows if assign(each[1])[1] == item.split)
            rows = itertools.islice(in_split, start, None)
        else:
            rows = self._rows(files, meta, constants, skip=start)
        unit, rows = discovery.reader(self.format).UNIT, itertools.islice(rows, stop - start)
        convert, convert_many = self.conversion.converter(), self.conversion.batch_converter()
        # The batch size depends on the size of the rows, which may be large.
        batch_size = max(1, min(256, _BATCH_BYTES * (stop - start) // (item.size or 1)))
        for batch in _batches(rows, batch_size):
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
        rows = discovery.reader(self.format).rows(files, meta, skip)
        return ((number, {**row, **constants}) for number, row in rows) if constants else rows

    def read_block(self, root: str, table: Table, block: RowBlock) -> Iterator[NumberedRow]:
        files = input_files(root, Item("", "", block.files))
        try:
            yield from self._rows(files, block.meta, table.constants, skip=0)
        except BadInputError as error:
            raise BadInputError(f"{table.file.name}: {error}") from error

    def split_assigner(self, file_split: str) -> Callable[[Mapping[str, Any]], tuple[str, str]]:
        """Returns a function for a row's split before and after the fractions, or "" if none."""
        column, key = self.options.split_column, self.options.split_key
        fractions = self.fractions
        read_key = self.conversion.reader(key) if key else None

        def assign(row: Mapping[str, Any]) -> tuple[str, str]:
            split = file_split
            if column:
                split = "" if row.get(column) is None else str(row[column]).strip().lower()
            if not fractions or split != DEFAULT_SPLIT:
                return split, split
            value: Any = read_key(row.get(key or "")) if read_key else sorted(row.items())
            # 7.0 goes to the same split as 7.
            is_integer = isinstance(value, float) and value.is_integer()
            return split, fractions.split_of(str(int(value) if is_integer else value))

        return assign


def _batches(rows: Iterator[NumberedRow], size: int) -> Iterator[Sequence[NumberedRow]]:
    """Yields batches. The rows before any damage come before its error."""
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


class MediaRows:
    """Rows that name image or audio files. Each row is an item, as a file of a folder is.

    An item's `meta` carries its row, with the paths still in it. They are stored as `<name>_path`.
    """

    def __init__(self, conversion: Conversion, taken: Container[str]) -> None:
        self._columns = [field.name for field in conversion.path_columns]
        self._path_names = [free_name(f"{name}_path", taken) for name in self._columns]
        self._codec = ExampleCodec(
            [f.replace(kind="text") if f.name in self._columns else f for f in conversion.fields]
        )
        kept = zip(self._path_names, conversion.path_columns, strict=True)
        paths = [Field(name, "text", nullable=field.nullable) for name, field in kept]
        self.fields = (*conversion.fields, *paths)

    def pack(self, row: Example) -> tuple[str, list[str | None]]:
        return base64.b64encode(self._codec.encode(row)).decode(), [row[c] for c in self._columns]

    def with_files(self, items: Sequence[Item], found: TableScan, root: str | None) -> list[Item]:
        """Resolves each path from `root`, or else from its table's folder or archive."""
        tree = found.tree
        listed = {file.name: file for file in tree.files if file.name not in tree.problems}
        base = posixpath.dirname(tree.root) if tree.is_one_file else tree.root

        def find(folder: str, path: str) -> FileRange | None:
            name = posixpath.normpath(posixpath.join(folder, path.replace("\\", "/")))
            if not root and not tree.is_one_file and name in listed:
                return listed[name]
            full_path = path if storage.is_absolute(path) else None
            full_path = full_path or (
                locate(storage.absolute(root), path) if root else locate(base, name)
            )
            try:
                return FileRange(
                    full_path, storage.get_filesystem(full_path).open(full_path).size, alias=path
                )
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
                return None

        def with_its_files(item: Item) -> Item | tuple[str, str]:
            folder, (encoded, paths) = item.meta
            files = []
            for column, path in zip(self._columns, paths, strict=True):
                if path is not None:
                    if not (file := path and find(folder, path)):
                        reason = f"its {column}, {path!r}, is not a file; see --media-root"
                        return item.key, reason
                    files.append(file)
            return item._replace(files=tuple(files), meta=encoded)

        requests = storage.get_filesystem(root or tree.root).parallel_requests
        results = list(concurrency.prefetched(with_its_files, items, requests))
        found.rejected += [each for each in results if not isinstance(each, Item)]
        return [each for each in results if isinstance(each, Item)]

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        row: Any = StoredExample(self._codec.decode(base64.b64decode(item.meta)))
        unread = iter(files)
        for column, path_name in zip(self._columns, self._path_names, strict=True):
            row[path_name] = row[column]
            row[column] = None if row[column] is None else next(unread).read()
        yield row
