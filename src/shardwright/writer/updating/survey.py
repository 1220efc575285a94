"""Works out which input each stored example came from, where no ledger can be trusted to say.

An input is unchanged if the dataset holds each of its examples, byte for byte. The names that the
survey gives to the other stored examples decide only what is reported, since all of those examples
are dropped.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shardwright.formats.manifest import Shard
from shardwright.writer.ledger import Entry, InputName, Part
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.updating.changes import Changes, Holding
from shardwright.writer.updating.hashing import HASH_SIZE, Hashed
from shardwright.writer.updating.versions import Parent

UNKNOWN = "?"  # The scope of a removed input that has no recorded name.

_Example = tuple[str, bytes]  # Its split, and the hash of its record.


class _Loaded(NamedTuple):
    entries: list[Entry]
    examples: list[_Example]


class _Stored:
    """The stored examples, by their position in the whole dataset."""

    def __init__(self, parent: Parent, hashed: Iterator[Hashed]) -> None:
        self.unclaimed: dict[_Example, list[int]] = {}
        self.keys: list[Any] = []  # The name that each example gives itself, if any.
        self.shards = [
            self._add(split, shard, next(hashed))
            for split, its in parent.dataset.splits.items()
            for shard in its
        ]
        for positions in self.unclaimed.values():
            positions.reverse()
        self.owners: list[InputName | None] = [None] * len(self.keys)

    def holds(self, examples: Iterable[_Example]) -> bool:
        wanted = collections.Counter(examples)
        return all(len(self.unclaimed.get(each, ())) >= count for each, count in wanted.items())

    def claim(self, name: InputName, examples: Iterable[_Example]) -> None:
        for example in examples:
            if positions := self.unclaimed.get(example):
                self.owners[positions.pop()] = name

    def _add(self, split: str, shard: Shard, hashed: Hashed) -> Holding:
        for position, digest in enumerate(_hashes(hashed), len(self.keys)):
            self.unclaimed.setdefault((split, digest), []).append(position)
        self.keys += hashed.names
        fingerprints = hashed.fingerprints
        return Holding(split, shard, Part.from_bytes(hashed.part), lambda: fingerprints)


def survey(
    parent: Parent, plan: BuildPlan, hashed: Iterator[Hashed], earlier: Sequence[Holding]
) -> tuple[list[Holding], Changes]:
    """Returns a new ledger's parts, and the changes.

    Args:
      hashed: the stored shards, and then the planned ones.
      earlier: the parts of an outdated ledger.
    """
    stored, inputs = _Stored(parent, hashed), _by_input(plan, hashed)
    entries = [entry for holding in earlier for entry in holding.part.entries]
    recorded = [entry.name for entry in entries for _ in range(entry.examples)]
    was_skipped = {each.source for each in parent.dataset.skipped}
    was_held = {entry.name for entry in entries}
    unchanged = set()
    for name, (_, examples) in inputs.items():
        if stored.holds(examples):
            stored.claim(name, examples)
            unchanged.add(name)
    leftovers = [position for position, owner in enumerate(stored.owners) if not owner]
    if recorded:
        for position in leftovers:
            stored.owners[position] = recorded[position]
    else:
        _name_the_rest(stored, inputs, unchanged)
    unchanged.difference_update(stored.owners[position] for position in leftovers)
    owners, holdings = iter(stored.owners), []
    for holding in stored.shards:
        assert holding.shard
        runs = itertools.groupby(itertools.islice(owners, holding.shard.examples))
        placed = [Entry(*name, "", 0, len(list(run))) for name, run in runs if name]
        holdings.append(holding._replace(part=holding.part._replace(entries=placed)))
    # A bad input that the dataset does not list as skipped has to be loaded, and so recorded.
    unchanged -= {
        name
        for name in unchanged
        if any(entry.skipped and entry.source not in was_skipped for entry in inputs[name].entries)
    }
    described = [e._replace(examples=0) for n in sorted(unchanged) for e in inputs[n].entries]
    holdings.append(Holding("", None, Part(described, {}), bytes))
    held = {*filter(None, stored.owners), *unchanged, *was_held}
    changed = (held & inputs.keys()) - unchanged
    return holdings, Changes(inputs.keys() - held, held - inputs.keys(), changed)


def _by_input(plan: BuildPlan, hashed: Iterator[Hashed]) -> dict[InputName, _Loaded]:
    inputs: dict[InputName, _Loaded] = {}
    for shard, its in zip(plan.shards, hashed, strict=True):
        hashes = _hashes(its)
        for entry in Part.from_bytes(its.part).entries:
            found = inputs.setdefault(entry.name, _Loaded([], []))
            found.entries.append(entry)
            found.examples.extend(
                (shard.split, h) for h in itertools.islice(hashes, entry.examples)
            )
    return inputs


def _name_the_rest(
    stored: _Stored, inputs: dict[InputName, _Loaded], unchanged: set[InputName]
) -> None:
    """An example belongs to an input that still has it, or that it names, or to a removed one."""
    by_key = {name[1]: name for name in sorted(inputs, key=lambda name: name not in unchanged)}
    for name, (_, examples) in inputs.items():
        if name not in unchanged:
            stored.claim(name, examples)
    owners, are_blocks = stored.owners, any(not scope for scope, _ in inputs)
    for position, key in enumerate(stored.keys):
        if not owners[position] and (key or not are_blocks):
            owners[position] = by_key.get(key, (UNKNOWN, key or f"{position}"))
    start = 0
    for owner, run in itertools.groupby(list(owners)):
        stop = start + len(list(run))
        if not owner:  # These are rows of a table, whose files keep their order.
            beside = (*owners[max(0, start - 1) : start], *owners[stop : stop + 1])
            near = (name for name in beside if name not in unchanged or beside.count(name) == 2)
            owners[start:stop] = [next(near, (UNKNOWN, f"{start}"))] * (stop - start)
        start = stop


def _hashes(hashed: Hashed) -> Iterator[bytes]:
    data = hashed.hashes
    return (data[start : start + HASH_SIZE] for start in range(0, len(data), HASH_SIZE))
