"""Says how a stored dataset differs from the one that a job would write.

Each result continues a sentence that starts with the dataset's folder. None means no difference.
"""

from collections.abc import Collection, Mapping
from typing import Any

from shardwright.errors import DatasetError
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.settings import Settings
from shardwright.readers import integrity
from shardwright.storage import get_filesystem
from shardwright.util import concurrency

UNKNOWN_SETUP = "what the builder's `setup` gives cannot be read, to compare it"


def in_options(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    changed = [
        f"{name} was {stored.get(name)} and is now {wanted.get(name)}"
        for name in {**stored, **wanted}
        if stored.get(name) != wanted.get(name)
    ]
    return f"was built with other settings ({', '.join(changed)})" if changed else None


def in_settings(
    dataset: Manifest, settings: Settings, names: Collection[str] | None = None
) -> str | None:
    """Compares the named settings, or all. One that is not stored had its default."""
    stored, wanted = Settings().recorded() | dataset.settings, settings.recorded()
    compared = [name for name in wanted if names is None or name in names]
    return in_options({n: stored[n] for n in compared}, {n: wanted[n] for n in compared})


def damage(folder: str, dataset: Manifest, in_place: bool = False) -> str | None:
    """Checks TFDS's files, and the shards as `damaged_shards` does."""
    problems = integrity.metadata_problems(folder, dataset)
    problems += damaged_shards(folder, dataset, in_place).values()
    return f"is damaged ({problems[0]})" if problems else None


def damaged_shards(folder: str, dataset: Manifest, in_place: bool) -> dict[Shard, str]:
    """Returns a problem of each shard that has any.

    It reads each file, unless a bucket has its checksum. For an update `in_place`, which spreads
    no damage to another version, it reads only the end and the index of a local shard.
    """
    if not in_place or get_filesystem(folder).remote:
        return {shard: its[0] for shard, its in integrity.damaged_files(folder, dataset).items()}

    def problem(shard: Shard) -> str | None:
        try:
            shard.open(folder)
            shard.read_index(folder)
        except DatasetError as error:
            return str(error)
        return None

    problems = concurrency.ordered_map(problem, dataset.shards, concurrency.core_count())
    return {shard: found for shard, found in zip(dataset.shards, problems, strict=True) if found}
