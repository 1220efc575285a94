"""The settings of a build. The manifest records those that decide a dataset's bytes."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from shardwright import formats, parallel, splitting
from shardwright.errors import UsageError

CHECKS = ("full", "header")
ERROR_POLICIES = ("fail", "skip")

# Large enough that opening a shard costs little, small enough that a retry loses little.
DEFAULT_SHARD_SIZE = 128 << 20

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """See docs/commands.md: each field has a `build` option of the same name."""

    format: str = "tfrecord"
    compression: str = "none"
    num_shards: int | None = None
    shard_size: int = DEFAULT_SHARD_SIZE
    max_examples_per_split: int | None = None
    split_fractions: str | None = None
    check: str = "full"
    on_error: str = "fail"
    short_side: int | None = None
    quality: int | None = None
    keep_orientation: bool = False
    restart_markers: bool = False
    # These two decide only whether a build succeeds.
    max_skipped: float | None = None
    item_timeout: float = 600

    def __post_init__(self) -> None:
        require_choice("format", self.format, formats.NAMES)
        if self.compression in (None, "null"):  # "null" is Avro's name for it.
            object.__setattr__(self, "compression", "none")
        if isinstance(self.shard_size, str):
            object.__setattr__(self, "shard_size", parse_size(self.shard_size))
        if self.split_fractions is not None:
            object.__setattr__(self, "split_fractions", splitting.as_text(self.split_fractions))
        require_choice(
            f"compression for {self.format}", self.compression, formats.codecs(self.format)
        )
        require_choice("check", self.check, CHECKS)
        require_choice("on_error", self.on_error, ERROR_POLICIES)
        require_whole("shard_size", self.shard_size)
        for name in ("num_shards", "max_examples_per_split", "short_side"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name))
        if self.quality is not None:
            require_whole("quality", self.quality, most=100)
        if self.max_skipped is not None:
            object.__setattr__(self, "max_skipped", _parse_share(self.max_skipped))
            if self.on_error != "skip":
                raise UsageError("max_skipped is a limit for on_error skip")
        if not (isinstance(self.item_timeout, int | float) and self.item_timeout > 0):
            raise UsageError(f"item_timeout must be more than 0; got {self.item_timeout!r}")

    def recorded(self) -> dict[str, Any]:
        """What the manifest keeps."""
        return {k: v for k, v in vars(self).items() if k not in ("max_skipped", "item_timeout")}


def _parse_share(given: str | float) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)(%?)", str(given).strip())
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise UsageError(f"max_skipped must be a share, such as 0.01 or 1%; got {given!r}")
    return share


def parse_size(text: str) -> int:
    """Reads a size such as `128MB`. Units are binary, as in TFDS: 1 MB is 2**20 bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it like 128MB, 1GB or 500KB")
    number, unit = match.groups()
    return int(float(number) * 1024 ** ("kmgt".index(unit.lower()) + 1 if unit else 0))


def worker_count(workers: int | None) -> int:
    """What a user's `workers` comes to: by default, one for each core."""
    workers = parallel.core_count() if workers is None else workers
    require_whole("workers", workers)
    return workers


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_whole(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not (isinstance(value, int) and whole and least <= value <= (most or value)):
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise UsageError(f"{name} must be a whole number {limits}; got {value!r}")
