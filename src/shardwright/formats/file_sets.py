"""Lists a set of data files, and says where each belongs by its path or its archive's name."""

import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError
from shardwright.schema.splits import DEFAULT_SPLIT, are_splits, is_split_name, splits_of
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree, Walk, natural_order
from shardwright.storage.scanning import Scan

_NUMBERED_STEM = re.compile(r"(^|[-_.])\d+$")


def list_files(root: str | os.PathLike[str], *, heads: archives.Heads | None = None) -> FileTree:
    """Lists a folder, a file or an archive, and the members of the zip and tar files in it.

    It skips hidden files. A file that cannot be read is listed, and `FileTree.problems` says why.

    Args:
      root: a local path, or a `gs://` or `s3://` one.
      heads: for each regular expression, how many bytes `FileTree.read` will want from the files
        whose names match. Those of tar members are then read in the pass that lists them.

    Raises:
      UsageError: if there is nothing at `root`.
    """
    tree = Walk(root).with_members(heads or {}, logical_paths)
    tree.files = list(tree.files)
    return tree


def scan_files(
    tree: FileTree,
    files: Iterable[FileRange],
    scan_of: Callable[[FileRange, str], Scan],
    threads: int,
    known_splits: Mapping[str, str] | None = None,
) -> tuple[Iterator[tuple[FileRange, str, Any]], list[tuple[str, str]]]:
    """Runs `scan_of(file, split)` for files that each hold many examples, in their natural order.

    Returns an iterator of each file with its split and its result, and a list to which that adds
    the (name, reason) of each bad file.
    """
    readable, rejected = tree.readable(files)
    splits, unassigned = (known_splits, []) if known_splits else _splits(tree, readable)
    rejected += unassigned
    chosen = sorted((f for f in readable if f.name in splits), key=lambda f: natural_order(f.name))

    def results() -> Iterator[tuple[FileRange, str, Any]]:
        scans = [scan_of(file, splits[file.name]) for file in chosen]
        for file, result in zip(chosen, tree.scan(scans, threads), strict=True):
            if isinstance(result, BadInputError):
                rejected.append((file.name, str(result)))
            else:
                yield file, splits[file.name], result

    return results(), rejected


def _splits(
    tree: FileTree, files: Sequence[FileRange]
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Returns the split of each file of many examples, and the files that name no split."""
    named = {} if tree.is_one_file else splits_of(list(map(tree.place, files)))
    found = {file.name: named.get(tree.place(file)) for file in files}
    if not any(found.values()):
        return dict.fromkeys(found, DEFAULT_SPLIT), []
    other = next(name for name, split in found.items() if split)
    why = f"its path names no split, and others do, such as {other}; move it, or give one file"
    unassigned = [(name, why) for name, split in found.items() if not split]
    return {name: split for name, split in found.items() if split}, unassigned


def logical_paths(members: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Maps the member names of each archive to their logical paths.

    A logical path is where the member would be if its archive were extracted in place. It omits a
    folder that only wraps the rest, and includes the split or class that the archive is named for.
    """
    stems = {archive: archives.stem(archive) for archive in members}
    found = {archive: list(names) for archive, names in members.items()}
    while _is_wrapped(list(itertools.chain.from_iterable(found.values()))):
        found = {archive: _without_top_folder(names) for archive, names in found.items()}
    splits, shards = splits_of(list(stems.values())), _shard_stems(list(stems.values()))
    for archive, names in found.items():
        folder, own_stem = posixpath.dirname(archive), stems[archive]
        split, is_shard = splits[own_stem], own_stem in shards
        is_in_own_folder = (split or is_shard) and all(n.startswith(f"{own_stem}/") for n in names)
        if is_in_own_folder or (_is_wrapped(names) and is_split_name(names[0].split("/")[1])):
            names = _without_top_folder(names)
        tops = {name.partition("/")[0] for name in names if "/" in name}
        has_splits = any(map(is_split_name, [*folder.split("/"), *tops])) or are_splits(tops, 2)
        if split and not has_splits:
            folder = posixpath.join(folder, split)
        elif not (split or is_shard or len(found) == 1 or any("/" in name for name in names)):
            folder = posixpath.join(folder, own_stem)  # There is one archive for each class.
        found[archive] = [posixpath.join(folder, name) for name in names]
    return found


def shards_among(paths: Collection[str]) -> list[str]:
    """Returns the archives whose names are numbered like those of shards."""
    stems = {path: archives.stem(path) for path in paths}
    shards = _shard_stems(list(stems.values()))
    return [path for path, stem in stems.items() if stem in shards]


def _without_top_folder(names: Sequence[str]) -> list[str]:
    return [name.partition("/")[2] for name in names]


def _is_wrapped(names: Sequence[str]) -> bool:
    """Returns whether all names are in one folder that has subfolders and is not a split."""
    top = names[0].partition("/")[0] if names else ""
    is_one = bool(names) and all(name.startswith(f"{top}/") for name in names)
    return is_one and not is_split_name(top) and any(name.count("/") > 1 for name in names)


def _shard_stems(stems: Sequence[str]) -> set[str]:
    """Returns the stems that are numbered like `part-7`, or that count up like `shard0`."""
    found = {stem for stem in stems if _NUMBERED_STEM.search(stem)}
    counted: dict[str, dict[int, str]] = {}
    for stem in stems:
        match = re.fullmatch(r"(.*?)([0-9]{1,18})", stem)
        if match:
            counted.setdefault(match[1], {})[int(match[2])] = stem
    for run in counted.values():
        if min(run) <= 1 and max(run) <= len(run):
            found.update(run.values())
    return found
