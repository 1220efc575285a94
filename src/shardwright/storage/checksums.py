"""CRC32C checksums, which TFRecord, GCS and S3 also use, and SHA-256 fingerprints."""

import base64
import hashlib
import json
from typing import Any

import google_crc32c

from shardwright.storage.base import OpenFile, WriteBytes

_TAIL_SIZE = 8

crc32c = google_crc32c.value
extend_crc32c = google_crc32c.extend


def as_hex(crc: int) -> str:
    return f"{crc:08x}"


def as_base64(crc: int) -> str:
    """Returns the form that GCS and S3 use."""
    return base64.b64encode(crc.to_bytes(4)).decode()


def from_base64(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))


def digest(description: Any) -> str:
    """Returns the fingerprint of any value that JSON can hold."""
    # The search for cycles takes much of the time, and a cycle is a RecursionError without it.
    text = json.dumps(description, sort_keys=True, check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()


def read_tail(file: OpenFile) -> str:
    """Returns the last few bytes of a file in hex, as a cheap test of its identity."""
    return file.read(max(0, file.size - _TAIL_SIZE), _TAIL_SIZE).hex()


class ChecksumWriter:
    """Forwards bytes to `write`, and records their size, checksum and last few bytes."""

    def __init__(self, write: WriteBytes) -> None:
        self._write = write
        self.size = 0
        self.crc = 0
        self.tail = b""

    def write(self, data: bytes | memoryview) -> None:
        self._write(data)
        self.size += len(data)
        self.crc = extend_crc32c(self.crc, data)
        self.tail = (self.tail + bytes(data[-_TAIL_SIZE:]))[-_TAIL_SIZE:]


def sha256(data: bytes) -> str:
    """Returns a hash that says what it is, so that it cannot be taken for hexadecimal text."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
