"""Resolves an expression such as "train[:10%]+test" to the examples that TFDS would select.

A training machine need not have TFDS, so this parses the text itself.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from shardwright.errors import UsageError

if TYPE_CHECKING:
    from tensorflow_datasets.core.splits import AbstractSplit

Split: TypeAlias = "str | AbstractSplit"

_BOUND = r"(?:(?P<{0}>-?[\d_.]+)(?P<{0}_unit>%|shard)?)?"
_TERM = re.compile(
    rf"(?P<name>[\w-]+)(?:\[(?:(?P<shard>-?[\d_]+)shard"
    rf"|(?!:\]){_BOUND.format('start')}:{_BOUND.format('stop')})\])?"
)


class SplitRange(NamedTuple):
    """Consecutive examples of one split."""

    name: str
    start: int
    stop: int


def resolve(split: Split, lengths: Mapping[str, Sequence[int]]) -> list[SplitRange]:
    """Returns the ranges in the order of the expression.

    Args:
      split: the expression, or one of TFDS's objects, such as `tfds.even_splits` returns.
      lengths: the number of examples in each shard of each split.
    """
    try:
        if not isinstance(split, str):
            return _resolve_with_tfds(split, lengths)
        terms = re.split(r"\s*\+\s*", str(split))
        return [each for term in terms for each in _resolve_term(term, lengths)]
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"Cannot select the split {split!r}: {error}") from error


def _resolve_term(term: str, lengths: Mapping[str, Sequence[int]]) -> list[SplitRange]:
    if term == "all":
        return [SplitRange(name, 0, sum(shards)) for name, shards in lengths.items()]
    match = _TERM.fullmatch(term)
    if not match or match["name"] == "all":
        raise ValueError("write it like train, train[:10%], train[100:200], train+test or all")
    name = match["name"]
    if name not in lengths:
        raise ValueError(f"there is no split {name!r}, but only {', '.join(lengths)}")
    shards, count = lengths[name], sum(lengths[name])
    if match["shard"]:
        number = int(match["shard"])
        return [SplitRange(name, sum(shards[:number]), sum(shards[: number + 1 or None]))]
    unit = match["start_unit"] or match["stop_unit"]
    start = _position(match["start"], unit, shards) if match["start"] else 0
    stop = _position(match["stop"], unit, shards) if match["stop"] else count
    if unit == "shard" and match["stop"] and int(match["stop"]) == 0:
        stop = count  # TFDS counts this 0 from the end.
    return [SplitRange(name, start, stop)]


def _position(bound: str, unit: str | None, shards: Sequence[int]) -> int:
    count = sum(shards)
    if unit == "shard":
        return sum(shards[: int(bound)])
    if unit and abs(float(bound)) > 100:
        raise ValueError(f"{bound}% is not between -100% and 100%")
    position = round(float(bound) * count / 100) if unit else int(bound)
    if abs(position) > count:
        raise ValueError(f"{bound} is outside its {count} examples")
    return position + count if position < 0 else position


def _resolve_with_tfds(split: Split, lengths: Mapping[str, Sequence[int]]) -> list[SplitRange]:
    from tensorflow_datasets.core import splits  # Late: it is slow to import, and may be missing.

    infos = {name: splits.SplitInfo(name, list(its), num_bytes=0) for name, its in lengths.items()}
    ranges = []
    for part in splits.AbstractSplit.from_spec(split).to_absolute(infos):
        stop = sum(lengths[part.splitname]) if part.to is None else part.to
        ranges.append(SplitRange(part.splitname, part.from_ or 0, stop))
    return ranges
