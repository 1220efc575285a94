"""Finds the file that a row of a table, or a line of a list, refers to."""

import collections
import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence

from shardwright.schema.splits import split_word
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree

_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")

Finder = Callable[[object], Sequence[str]]


class FileNames:
    """A reference matches the end of a file's path, with or without the extension."""

    def __init__(self, tree: FileTree, files: Sequence[FileRange]) -> None:
        self._tree, self._files = tree, files
        self._by_length: dict[int, dict[str, list[str]]] = {}

    def finder(self, table: str) -> Finder:
        """Returns a function that gives the names of the files that a reference may mean.

        `table` is the path in the source of the table or list. Only the files in its own folder
        count, and only those of the split that it is named for, if there are such files.
        """
        folder, base = posixpath.split(table)
        named = split_word(base.partition(".")[0])
        word = named.start if named else ""
        is_split = functools.cache(lambda: any(_is_in_split(each, word) for each in self._folders))
        is_home = bool(folder) and folder in self._ancestors

        def find(reference: object) -> Sequence[str]:
            if reference is None or reference == "":
                return ()
            path = _normal(str(reference))
            exact = self._exact.get(_normal(posixpath.join(folder, path)))
            if exact:
                return (exact,)
            found = self._ending_in(path)
            if is_home:
                found = [name for name in found if name.startswith(f"{folder}/")]
            if word and "/" not in path and is_split():
                found = [n for n in found if _is_in_split(posixpath.dirname(n), word)]
            return found

        return find

    def _ending_in(self, path: str) -> Sequence[str]:
        parts = path.lstrip("/").split("/")
        found = self._endings(len(parts)).get("/".join(parts))
        if found:
            return found
        # A folder of frames is listed under the name of its video file.
        stem = _EXTENSION.sub("", "/".join(parts))
        found = [n for n in self._endings(len(parts)).get(stem, ()) if n.endswith(stem)]
        if found:
            return found
        # The path may start above the source, as one from another machine does.
        longer = (self._exact.get("/".join(parts[start:])) for start in range(1, len(parts)))
        return list(filter(None, longer))[:1]

    def _endings(self, length: int) -> dict[str, list[str]]:
        """Maps the last `length` names of each path to the files that have them."""
        if length not in self._by_length:
            found = self._by_length[length] = collections.defaultdict(list)
            for file in self._files:
                paths = {file.name, self._tree.place(file)}
                ends = {"/".join(_normal(path).split("/")[-length:]) for path in paths}
                for end in ends | {_EXTENSION.sub("", end) for end in ends}:
                    found[end].append(file.name)
        return self._by_length[length]

    @functools.cached_property
    def _exact(self) -> dict[str, str]:
        return {_normal(file.name): file.name for file in self._files}

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {posixpath.dirname(file.name) for file in self._files}

    @functools.cached_property
    def _ancestors(self) -> set[str]:
        paths = (folder.split("/") for folder in self._folders)
        return {"/".join(parts[: n + 1]) for parts in paths for n in range(len(parts))}


@functools.lru_cache(maxsize=4096)
def _is_in_split(folder: str, word: str) -> bool:
    return any(found and found.start == word for found in map(split_word, folder.split("/")))


def _normal(path: str) -> str:
    """Tables come from Windows too, and macOS stores accents as separate characters."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip().replace("\\", "/")))
