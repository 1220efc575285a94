"""Finds the image or audio file that a table's cell names."""

import collections
import functools
import posixpath
import threading

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats.file_sets import list_files
from shardwright.media.audio.kinds import has_audio_extension
from shardwright.media.image.kinds import has_image_extension
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, locate
from shardwright.storage.listing import FileTree
from shardwright.util.terminal import sample_names

_HAS_EXTENSION = {"image": has_image_extension, "audio": has_audio_extension}


class MediaFinder:
    """Resolves each path from `media_root`, or else from its table's folder or archive.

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
        if found := by_path.get(name):
            return found
        # An id says nothing of its folder, which may be any below the table's.
        for key in (name, f"*/{path}"):
            if found := [file for file in by_stem.get(key, ()) if has_extension(file.name)]:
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
