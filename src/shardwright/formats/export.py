"""The protocol of an export format, which we write for other libraries and never read."""

import dataclasses
import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from shardwright.formats.base import Record, ShardEncoder
from shardwright.formats.serialized import Stored
from shardwright.schema.field import Field

NAMES = ("parquet", "mds")
# This file is written last. A folder without it is not a finished export.
FILE_NAME = "export.json"


@dataclasses.dataclass(frozen=True)
class Layout:
    fields: tuple[Field, ...]
    decoded: bool  # Whether images are stored as pixels.
    file_size: int  # The maximum size of a file.


class ExportedFile(NamedTuple):
    name: str
    examples: int
    size: int


class ExampleError(Exception):
    """The example at `position`, among those that `split_into_files` got, cannot be stored."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position

    @classmethod
    def too_large(cls, position: int, size: int, limit: int) -> "ExampleError":
        reason = f"it alone needs a file of {size:,} bytes, and the limit is {limit:,}"
        return cls(position, f"{reason}; raise the file size")


class ExportFormat(ShardEncoder, Protocol):
    def split_into_files(self, stored: Iterable[Stored]) -> Iterator[Iterable[Record]]:
        """Yields the records of each file. Each must be written before the next is asked for."""

    def metadata(
        self, splits: Mapping[str, Sequence[ExportedFile]], digest: str
    ) -> dict[str, bytes]:
        """Returns the other files that its readers need, by their paths in the export's folder.

        `digest` differs between exports whose content differs.
        """


def create(name: str, layout: Layout) -> ExportFormat:
    module = importlib.import_module(f"shardwright.formats.{name}")  # Late: pyarrow is large.
    return getattr(module, name.title())(layout)
