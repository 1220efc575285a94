"""TODO"""

import re
from collections.abc import Collection

from shardwright import concurrency
from shardwright.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Reads a size such as `128MB`. Units are binary, as in TFDS: 1 MB is 2**20 bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it like 128MB, 1GB or 500KB")
    number, unit = match.groups()
    return int(float(number) * 1024 ** ("kmgt".index(unit.lower()) + 1 if unit else 0))


def worker_count(workers: int | None) -> int:
    """What a user's `workers` comes to: by default, one for each core."""
    workers = concurrency.core_count() if workers is None else workers
    check_int("workers", workers)
    return workers


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_int(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not (isinstance(value, int) and whole and least <= value <= (most or value)):
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise UsageError(f"{name} must be a whole number {limits}; got {value!r}")
