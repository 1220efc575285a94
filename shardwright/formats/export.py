"""What each exported format provides."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shardwright.media.image.decode import decode_image
from shardwright.schema.field import Example, Field


@dataclasses.dataclass(frozen=True)
class Layout:
    fields: tuple[Field, ...]
    decoded: bool  # Whether images are stored as pixels.
    file_size: int  # No file is larger.


class ExportedFile(NamedTuple):
    name: str
    examples: int
    size: int


class ExampleError(Exception):
    """The example at `position`, among those that `write` was given, cannot be stored."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position

    @classmethod
    def too_large(cls, position: int, size: int, limit: int) -> "ExampleError":
        reason = f"it alone needs a file of {size:,} bytes, and the limit is {limit:,}"
        return cls(position, f"{reason}; raise the file size")


class Exporter(Protocol):
    def write(
        self, layout: Layout, examples: Iterable[Example], path_of: Callable[[int], str]
    ) -> Iterator[ExportedFile]:
        """Writes plain examples, in order, to `path_of(0)`, `path_of(1)` and so on."""

    def metadata(
        self, layout: Layout, splits: Mapping[str, Sequence[ExportedFile]], digest: str
    ) -> dict[str, bytes]:
        """The other files that its readers want, by their paths in the export's folder.

        `digest` differs between exports whose content does.
        """


def pixels(field: Field, data: bytes) -> np.ndarray:
    """Height x width x channels."""
    return decode_image(data, channels=field.shape[-1] if field.shape else 3)


NAMES = ("parquet", "mds")


def exporter(name: str) -> Exporter:
    return importlib.import_module(f"shardwright.formats.{name}")  # Late: Arrow is large.
