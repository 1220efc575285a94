"""Says how a stored dataset differs from the one that a job would write.

Each result continues a sentence that starts with the dataset's folder. None means no difference.
"""

from collections.abc import Collection, Mapping
from typing import Any

from shardwright.formats.manifest import Manifest
from shardwright.formats.settings import Settings
from shardwright.readers import integrity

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


def damage(folder: str, dataset: Manifest) -> str | None:
    """Reads each file, unless a bucket has its checksum."""
    problems = integrity.metadata_problems(folder, dataset)
    problems += [found[0] for found in integrity.damaged_files(folder, dataset).values()]
    return f"is damaged ({problems[0]})" if problems else None
