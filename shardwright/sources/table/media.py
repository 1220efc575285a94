"""Rows that name image or audio files. Each is an item, as a file of a folder is."""

import base64
import functools
import posixpath
from collections.abc import Container, Iterator, Sequence
from typing import Any

from shardwright import concurrency, storage
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field, StoredExample, free_name
from shardwright.sources.base import Item
from shardwright.sources.table.conversion import Conversion
from shardwright.sources.table.scan import TableScan
from shardwright.storage.input_file import FileRange, InputFile, locate


class MediaRows:
    """An item's `meta` carries its row, with the paths still in it. They stay, as `<name>_path`."""

    def __init__(self, conversion: Conversion, taken: Container[str]) -> None:
        self._columns = [field.name for field in conversion.path_columns]
        self._kept_as = [free_name(f"{name}_path", taken) for name in self._columns]
        self._with_paths = [
            field.replace(kind="text") if field.name in self._columns else field
            for field in conversion.fields
        ]
        kept = zip(self._kept_as, conversion.path_columns, strict=True)
        paths = [Field(name, "text", nullable=field.nullable) for name, field in kept]
        self.fields = (*conversion.fields, *paths)

    @functools.cached_property
    def _codec(self) -> ExampleCodec:
        return ExampleCodec(self._with_paths)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_codec"}

    def pack(self, row: Example) -> tuple[str, list[str | None]]:
        return base64.b64encode(self._codec.encode(row)).decode(), [row[c] for c in self._columns]

    def with_files(self, items: Sequence[Item], found: TableScan, root: str | None) -> list[Item]:
        """A path starts from `root` or else from its table's folder, which may be in an archive."""
        tree = found.tree
        listed = {file.name: file for file in tree.files if file.name not in tree.problems}
        home = posixpath.dirname(tree.root) if tree.is_one_file else tree.root

        def find(folder: str, path: str) -> FileRange | None:
            name = posixpath.normpath(posixpath.join(folder, path.replace("\\", "/")))
            if not root and not tree.is_one_file and name in listed:
                return listed[name]
            whole = path if storage.is_absolute(path) else None
            whole = whole or (locate(storage.absolute(root), path) if root else locate(home, name))
            try:
                return FileRange(whole, storage.get_filesystem(whole).open(whole).size, alias=path)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
                return None

        def with_its_files(item: Item) -> Item | tuple[str, str]:
            folder, (packed, paths) = item.meta
            files = []
            for column, path in zip(self._columns, paths, strict=True):
                if path is not None:
                    if not (file := path and find(folder, path)):
                        return (
                            item.key,
                            f"its {column}, {path!r}, is not a file; see --media-root",
                        )
                    files.append(file)
            return item._replace(files=tuple(files), meta=packed)

        requests = storage.get_filesystem(root or tree.root).parallel_requests
        results = list(concurrency.prefetched(with_its_files, items, requests))
        found.rejected += [each for each in results if not isinstance(each, Item)]
        return [each for each in results if isinstance(each, Item)]

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        row: Any = StoredExample(self._codec.decode(base64.b64decode(item.meta)))
        unread = iter(files)
        for column, kept_as in zip(self._columns, self._kept_as, strict=True):
            row[kept_as] = row[column]
            row[column] = None if row[column] is None else next(unread).read()
        yield row
