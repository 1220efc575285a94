"""Parquet, as Hugging Face Datasets and Ray Data read it."""

import collections
import glob
import io
import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright import storage
from shardwright.errors import BadInputError, BuildError
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.schema import arrow
from shardwright.schema.field import MEDIA, Example, walk

# A reader holds a whole row group in memory.
_GROUP_SIZE = 16 << 20
_MAX_ROWS_IN_A_GROUP = 65_536
# The footer gives offsets as varints, which are longer further into a file.
_FOOTER_GROWTH_PER_COLUMN = 64


def write(
    layout: Layout, examples: Iterable[Example], path_of: Callable[[int], str]
) -> Iterator[ExportedFile]:
    groups = _Groups(layout, examples)
    for number in itertools.count():
        group = groups.take(layout.file_size - groups.overhead, is_first=True)
        if group is None:
            return
        path, rows, room = path_of(number), 0, layout.file_size - groups.overhead
        with storage.get_filesystem(path).create(path) as write_bytes:
            sink = _Sink(write_bytes)
            with groups.writer(sink) as writer:
                while group is not None:
                    table, size = group
                    writer.write_table(table)
                    rows, room = rows + len(table), room - size
                    group = groups.take(room, is_first=False)
            if sink.size > layout.file_size:
                raise BuildError(f"{path} came to {sink.size:,} bytes, which is over the limit")
        yield ExportedFile(posixpath.basename(path), rows, sink.size)


def metadata(
    layout: Layout, splits: Mapping[str, Sequence[ExportedFile]], digest: str
) -> dict[str, bytes]:
    """The dataset card from which `load_dataset` learns the splits. JSON is valid YAML."""
    files = [
        {"split": name.replace("-", "_"), "path": f"{glob.escape(name)}/*.parquet"}
        for name in splits
    ]
    # Its cache knows a folder only by this card and the folder's last name, such as "1.0.0".
    # Without the digest it would give the rows of whichever export it loaded first.
    about = f"Shardwright export {digest}"
    configs = json.dumps([{"config_name": "default", "description": about, "data_files": files}])
    return {"README.md": f"---\nconfigs: {configs}\n---\n".encode()}


class _Groups:
    """Cuts examples into row groups, and finds each one's size by writing it to nowhere."""

    def __init__(self, layout: Layout, examples: Iterable[Example]) -> None:
        self._limit = layout.file_size
        self._row = arrow.row_column(layout)
        self._schema = arrow.schema(self._row)
        is_media = any(field.kind in MEDIA for field in walk(layout.fields))
        # Media does not shrink or repeat, and pixels are stored to spare the reader work.
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        self._options = plain if is_media else {}
        self._leaves = 3 * sum(1 for _ in walk(layout.fields))  # At most.
        self.overhead = self._file_size(None)
        self._tables = self._gather(examples)
        self._waiting: collections.deque[pa.Table] = collections.deque()
        self._taken = 0

    def writer(self, sink: "_Sink") -> pq.ParquetWriter:
        return pq.ParquetWriter(sink, self._schema, write_page_checksum=True, **self._options)

    def take(self, room: int, is_first: bool) -> tuple[pa.Table, int] | None:
        """The next group and the most that it adds to a file; None if no more fits or is left."""
        table = self._waiting.popleft() if self._waiting else next(self._tables, None)
        while table is not None:
            size = self._file_size(table) - self.overhead
            size += 0 if is_first else self._leaves * _FOOTER_GROWTH_PER_COLUMN
            if size <= room:
                self._taken += len(table)
                return table, size
            if not is_first:
                self._waiting.appendleft(table)
                return None
            if len(table) == 1:
                raise ExampleError.too_large(self._taken, size + self.overhead, self._limit)
            self._waiting.appendleft(table[len(table) // 2 :])
            table = table[: len(table) // 2]
        return None

    def _gather(self, examples: Iterable[Example]) -> Iterator[pa.Table]:
        rows, size, enough = [], 0, min(_GROUP_SIZE, self._limit // 5)
        for position, example in enumerate(examples):
            try:
                rows.append(self._row.value(example))
            except BadInputError as error:
                raise ExampleError(position, str(error)) from error
            size += _rough_size(rows[-1])
            if size >= enough or len(rows) == _MAX_ROWS_IN_A_GROUP:
                yield pa.Table.from_pylist(rows, self._schema)
                rows, size = [], 0
        if rows:
            yield pa.Table.from_pylist(rows, self._schema)

    def _file_size(self, table: pa.Table | None) -> int:
        sink = _Sink(len)
        with self.writer(sink) as writer:
            if table is not None:
                writer.write_table(table)
        return sink.size


class _Sink(io.RawIOBase):
    def __init__(self, write_bytes: Callable[[bytes], object]) -> None:
        self._write_bytes = write_bytes
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write_bytes(bytes(data))
        self.size += len(data)
        return len(data)


def _rough_size(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value) + 4
    if isinstance(value, dict | list):
        return sum(map(_rough_size, value.values() if isinstance(value, dict) else value))
    return 8
