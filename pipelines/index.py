"""The index job: writes an index for each external TFRecord or Avro file, on local threads."""

import collections
import dataclasses
import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats import DamageError, index
from shardwright.formats.avro import container
from shardwright.formats.file_sets import list_files
from shardwright.formats.tfrecord import discovery, framing
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.storage import checksums
from shardwright.storage.input_file import FileRange, InputFile, describe
from shardwright.util import concurrency

_SAMPLE_BUDGET = 1 << 20
_RUN_SIZE = 4 << 20


class IndexedFile(NamedTuple):
    file: str
    index_path: str
    records: int
    holds: str  # A description of its records.

    def to_dict(self) -> dict[str, Any]:
        paths = {"file": self.file, "index": self.index_path}
        return {**paths, "records": self.records, "holds": self.holds}


class FailedFile(NamedTuple):
    file: str
    error: str

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()


@dataclasses.dataclass(frozen=True)
class IndexResult:
    files: list[IndexedFile | FailedFile]

    def to_dict(self) -> dict[str, Any]:
        return {"files": [each.to_dict() for each in self.files]}


class _Index(NamedTuple):
    suffix: str
    content: bytes
    records: int
    holds: str


def run(paths: Sequence[str], out: str) -> IndexResult:
    """Indexes files, or folders of them, into the folder `out`. A bad file stops no other."""
    out = storage.absolute(out)
    files = [each for path in paths for each in _files(storage.absolute(path))]
    names = collections.Counter(posixpath.basename(file.name) for _, file in files)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"Two files are named {repeated[0]}, so their indexes would be one file")

    def write(found: tuple[str, FileRange]) -> IndexedFile | FailedFile:
        root, file = found
        try:
            made = _index(root, file)
        except (BadInputError, DamageError) as error:
            return FailedFile(describe(root, file.name), str(error))
        path = storage.join(out, posixpath.basename(file.name) + made.suffix)
        storage.write(path, made.content)
        return IndexedFile(describe(root, file.name), path, made.records, made.holds)

    return IndexResult(list(concurrency.ordered_map(write, files, concurrency.core_count())))


def _files(path: str) -> list[tuple[str, FileRange]]:
    """Returns the file at `path`, or the TFRecord and Avro files of a folder, with their root."""
    tree = list_files(path)
    if tree.is_one_file:
        return [(path, tree.files[0])]
    records, others = discovery.choose(tree)
    found = sorted(f for f in [*records, *others] if f in records or f.name.endswith(".avro"))
    if not found or any(file.offset is not None for file in found):
        raise UsageError(f"{path} holds no TFRecord or Avro files, or holds them in an archive")
    return [(path, file) for file in found]


def _index(root: str, where: FileRange) -> _Index:
    file = InputFile(root, where)
    head = file.head(discovery.SNIFF_SIZE)
    if head.startswith(container.MAGIC):
        return _index_avro(file.random_access())
    if (compression := discovery.compression_of(head)) in ("gzip", "zlib"):
        raise BadInputError(
            f"it is compressed with {compression}, and an index needs plain records. Convert it: "
            f"shardwright convert {file.path} --format tfrecord --data-dir DIR"
        )
    found = discovery.scan_file(root, where)
    if found.damage:
        raise BadInputError(found.damage)
    records = InputFile(root, found.where).random_access()
    for start, stop in found.runs(_RUN_SIZE):
        data = records.read(found.bounds[start], found.bounds[stop] - found.bounds[start])
        if not framing.split(data):
            _check_one_by_one(data, start)
    bounds = np.array(found.bounds)
    holds = RecordScan(root, [found], _SAMPLE_BUDGET).description
    content = index.encode_columns([bounds[:-1], np.diff(bounds)])
    return _Index(".idx", content, found.records, holds)


def _check_one_by_one(data: bytes, number: int) -> None:
    """`number` is that of the first record."""
    try:
        for _ in framing.unframe(data):
            number += 1
    except BadInputError as error:
        raise BadInputError(f"record {number}: {error}") from error


def _index_avro(file: storage.OpenFile) -> _Index:
    header = container.read_header(file)
    blocks = []
    for block, data in container.blocks(file, header):
        container.decompress_block(data, header.codec)
        blocks.append(block._replace(crc32c=checksums.crc32c(data)))
    count = sum(block.examples for block in blocks)
    return _Index(".blocks", index.encode(blocks), count, f"{count:,} Avro records")
