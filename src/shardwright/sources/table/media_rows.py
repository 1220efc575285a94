"""Rows that name image or audio files. Each row is an item, as a file of a folder is."""

import base64
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.formats.table import TableScan
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field, StoredExample, free_name
from shardwright.sources.base import Item
from shardwright.sources.table.conversion import Conversion, innermost, with_innermost
from shardwright.sources.table.media_paths import MediaFinder
from shardwright.storage.input_file import InputFile
from shardwright.util import concurrency


class MediaRows:
    """An item's `meta` carries its row, with the paths still in it. They become `<name>_path`.

    A cell is a path, Hugging Face's {"bytes": ..., "path": ...}, or a list of those.
    """

    def __init__(self, conversion: Conversion, taken: Container[str]) -> None:
        self._columns = conversion.path_columns
        self._path_names = [free_name(f"{field.name}_path", taken) for field in self._columns]
        self._codec = ExampleCodec(list(map(conversion.before_loading, conversion.fields)))
        paths = []
        for name, field in zip(self._path_names, self._columns, strict=True):
            held = innermost(conversion.before_loading(field))
            nullable = held.nullable or (held.kind == "record" and held.children[1].nullable)
            path = Field(name, "text", nullable=nullable)
            paths.append(with_innermost(field, path, name))
        self.fields = (*conversion.fields, *paths)
        self._labels = {f.name: f.class_names for f in conversion.fields if f.kind == "label"}

    def pack(self, row: Example) -> tuple[str, list[tuple[Field, str]]]:
        """Returns the encoded row, and the paths of the files that it needs."""
        paths = [
            (field, _path(cell) or "")
            for field in self._columns
            for cell in _cells(row[field.name])
            if not _content(cell)
        ]
        return base64.b64encode(self._codec.encode(row)).decode(), paths

    def with_files(self, items: Sequence[Item], found: TableScan, root: str | None) -> list[Item]:
        finder = MediaFinder(found.tree, root)

        def with_its_files(item: Item) -> Item | tuple[str, str]:
            folder, (encoded, paths) = item.meta
            files = []
            for field, path in paths:
                try:
                    files.append(finder.find(innermost(field).kind, folder, path))
                except BadInputError as error:
                    return item.key, f"its {field.name}, {path!r}, {error}"
            return item._replace(files=tuple(files), meta=encoded)

        requests = storage.get_filesystem(root or found.tree.root).parallel_requests
        results = list(concurrency.prefetched(with_its_files, items, requests))
        found.rejected += [each for each in results if not isinstance(each, Item)]
        return [each for each in results if isinstance(each, Item)]

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        row: Any = StoredExample(self._codec.decode(base64.b64decode(item.meta)))
        unread = iter(files)
        for field, path_name in zip(self._columns, self._path_names, strict=True):
            cells = row[field.name]
            row[path_name] = _map_cells(_path, cells)
            row[field.name] = _map_cells(lambda cell: _content(cell) or next(unread).read(), cells)
        yield row

    def reading(self) -> None:
        """An item's row has been read already."""

    def named_labels(self) -> Sequence[str]:
        return list(self._labels)

    def as_input(self, item: Item) -> Item:
        """Knows a row by its file and the names of its classes, since their numbers can shift."""
        table = item.key.rpartition(", ")[0]
        key = f"{table}, {item.files[0].name}" if item.files else item.key
        if not self._labels:
            return item._replace(key=key)
        row, names = self._codec.decode(base64.b64decode(item.meta)), []
        for name, classes in self._labels.items():
            if row[name] is not None and 0 <= row[name] < len(classes):
                names.append(classes[row[name]])
                row[name] = 0
        return item._replace(key=key, meta=[self.pack(row)[0], names])


def _path(cell: Any) -> str | None:
    return cell["path"] if isinstance(cell, dict) else cell


def _content(cell: Any) -> bytes | None:
    return cell["bytes"] if isinstance(cell, dict) else None


def _cells(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(_cells, value))
    elif value is not None:
        yield value


def _map_cells(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_map_cells(change, each) for each in value]
    return None if value is None else change(value)
