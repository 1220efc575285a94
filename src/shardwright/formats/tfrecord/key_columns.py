"""Gathers the values of each key from many `tf.train.Example` records, in C."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.formats.serialized import Serialized, fast_path

# These are the numbers that native/example.h uses.
_LISTS = {"bytes_list": 1, "float_list": 2, "int64_list": 3}
_UNWANTED = 4
_OUTPUTS_PER_KEY = 4


class KeyColumn(NamedTuple):
    """One key of many records."""

    present: np.ndarray  # Whether each record has the key.
    offsets: np.ndarray  # Each record's part of the values.
    data: bytes  # A buffer of the values: int64, float32, or byte strings one after another.
    ends: np.ndarray  # Each byte string's part of the data.


class KeyReader:
    """Takes each wanted key with the name of its list, and the other keys that may occur."""

    def __init__(self, wanted: Sequence[tuple[str, str]], others: Iterable[str]) -> None:
        self._count = len(wanted)
        self._keys = (
            *((key.encode(), _LISTS[name]) for key, name in wanted),
            *((key.encode(), _UNWANTED) for key in sorted(set(others) - dict(wanted).keys())),
        )

    def read(self, records: Serialized) -> list[KeyColumn] | None:
        """Returns None if a record is damaged or unusual, or has another key or kind of list."""
        outputs = fast_path.example_columns(self._keys, *records)
        if outputs is None:
            return None
        columns = []
        for start in range(0, _OUTPUTS_PER_KEY * self._count, _OUTPUTS_PER_KEY):
            present, offsets, data, ends = outputs[start : start + _OUTPUTS_PER_KEY]
            columns.append(
                KeyColumn(
                    present=np.frombuffer(present, bool),
                    offsets=np.frombuffer(offsets, np.int64),
                    data=data,
                    ends=np.frombuffer(ends, np.int64),
                )
            )
        return columns
