"""Opens a dataset for a command that must know every feature of every record."""

from typing import Any

from shardwright import manifest, storage
from shardwright.readers import foreign
from shardwright.readers.dataset import Dataset, select
from shardwright.readers.selection import Selection


class Survey:
    """Unlike `shardwright.open`, it infers from all of files made elsewhere, and only once."""

    def __init__(self, path: str) -> None:
        self.path = manifest.locate(storage.absolute(path))
        ours = manifest.find(self.path)
        self.manifest = ours or foreign.survey(self.path, budget=None)
        self.is_ours = ours is not None
        self.notes: list[str] = list(getattr(self.manifest, "notes", ()))

    def open(self, split: str | None, **options: Any) -> Dataset:
        selecting = Selection if self.is_ours else foreign.ForeignSelection
        return select(selecting, self.path, self.manifest, split, **options)
