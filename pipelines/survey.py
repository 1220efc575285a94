"""Opens a dataset for a command that must know every feature of every record."""

from typing import Any

from shardwright import storage
from shardwright.formats import manifest
from shardwright.readers import external
from shardwright.readers.dataset import Dataset, select
from shardwright.readers.view import Selection


class Survey:
    """Unlike `shardwright.open`, it infers from all of files made elsewhere, and only once."""

    def __init__(self, path: str) -> None:
        self.path = manifest.locate(storage.absolute(path))
        ours = manifest.find(self.path)
        self.manifest = ours or external.survey(self.path, budget=None)
        self.is_ours = ours is not None
        self.notes: list[str] = list(getattr(self.manifest, "notes", ()))

    def open(self, split: str | None, **options: Any) -> Dataset:
        selecting = Selection if self.is_ours else external.ExternalSelection
        return select(selecting, self.path, self.manifest, split, **options)
