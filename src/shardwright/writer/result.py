"""What a build reports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from shardwright.formats.manifest import Manifest, Skipped
from shardwright.media.image import losses

_SMALL_SHARD = 64 << 10  # Below this, a format's own overhead can be most of a shard.


@dataclasses.dataclass(frozen=True)
class BuildResult:
    """The outcome of a build or a conversion.

    Attributes:
      path: the version folder, which `shardwright.open` takes.
      splits: the "examples", "shards" and "bytes" of each split.
      skipped: the (source, reason) of each skipped input.
      converted: the number of converted images, by cause.
      shards_written: how many shards this run wrote.
      shards_reused: how many it kept from an earlier run or an earlier version.
      notes: messages for the user.
      committed: False after a dry run or a template; `splits` then counts the inputs.
      changes: for an update, how many inputs were "added", "removed" and "changed".
    """

    path: str
    splits: dict[str, dict[str, int]]
    skipped: tuple[Skipped, ...] = ()
    converted: dict[str, int] = dataclasses.field(default_factory=dict)
    shards_written: int = 0
    shards_reused: int = 0
    notes: tuple[str, ...] = ()
    committed: bool = True
    changes: dict[str, int] | None = None

    @classmethod
    def of(cls, path: str, dataset: Manifest) -> "BuildResult":
        return cls(
            path=path,
            splits={name: sizes_of(shards) for name, shards in dataset.splits.items()},
            skipped=dataset.all_skipped(path),
            converted=dataset.converted,
            notes=(*losses.warnings(dataset.converted), *_oversized(dataset)),
        )

    def to_dict(self) -> dict[str, Any]:
        found = {**dataclasses.asdict(self), "skipped": [each._asdict() for each in self.skipped]}
        if self.changes is None:
            del found["changes"]
        return found


class SizedShard(Protocol):
    """A stored, exported or planned shard."""

    @property
    def examples(self) -> int: ...

    @property
    def size(self) -> int: ...


def sizes_of(shards: Sequence[SizedShard]) -> dict[str, int]:
    """Returns what `BuildResult.splits` says of the split that has these shards."""
    return {
        "examples": sum(shard.examples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
    }


def _oversized(dataset: Manifest) -> list[str]:
    """Shards are planned from the sizes of their inputs, which can be far from the stored sizes."""
    wanted = dataset.settings.get("shard_size")
    shards = [(s.size, len(its)) for its in dataset.splits.values() for s in its if s.examples > 1]
    size, count = max(shards, default=(0, 0))
    if not wanted or dataset.settings.get("num_shards") or size <= max(2 * wanted, _SMALL_SHARD):
        return []
    return [
        f"The largest shard has {size / 2**20:,.1f} MB, although --shard-size is "
        f"{wanted / 2**20:.3g} MB, since its examples are larger than their inputs suggested. "
        "If they are rows that are sorted by size, pass --shuffle. Otherwise pass "
        f"--num-shards {count * -(-size // wanted)} in place of --shard-size or, in your own "
        "builder, give each Item its stored `size`. An item is never divided."
    ]
