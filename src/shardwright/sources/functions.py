"""The source behind a builder that defines `items` and `examples`."""

import dataclasses
import fnmatch
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright import storage
from shardwright.errors import BuildError, UsageError, blaming
from shardwright.formats.file_sets import list_files
from shardwright.schema.splits import DEFAULT_SPLIT, are_splits
from shardwright.sources.base import Item, Listing, Loaded, Loader, without_blocks
from shardwright.sources.layout import shared_start
from shardwright.storage.input_file import FileRange, InputFile, locate
from shardwright.util import concurrency, spilling
from shardwright.util.terminal import sample_names

Examples = Callable[..., Loaded]

_SETUP_LOCK = concurrency.ProcessLock()
_FILE_FIELDS = frozenset(FileRange._fields)
# A copy of a file is the same input, although these fields differ.
_OF_ONE_COPY = FileRange._fields[FileRange._fields.index("version") :]


def find_files(root: str | os.PathLike[str], pattern: str = "*") -> list[FileRange]:
    """Returns the files under `root` and in its zip and tar files, sorted by name.

    Hidden files and system files are skipped. An unreadable file raises a BuildError.

    Args:
      root: a folder, a file or an archive, on this machine or in a bucket.
      pattern: what a file's `name`, which is its path from `root`, must match. A `*` spans folders.
    """
    root = storage.absolute(root)
    tree = list_files(root)
    files, problems = tree.readable(f for f in tree.files if fnmatch.fnmatchcase(f.name, pattern))
    if problems:
        raise BuildError(f"In {root}: {sample_names(': '.join(each) for each in problems)}")
    found = (file._replace(path=locate(root, file.path), alias=file.name) for file in files)
    return sorted(found, key=lambda file: file.name)


@dataclasses.dataclass(frozen=True, eq=False)
class ExamplesWithSetup:
    """Calls a builder's `examples` with the result of its `setup`. Each build has its own."""

    examples: Examples
    setup: Callable[[], object]
    takes_result: bool

    def result(self) -> object:
        """Calls `setup` unless this process has. Other threads wait for it."""
        with _SETUP_LOCK.get():
            if self not in _setup_results:
                with blaming("The builder's setup"):
                    _setup_results[self] = self.setup()
            return _setup_results[self]

    def __call__(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        result = self.result()
        if self.takes_result and result is not None:
            return self.examples(item, files, result)
        return self.examples(item, files)


# A result stays in its process, so it is kept apart from what is sent to the workers.
_setup_results: weakref.WeakKeyDictionary[ExamplesWithSetup, object] = weakref.WeakKeyDictionary()


class FunctionSource:
    def __init__(
        self,
        root: str,
        items: Callable[[str], Iterable[Any] | Listing],
        examples: Examples,
        setup: Callable[[], object] | None = None,
    ) -> None:
        self.root = root
        self._items = items
        self.load = examples
        if setup:
            self.load = ExamplesWithSetup(examples, setup, accepts(examples, 3))

    def __getstate__(self) -> dict[str, Any]:
        # `items` is a method of the builder, which never goes to a worker.
        return {name: value for name, value in vars(self).items() if name != "_items"}

    def list(self) -> Listing:
        found = self._items(self.root)
        if isinstance(found, Listing):
            checked = spilling.derive(found.items, map(self._as_item, found.items))
            return dataclasses.replace(found, items=checked)
        items, bare_folders = [], set()
        for given in found:
            item = self._as_item(given)
            items.append(item)
            if not isinstance(given, Item):
                bare_folders.add(item.key.rpartition("/")[0])
        _require_only_train(bare_folders)
        notes = []
        empty = [item.key for item in items if not item.files]
        if empty:
            names = sample_names(empty)
            notes.append(f"A rerun cannot detect changes in items with no files: {names}.")
        return Listing(items, sorted({item.group for item in items} - {""}), notes=notes)

    def _as_item(self, given: Any) -> Item:
        if not isinstance(given, Item):
            file = self._as_file(given)
            return Item(DEFAULT_SPLIT, file.name, (file,))
        if isinstance(given.files, str | os.PathLike | FileRange):
            given = given._replace(files=[given.files])
        for name, value in (("split", given.split), ("group", given.group)):
            if not isinstance(value, str):  # A class of 7 would be read as an index.
                raise UsageError(f"The {name} of the item {given.key} must be a str, not {value!r}")
        files = tuple(map(self._as_file, given.files))
        return given._replace(key=str(given.key), files=files, meta=_as_json(given.meta, given))

    def _as_file(self, given: Any) -> FileRange:
        """Keeps paths relative where it can, so that a moved source is the same input."""
        if not isinstance(given, FileRange):
            if not isinstance(given, str | os.PathLike):
                raise TypeError(f"`items` must yield an Item, a path or a FileRange, not {given!r}")
            given = FileRange.of(storage.absolute(locate(self.root, os.fspath(given))))
        if given.path == self.root:
            return given._replace(path="", alias=given.alias or os.path.basename(self.root))
        return given._replace(path=given.path.removeprefix(f"{self.root}/"))


def _require_only_train(folders: Collection[str]) -> None:
    """Stops if bare files, which go in `train`, lie under a folder named for another split."""
    # What lies above all files that are outside the source, such as `/dev/shm`, says nothing.
    outside = [folder.split("/") for folder in folders if storage.is_absolute(folder)]
    above = len(shared_start(outside))
    inside = [folder.split("/") for folder in folders if not storage.is_absolute(folder)]
    names = {name for path in [*inside, *(each[above:] for each in outside)] for name in path}
    held_out = [n for n in names if are_splits([n]) and DEFAULT_SPLIT not in n.lower()]
    if held_out:
        raise BuildError(
            f"`items` yields bare files under {sample_names(held_out)}, and a bare file goes in "
            "the split train. Say which split each is in: yield Item(split, key, [file])"
        )


def setup_of(loader: Loader) -> ExamplesWithSetup | None:
    """Returns the builder's `setup` behind a loader, if it has one."""
    load = without_blocks(loader).load
    return load if isinstance(load, ExamplesWithSetup) else None


def accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _as_json(meta: Any, item: Item) -> Any:
    """Rejects values that JSON would change, such as an integer key."""
    if isinstance(meta, np.number | np.bool_):
        meta = meta.item()
    if meta is None or isinstance(meta, str | int | float):
        return meta
    if isinstance(meta, FileRange):
        meta = meta[: -len(_OF_ONE_COPY)]
    elif isinstance(meta, dict) and meta.keys() >= _FILE_FIELDS:  # From `_asdict`.
        meta = {key: each for key, each in meta.items() if key not in _OF_ONE_COPY}
    if isinstance(meta, list | tuple):
        return [_as_json(each, item) for each in meta]
    if isinstance(meta, Mapping) and all(isinstance(key, str) for key in meta):
        return {key: _as_json(each, item) for key, each in meta.items()}
    what = "a key that is not a str" if isinstance(meta, Mapping) else f"a {type(meta).__name__}"
    raise UsageError(f"The meta of the item {item.key} is sent as JSON, which cannot hold {what}")
