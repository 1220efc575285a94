"""Finds the files that patterns name, and what a dataset's manifest says of them."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import manifest as manifests

_WILDCARD = re.compile(r"[*?\[]")

Shards = dict[str, manifests.Shard]


class AvroFile(NamedTuple):
    path: str
    shard: manifests.Shard | None  # If a manifest beside the file lists it.


def find(file_pattern: Any) -> list[AvroFile]:
    """In the order of their paths, as `tf.data.Dataset.list_files` has them."""
    given = file_pattern.numpy() if hasattr(file_pattern, "numpy") else file_pattern
    single = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    patterns = [given] if single else list(given)
    if not patterns or not all(isinstance(each, str | bytes | os.PathLike) for each in patterns):
        raise UsageError(f"file_pattern must be a path, a glob or a list of them; got {given!r}")
    shards_in = functools.cache(_shards_in)
    found = []
    for pattern in patterns:
        for path in _paths(storage.absolute(os.fsdecode(pattern)), shards_in):
            folder, _, name = path.rpartition("/")
            found.append(AvroFile(path, shards_in(folder).get(name)))
    return sorted(found, key=lambda file: file.path)


def _paths(pattern: str, shards_in: Callable[[str], Shards]) -> list[str]:
    if _is_file(pattern):
        return [pattern]
    if _names(pattern):
        return _default_split(pattern)
    folder, _, last = pattern.rpartition("/")
    paths = [
        f"{parent}/{name}"
        for parent in _folders(folder)
        # With the manifest's names, a shard that has gone is an error, not a shorter dataset.
        for name in _matching({*_names(parent), *shards_in(parent)}, last)
    ]
    if not paths:
        raise UsageError(f"No file matches {pattern}")
    return paths


def _folders(pattern: str) -> list[str]:
    is_bucket = pattern.startswith("gs://") and pattern.count("/") == 2
    if is_bucket or not _WILDCARD.search(pattern) or _names(pattern):
        return [pattern]
    folder, _, last = pattern.rpartition("/")
    return [f"{top}/{name}" for top in _folders(folder) for name in _matching(_names(top), last)]


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    glob = pattern.replace("[^", "[!")  # TensorFlow's way to negate a set.
    return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, glob)]


def _names(folder: str) -> list[str]:
    try:
        return storage.get_filesystem(folder).names(folder or "/")
    except NotADirectoryError:
        return []


def _is_file(path: str) -> bool:
    files = storage.get_filesystem(path)
    if not files.remote:
        return os.path.isfile(path)
    if path.count("/") == 2:  # A bucket.
        return False
    try:
        files.open(path)
    except FileNotFoundError:
        return False
    return True


def _default_split(folder: str) -> list[str]:
    manifest = manifests.find(folder)
    if manifest is None:
        raise UsageError(
            f"{folder} is a folder, and no dataset; give a glob such as {folder}/*.avro"
        )
    if manifest.settings["format"] != "avro":
        raise UsageError(f"{folder} is not an Avro dataset; use shardwright.open(...).to_tf()")
    splits = list(manifest.splits)
    if "train" not in splits and len(splits) != 1:
        raise UsageError(f"Choose one of {', '.join(splits)} with {folder}/*-SPLIT.avro-*")
    shards = manifest.splits["train" if "train" in splits else splits[0]]
    return [storage.join(folder, shard.name) for shard in shards]


def _shards_in(folder: str) -> Shards:
    try:
        manifest = manifests.find(folder)
    except DatasetError:
        # Other tools also write a manifest.json. Ours is known by the indexes beside it.
        if any(name.endswith(".blocks") for name in _names(f"{folder}/index")):
            raise
        return {}
    return {shard.name: shard for shard in manifest.shards} if manifest else {}
