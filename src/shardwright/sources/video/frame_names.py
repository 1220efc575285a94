"""Groups frames into videos, and orders them, by their names."""

import collections
import decimal
import itertools
import posixpath
import re
from collections.abc import Sequence

from shardwright.storage import archives
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree, natural_order

_NUMBER = re.compile(r"[0-9]{1,30}")
_TIME = re.compile(r"\D*([0-9]+\.(?:0|[0-9]*[1-9]))\D*")


def videos(tree: FileTree, frames: Sequence[FileRange]) -> dict[str, list[FileRange]]:
    """Returns ordered frames by video. A video that spans archives is named after the first."""
    folders = collections.defaultdict(list)
    for frame in frames:
        folders[posixpath.dirname(frame.name) or "."].append(frame)
    found: dict[str, list[FileRange]] = {}
    latest_at: dict[str, str] = {}
    for name in sorted(folders, key=natural_order):
        its, at = folders[name], place(tree, folders[name][0])
        earlier = found[latest_at[at]] if at in latest_at else None
        if earlier and set(map(_name, its)).isdisjoint(map(_name, earlier)):
            earlier += its
        else:
            found[name], latest_at[at] = its, name
    return {name: _in_order(its) for name, its in found.items()}


def place(tree: FileTree, frame: FileRange) -> str:
    """Returns the path that decides a video's split and class. A video can be an archive."""
    folder, own = tree.folder(frame), posixpath.basename(posixpath.dirname(frame.name))
    if posixpath.basename(folder) not in (own, archives.stem(own)):
        return posixpath.join(folder, archives.stem(own))
    return folder or "."


def twins(frames: Sequence[FileRange]) -> tuple[str, str] | None:
    """Finds one frame number in two series, as in rgb_1.jpg and depth_1.png."""
    series: dict[str, dict[tuple[int, ...], str]] = collections.defaultdict(dict)
    for name in map(_name, frames):
        series[_NUMBER.sub("0", name)][_numbers(name)] = name
    seen: dict[tuple[int, ...], str] = {}
    for names in (names for names in series.values() if len(names) > 1):
        for numbers, name in names.items():
            if seen.setdefault(numbers, name) != name:
                return seen[numbers], name
    return None


def stray(frames: Sequence[FileRange]) -> str | None:
    """Finds a name with no place in the numbered series that most are in, such as cover.jpg."""
    prefixes = [_prefix(frame) for frame in frames]
    usual, count = collections.Counter(prefixes).most_common(1)[0]
    if usual is None or 2 * count <= len(frames):
        return None
    others = (frame for frame, prefix in zip(frames, prefixes, strict=True) if prefix != usual)
    return next(map(_name, others), None)


def are_alike(frames: Sequence[FileRange]) -> bool:
    """Whether their names differ only in numbers."""
    return len({_NUMBER.sub("0", _stem(frame)) for frame in frames}) == 1


def span_folders(frames: Sequence[FileRange]) -> bool:
    return len({posixpath.dirname(frame.name) for frame in frames}) > 1


def have_a_gap(frames: Sequence[FileRange]) -> bool:
    last = [numbers[-1] for frame in frames if (numbers := _numbers(_stem(frame)))]
    steps = {after - before for before, after in itertools.pairwise(last)}
    return len(last) == len(frames) and len(steps) > 1 and 1 in steps


def _in_order(frames: Sequence[FileRange]) -> list[FileRange]:
    """Sorts times such as 0.25 and 0.5 by value, and other names, such as 1.10, naturally."""
    times = {frame.name: match[1] for frame in frames if (match := _TIME.fullmatch(_stem(frame)))}
    if len(times) == len(frames) and are_alike(frames):
        return sorted(frames, key=lambda frame: (decimal.Decimal(times[frame.name]), frame.name))
    return sorted(frames, key=lambda frame: natural_order(_name(frame)))


def _prefix(frame: FileRange) -> str | None:
    """Returns what comes before the first number in its name, if there is a number."""
    number = _NUMBER.search(_stem(frame))
    return number.string[: number.start()] if number else None


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def _name(frame: FileRange) -> str:
    return posixpath.basename(frame.name)


def _stem(frame: FileRange) -> str:
    return re.sub(r"\.[A-Za-z]\w*$", "", _name(frame))
