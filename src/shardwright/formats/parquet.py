"""Writes Parquet that Hugging Face Datasets and Ray Data can read."""

import glob
import io
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.base import Record
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.formats.serialized import Stored, examples_of
from shardwright.schema import arrow, typed_batches
from shardwright.schema.field import MEDIA, Example, Field, list_of, walk
from shardwright.schema.traversal import Converter, map_leaves
from shardwright.storage.base import WriteBytes

# A reader holds a whole row group in memory.
_GROUP_SIZE = 16 << 20
# The footer gives offsets as varints, which are longer further into a file.
_FOOTER_GROWTH_PER_COLUMN = 64
# At worst a byte becomes an int32, or a bit gets several levels. Besides, the footer and each page
# of a column have statistics, with up to four values of 4 KB.
_MAX_EXPANSION, _MAX_STATISTICS, _MAX_PAGES = 8, 20 << 10, 32


class Parquet:
    """Writes each Arrow batch as one row group."""

    def __init__(self, layout: Layout) -> None:
        self._limit = layout.file_size
        self._layout = layout
        self._fields = tuple(map(_with_pixels, layout.fields)) if layout.decoded else layout.fields
        self._schema = arrow.export_schema(self._fields)
        is_media = any(field.kind in MEDIA for field in walk(layout.fields))
        # Media neither compresses nor repeats, and pixels are stored to save the reader work.
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        self._options = plain if is_media else {}
        max_columns = 3 * sum(1 for _ in walk(layout.fields))
        self._footer_growth = max_columns * _FOOTER_GROWTH_PER_COLUMN
        self._max_footer = sum(_MAX_STATISTICS + len(each.name) for each in walk(self._fields))
        self._written = 0  # The bytes of all its files so far.

    def index_name(self, shard_name: str) -> None:
        return None

    def split_into_files(self, stored: Iterable[Stored]) -> Iterator[Iterable[Record]]:
        if self._layout.decoded:
            stored = _decoded(stored, self._layout.fields)
        size = min(_GROUP_SIZE, self._limit // 5)
        numbered = self._numbered_groups(
            typed_batches.grouped(stored, self._fields, self._schema, size)
        )
        for _, groups in itertools.groupby(numbered, operator.itemgetter(0)):
            yield map(operator.itemgetter(1), groups)

    def write(self, records: Iterable[Record], out: WriteBytes) -> None:
        def counted(data: bytes | memoryview) -> None:
            self._written += len(data)
            out(data)

        size = self._write_groups(records, counted)
        if size > self._limit:
            raise BuildError(f"A Parquet file came to {size:,} bytes, which is over the limit")

    def metadata(
        self, splits: Mapping[str, Sequence[ExportedFile]], digest: str
    ) -> dict[str, bytes]:
        """Returns the dataset card, from which `load_dataset` learns the splits."""
        files = [
            {"split": name.replace("-", "_"), "path": f"{glob.escape(name)}/*.parquet"}
            for name in splits
        ]
        # Its cache identifies a folder only by this card and its last name, such as "1.0.0".
        # Without the digest it would return the rows of whichever export it loaded first.
        about = f"Shardwright export {digest}"
        configs = [{"config_name": "default", "description": about, "data_files": files}]
        return {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()}  # As YAML.

    def _write_groups(self, groups: Iterable[Record], out: WriteBytes) -> int:
        sink = _Sink(out)
        with pq.ParquetWriter(sink, self._schema, write_page_checksum=True, **self._options) as to:
            for group in groups:
                to.write_batch(group)
        return sink.size

    def _numbered_groups(self, groups: Iterable[Any]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yields each row group with the number of its file, and halves one that fits no file.

        Unless a group is sure to fit, it measures it first, by writing it and discarding the bytes.
        """
        overhead = self._write_groups([], len)
        capacity = self._limit - overhead
        number, position, room = 0, 0, capacity
        for whole in groups:
            if _MAX_EXPANSION * whole.nbytes + _MAX_PAGES * self._max_footer <= room:
                before = self._written
                yield number, whole
                room -= self._written - before + self._max_footer
                position += len(whole)
                continue
            waiting = [whole]
            while waiting:
                group = waiting.pop()
                size = self._write_groups([group], len) - overhead
                if size + self._footer_growth <= room:
                    room -= size + self._footer_growth
                elif size <= capacity:
                    number, room = number + 1, capacity - size
                elif len(group) > 1:
                    waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
                    room = 0
                    continue
                else:
                    raise ExampleError.too_large(position, size + overhead, self._limit)
                position += len(group)
                yield number, group


class _Sink(io.RawIOBase):
    def __init__(self, write_bytes: WriteBytes) -> None:
        self._write_bytes = write_bytes
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write_bytes(bytes(data))
        self.size += len(data)
        return len(data)


def _with_pixels(field: Field) -> Field:
    """Returns the field with a record of `data` and `shape` in place of each image."""
    if field.kind != "image":
        return field.replace(children=tuple(map(_with_pixels, field.children)))
    parts = Field("data", "bytes"), list_of("shape", Field("", "int", dtype="int32"))
    return Field(field.name, "record", nullable=field.nullable, children=parts)


def _decoded(stored: Iterable[Stored], fields: Sequence[Field]) -> Iterator[Example]:
    """Pixels can take any multiple of their stored size, so it decodes one example at a time."""
    decode = map_leaves(fields, _pixel_decoder)
    for position, example in enumerate(examples_of(stored, fields)):
        try:
            yield decode(example) if decode else example
        except BadInputError as error:
            raise ExampleError(position, str(error)) from error


def _pixel_decoder(field: Field) -> Converter | None:
    if field.kind != "image":
        return None
    codec = field.codec()

    def decode(data: bytes) -> Example:
        array = codec.decode(data)
        return {"data": array.tobytes(), "shape": array.shape}

    return decode
