"""Index files, which are ASCII with one line of integers for each record or block."""

from collections.abc import Iterable, Sequence

import numpy as np

from shardwright.formats.base import DamageError
from shardwright.formats.serialized import fast_path


def encode(rows: Iterable[tuple[int, ...]]) -> bytes:
    text = bytearray()
    line = b""
    for row in rows:
        line = line or b" ".join([b"%d"] * len(row)) + b"\n"
        text += line % row
    return bytes(text)


def encode_columns(columns: Sequence[np.ndarray]) -> bytes:
    """Does what `encode` does, given a 64-bit array for each place in a line."""
    from shardwright.formats import row_writers  # Late: it needs pyarrow.

    if row_writers.native:
        return bytes(row_writers.lines(columns))
    return encode(zip(*(column.tolist() for column in columns), strict=True))


def decode(index: bytes | None, columns: int) -> np.ndarray:
    if index is None:
        raise DamageError("the manifest lists no index for it")
    parsed = fast_path.index_numbers(index) if fast_path else None
    try:
        numbers = (
            np.frombuffer(parsed[0], np.int64) if parsed else np.array(index.split(), np.int64)
        )
        return numbers.reshape(-1, columns)
    except (ValueError, OverflowError) as error:
        raise DamageError(f"its index is not lines of {columns} numbers") from error


def record_blocks(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the blocks of a shard in which each record is a block with its own checksum."""
    return np.column_stack([offsets, sizes, np.ones_like(sizes), np.zeros_like(sizes)])
