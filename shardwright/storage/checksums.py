"""CRC32C, which TFRecord and GCS also use, and SHA-256 digests of descriptions."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import google_crc32c

TAIL_SIZE = 8

crc32c = google_crc32c.value
extend_crc32c = google_crc32c.extend


def as_hex(crc: int) -> str:
    return f"{crc:08x}"


def digest(description: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


class ChecksumWriter:
    """Passes bytes on to `write`, keeping their count, their checksum and the last few."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self.size = 0
        self.crc = 0
        self.tail = b""

    def write(self, data: bytes) -> None:
        self._write(data)
        self.size += len(data)
        self.crc = extend_crc32c(self.crc, data)
        self.tail = (self.tail + data[-TAIL_SIZE:])[-TAIL_SIZE:]
