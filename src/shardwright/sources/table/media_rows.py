"""Rows that name image or audio files. Each row is an item, as a file of a folder is."""

import base64
import collections
import functools
import itertools
import posixpath
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats.file_sets import list_files
from shardwright.formats.table import TableScan
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.media.audio.kinds import has_audio_extension
from shardwright.media.image.kinds import has_image_extension
from shardwright.schema.field import Example, Field, StoredExample, free_name
from shardwright.sources.base import Item
from shardwright.sources.table.conversion import Conversion, innermost, with_innermost
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, InputFile, locate
from shardwright.storage.listing import FileTree
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names

_HAS_EXTENSION = {"image": has_image_extension, "audio": has_audio_extension}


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
        finder = _MediaFinder(found.tree, root)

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


class _MediaFinder:
    """Finds the file that a cell names, from `media_root` or else its table's folder or archive.

    A path that is no file may still name a member of an archive there, or lack its extension.
    """

    def __init__(self, tree: FileTree, media_root: str | None) -> None:
        self._tree = tree
        self._root = media_root and storage.absolute(media_root)
        self._base = posixpath.dirname(tree.root) if tree.is_one_file else tree.root
        self._is_listed = not (media_root or tree.is_one_file)
        self._listed = {file.name: file for file in tree.readable(tree.files)[0]}
        self._lock = threading.Lock()

    def find(self, kind: str, folder: str, path: str) -> FileRange:
        """`folder` is the table's. Raises BadInputError with the end of a sentence on the path."""
        relative = path.replace("\\", "/")
        name = posixpath.normpath(relative if self._root else posixpath.join(folder, relative))
        if self._is_listed and name in self._listed:
            return self._listed[name]
        if storage.is_absolute(path):
            full_path = path
        else:
            full_path = _follow(self._root, path) if self._root else _follow(self._base, name)
        try:
            return FileRange.of(full_path, alias=path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            found = self._search(kind, name, relative) if path else []
        if len(found) > 1:
            names = sample_names(file.name for file in found)
            raise BadInputError(f"could be any of {names}; see --media-root")
        if not found and not _HAS_EXTENSION[kind](path):
            raise BadInputError(
                f"is not a file, and no {kind} file has that stem; see --media-root"
            )
        if not found:
            raise BadInputError("is not a file; see --media-root")
        return found[0]

    def _search(self, kind: str, name: str, path: str) -> list[FileRange]:
        has_extension = _HAS_EXTENSION[kind]
        with self._lock:
            # Listing a large folder is slow, so a file that is merely missing does not cause it.
            if has_extension(name) and not (self._is_listed or self._has_archives):
                return []
            by_path, by_stem = self._index
        found = by_path.get(name)
        if found:
            return found
        # An id says nothing of its folder, which may be any below the table's.
        for key in (name, f"*/{path}"):
            found = [file for file in by_stem.get(key, ()) if has_extension(file.name)]
            if found:
                return found
        return []

    @functools.cached_property
    def _has_archives(self) -> bool:
        root = self._root or self._base
        is_archive = archives.has_archive_extension
        return is_archive(root) or any(map(is_archive, storage.get_filesystem(root).names(root)))

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[FileRange]], dict[str, list[FileRange]]]:
        """Returns the archive members by their paths if extracted, and all files by their stems."""
        by_path, by_stem = collections.defaultdict(list), collections.defaultdict(list)
        try:
            tree = self._tree if self._is_listed else list_files(self._root or self._base)
        except UsageError as error:
            raise UsageError(f"The media root {self._root} does not exist, or is empty") from error
        for file in tree.readable(tree.files)[0]:
            names = {file.name}
            if file.name in tree.places:
                member = file.name.removeprefix(f"{file.path}/")
                beside = posixpath.dirname(file.path)
                own_folder = posixpath.join(beside, archives.stem(file.path))
                names |= {posixpath.join(folder, member) for folder in (beside, own_folder)}
            if not self._is_listed:
                file = file._replace(path=locate(tree.root, file.path), alias=file.name)
            for name in names if file.name in tree.places else ():
                by_path[name].append(file)
            stems = {posixpath.splitext(name)[0] for name in names}
            for stem in {*stems, *(f"*/{posixpath.basename(stem)}" for stem in stems)}:
                by_stem[stem].append(file)
        return by_path, by_stem


def _follow(folder: str, path: str) -> str:
    """Resolves `.` and `..` in a bucket, which would take them for parts of an object's name."""
    if not (path and storage.get_filesystem(folder).remote):
        return locate(folder, path)
    path = posixpath.normpath(path)
    while path.startswith("../") and folder.count("/") > 2:
        folder, path = posixpath.dirname(folder), path.removeprefix("../")
    return locate(folder, path)
