"""Streams the blocks of one Avro file, checked against its dataset's index if it has one."""

import contextlib
from collections.abc import Iterator

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import Block, DamageError, index
from shardwright.formats.avro import container
from shardwright.formats.avro.decoding import Encoded
from shardwright.formats.manifest import Shard
from shardwright.readers.tfio_avro.files import AvroFile
from shardwright.storage import checksums

# Records that take few bytes or none still take memory once they are decoded.
_MAX_RECORDS = 1 << 18


class BlockReader:
    def __init__(self, file: AvroFile) -> None:
        self._path, self._shard = file
        with self._naming(""):
            self._file = storage.get_filesystem(file.path).open(file.path)
            if file.shard and self._file.size != file.shard.size:
                raise DamageError(f"it has {self._file.size} bytes, not {file.shard.size}")
            self.header = container.read_header(self._file)

    def runs(self, size: int) -> Iterator[list[Encoded]]:
        """Blocks in order, about `size` decompressed bytes of them at a time."""
        run: list[Encoded] = []
        held = 0
        for block in self._blocks():
            run.append(block)
            held += len(block.data)
            if held >= size or block.first - run[0].first >= _MAX_RECORDS:
                yield run
                run, held = [], 0
        if run:
            yield run

    def _blocks(self) -> Iterator[Encoded]:
        with self._naming(""):
            listed = iter(self._listed_blocks(self._shard)) if self._shard else None
        stored = container.blocks_with_data(self._file, self.header)
        crc = checksums.crc32c(self._file.read(0, self.header.size)) if listed else 0
        first = 0
        while True:
            with self._naming(f", record {first}"):
                block, data = next(stored, (None, b""))
            if block is None:
                break
            with self._naming(f", records {first} to {first + max(block.examples - 1, 0)}"):
                if listed and next(listed, None) != block._replace(crc32c=checksums.crc32c(data)):
                    raise DamageError("a block fails its checksum")
                encoded = Encoded(first, *container.records_of(data, self.header))
            if listed:
                crc = checksums.extend_crc32c(crc, data)
            if encoded.records or encoded.data:
                yield encoded
            first += block.examples
        if self._shard and checksums.as_hex(crc) != self._shard.crc32c:
            raise DatasetError(f"{self._path}: its header is damaged: the file fails its checksum")

    def _listed_blocks(self, shard: Shard) -> list[Block]:
        if not shard.index:
            raise DamageError("the manifest lists no index for it")
        path = storage.join(self._path.rpartition("/")[0], shard.index.name)
        try:
            text = storage.read(path)
        except FileNotFoundError as error:
            raise DatasetError(f"{path} is missing") from error
        if checksums.as_hex(checksums.crc32c(text)) != shard.index.crc32c:
            raise DatasetError(f"{path} fails its checksum: it is damaged, or another shard's")
        return [Block(*row) for row in index.decode(text, len(Block._fields)).tolist()]

    @contextlib.contextmanager
    def _naming(self, records: str) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            raise DatasetError(f"{self._path}{records}: {error}") from error
        except FileNotFoundError as error:
            raise DatasetError(f"{self._path} is missing") from error
        except IsADirectoryError as error:
            raise DatasetError(f"{self._path} is a folder, not an Avro file") from error
