"""Counts what this process reads from buckets, for those who ask."""

import contextlib
from collections.abc import Collection, Iterator

_METERS: list["Meter"] = []


class Meter:
    """The requests for some objects. A request that is retried counts once."""

    def __init__(self, paths: Collection[str]) -> None:
        self.paths = frozenset(paths)
        self.sizes: list[int] = []  # Threads can append to a list with no lock.

    @property
    def requests(self) -> int:
        return len(self.sizes)

    @property
    def downloaded(self) -> int:
        return sum(self.sizes)


@contextlib.contextmanager
def counting(paths: Collection[str]) -> Iterator[Meter]:
    """Counts the requests that any thread completes for these objects until the block ends."""
    meter = Meter(paths)
    _METERS.append(meter)
    try:
        yield meter
    finally:
        _METERS.remove(meter)


def record(path: str, size: int = 0) -> None:
    """Notes a request that has downloaded `size` bytes of an object."""
    for meter in tuple(_METERS):
        if path in meter.paths:
            meter.sizes.append(size)
