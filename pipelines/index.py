"""`shardwright index`: indexes for TFRecord and Avro files that were made elsewhere."""

import argparse
import collections
import posixpath
from typing import Any, NamedTuple

from shardwright import concurrency, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats import DamageError, index
from shardwright.formats.avro import container
from shardwright.formats.tfrecord import discovery, framing
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.storage import checksums
from shardwright.storage.input_file import FileRange, InputFile, describe
from shardwright.storage.listing import list_files
from shardwright.terminal import tell

from .report import Report, table

_SAMPLE_BUDGET = 1 << 20


class _Indexed(NamedTuple):
    suffix: str
    text: bytes
    records: int
    holds: str


def run(options: argparse.Namespace) -> Report:
    out = storage.absolute(options.out)
    files = [each for path in options.files for each in _files(storage.absolute(path))]
    names = collections.Counter(posixpath.basename(file.name) for _, file in files)
    if twins := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"Two files are named {twins[0]}, so their indexes would be one file")

    def write(found: tuple[str, FileRange]) -> dict[str, Any]:
        root, file = found
        try:
            made = _index(root, file)
        except (BadInputError, DamageError) as error:
            return {"file": describe(root, file.name), "error": str(error)}
        path = storage.join(out, posixpath.basename(file.name) + made.suffix)
        storage.write(path, made.text)
        return {
            "file": describe(root, file.name),
            "index": path,
            "records": made.records,
            "holds": made.holds,
        }

    results = list(concurrency.ordered_map(write, files, concurrency.core_count()))
    done = [each for each in results if "index" in each]
    for each in done:
        if "SequenceExample" in each["holds"]:
            tell(
                f"Note: {each['file']} holds {each['holds']}. An index has a line for each record, "
                "not for each frame, and DALI's reader cannot see the frames: see docs/dali.md."
            )
    rows = [("index", "holds"), *((each["index"], each["holds"]) for each in done)]
    failures = [f"{each['file']}: {each['error']}" for each in results if "error" in each]
    return Report(table(rows) if done else "", {"files": results}, "\n".join(failures) or None)


def _files(path: str) -> list[tuple[str, FileRange]]:
    """A folder stands for its TFRecord and Avro files."""
    tree = list_files(path)
    if tree.is_one_file:
        return [(path, tree.files[0])]
    records, others = discovery.choose(tree)
    found = sorted(f for f in [*records, *others] if f in records or f.name.endswith(".avro"))
    if not found or any(file.offset is not None for file in found):
        raise UsageError(f"{path} holds no TFRecord or Avro files, or holds them in an archive")
    return [(path, file) for file in found]


def _index(root: str, where: FileRange) -> _Indexed:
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
    for number, record in found.read_records(root):
        try:
            framing.payload_of(record)
        except BadInputError as error:
            raise BadInputError(f"record {number}: {error}") from error
    rows = (
        (start, stop - start) for start, stop in zip(found.bounds, found.bounds[1:], strict=False)
    )
    holds = RecordScan(root, [found], _SAMPLE_BUDGET).description
    return _Indexed(".idx", index.encode(rows), found.records, holds)


def _index_avro(file: storage.OpenFile) -> _Indexed:
    header = container.read_header(file)
    blocks = []
    for block, data in container.blocks(file, header):
        container.decompress_block(data, header.codec)
        blocks.append(block._replace(crc32c=checksums.crc32c(data)))
    count = sum(block.examples for block in blocks)
    return _Indexed(".blocks", index.encode(blocks), count, f"{count:,} Avro records")
