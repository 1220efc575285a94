"""Where the members of archives stand among splits and classes."""

import itertools
import posixpath
import re
from collections.abc import Mapping, Sequence

from shardwright.splits import is_split_name, splits_of
from shardwright.storage import archives

_NUMBERED = re.compile(r"(^|[-_.])\d+$")


def places(members: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Takes the names in each archive. Each is placed as if the archive were unpacked where it
    lies, less any folder that only wraps the rest, and under the split or class that it names."""
    found = {archive: list(names) for archive, names in members.items()}
    while _is_wrapped(list(itertools.chain.from_iterable(found.values()))):
        found = {archive: _inside(names) for archive, names in found.items()}
    stems = {archive: archives.stem(archive) for archive in found}
    splits, shards = splits_of(list(stems.values())), _shards(list(stems.values()))
    for archive, names in found.items():
        folder, stem = posixpath.dirname(archive), stems[archive]
        split, is_shard = splits[stem], stem in shards
        is_named_for_it = (split or is_shard) and all(n.startswith(f"{stem}/") for n in names)
        if is_named_for_it or (_is_wrapped(names) and is_split_name(names[0].split("/")[1])):
            names = _inside(names)
        tops = [*folder.split("/"), *{name.partition("/")[0] for name in names}]
        if split and not any(map(is_split_name, tops)):
            folder = posixpath.join(folder, split)
        elif not (split or is_shard or len(found) == 1 or any("/" in name for name in names)):
            folder = posixpath.join(folder, stem)  # An archive for each class.
        found[archive] = [posixpath.join(folder, name) for name in names]
    return found


def _inside(names: Sequence[str]) -> list[str]:
    return [name.partition("/")[2] for name in names]


def _is_wrapped(names: Sequence[str]) -> bool:
    """In one folder that is not a split, and that has folders within it."""
    top = names[0].partition("/")[0] if names else ""
    is_one = bool(names) and all(name.startswith(f"{top}/") for name in names)
    return is_one and not is_split_name(top) and any(name.count("/") > 1 for name in names)


def _shards(stems: Sequence[str]) -> set[str]:
    """Those that are numbered, as `part-7` is, or that count up from 0 or 1, as `shard0` does."""
    found = {stem for stem in stems if _NUMBERED.search(stem)}
    counted: dict[str, dict[int, str]] = {}
    for stem in stems:
        if match := re.fullmatch(r"(.*?)([0-9]{1,18})", stem):
            counted.setdefault(match[1], {})[int(match[2])] = stem
    for run in counted.values():
        if min(run) <= 1 and max(run) <= len(run):
            found.update(run.values())
    return found
