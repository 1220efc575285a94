"""What a reader of one kind of table does: scan a file once, then read any block of it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from shardwright.schema.inference import InferredType
from shardwright.sources.table.options import TableOptions
from shardwright.storage.input_file import FileRange, InputFile

# A block is parsed at once, and its rows then take some twenty times this.
BLOCK_SIZE = 1 << 20
MAX_ROW = 128 << 20

NumberedRow = tuple[int, dict[str, Any]]


class RowBlock(NamedTuple):
    files: tuple[FileRange, ...]
    meta: Any  # What `rows` needs. It travels as JSON.
    rows: int
    size: int  # Of its values, unpacked.


@dataclasses.dataclass
class FileScan:
    columns: dict[str, InferredType] = dataclasses.field(default_factory=dict)
    blocks: list[RowBlock] = dataclasses.field(default_factory=list)
    bad_rows: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


class Reader(Protocol):
    """A module.

    Attributes:
      UNIT: what the numbers of its rows count.
      ANY: the kind that holds values of mixed types, if there is one.
    """

    UNIT: str
    ANY: Any

    def scan(self, root: str, file: FileRange, options: TableOptions) -> FileScan:
        """Raises BadInputError for a broken file, and BuildError for an ambiguous one."""

    def rows(self, files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
        """The sound rows of a block, less the first `skip` of them."""
