"""The settings of a build. The manifest records those that decide a dataset's bytes."""

import dataclasses
import re
from typing import Any

from shardwright import formats, splits
from shardwright.errors import UsageError
from shardwright.options import check_choice, check_int, parse_size

CHECKS = ("full", "header")
ERROR_POLICIES = ("fail", "skip")

# Large enough that opening a shard costs little, small enough that a retry loses little.
DEFAULT_SHARD_SIZE = 128 << 20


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
        check_choice("format", self.format, formats.NAMES)
        if self.compression in (None, "null"):  # "null" is Avro's name for it.
            object.__setattr__(self, "compression", "none")
        if isinstance(self.shard_size, str):
            object.__setattr__(self, "shard_size", parse_size(self.shard_size))
        if self.split_fractions is not None:
            object.__setattr__(self, "split_fractions", splits.as_text(self.split_fractions))
        check_choice(
            f"compression for {self.format}", self.compression, formats.codecs(self.format)
        )
        check_choice("check", self.check, CHECKS)
        check_choice("on_error", self.on_error, ERROR_POLICIES)
        check_int("shard_size", self.shard_size)
        for name in ("num_shards", "max_examples_per_split", "short_side"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.quality is not None:
            check_int("quality", self.quality, most=100)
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
