"""Opens a dataset for a command that must know every feature of every record."""

from typing import Any

from shardwright.readers.dataset import Dataset, ResolvedPath


class Survey:
    """Unlike `shardwright.open`, it infers from all of files made elsewhere, and only once."""

    def __init__(self, path: str) -> None:
        self._resolved = resolved = ResolvedPath(path, budget=None)
        self.path, self.manifest = resolved.path, resolved.manifest
        self.is_ours, self.notes = not resolved.is_external, resolved.notes

    def open(self, split: str | None, **options: Any) -> Dataset:
        return self._resolved.open(split, **options)
