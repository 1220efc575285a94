"""The settings of a build. The manifest records those that decide a dataset's bytes."""

import dataclasses
import re
from typing import Any

from shardwright import formats
from shardwright.errors import UsageError
from shardwright.media import MediaOptions
from shardwright.schema import splits
from shardwright.util.options import check_choice, check_int, option, parse_size

CHECKS = ("full", "header")
ERROR_POLICIES = ("fail", "skip")

# At this size, opening a shard costs little, and a retry repeats little work.
DEFAULT_SHARD_SIZE = 128 << 20

_NOT_RECORDED = ("turn_upright", "allow_loss", "max_skipped", "item_timeout")

# The headings under which `--help` lists the flags.
OUTPUT, INPUTS, IMAGES = "output", "inputs", "images"
_CODECS = "; ".join(f"{name}: {', '.join(formats.codecs(name))}" for name in formats.NAMES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that every builder takes. Each is also a flag of `shardwright build`."""

    format: str = option(
        "tfrecord",
        "the format of the shards (default: tfrecord)",
        choices=formats.NAMES,
        group=OUTPUT,
    )
    compression: str = option("none", f"{_CODECS} (default: none)", metavar="CODEC", group=OUTPUT)
    num_shards: int | None = option(
        None, "the number of shards in each split", group=OUTPUT, exclusive="sharding"
    )
    shard_size: int = option(
        DEFAULT_SHARD_SIZE,
        "the maximum size of a shard (default: 128MB)",
        metavar="SIZE",
        parse=str,
        group=OUTPUT,
        exclusive="sharding",
    )
    max_examples_per_split: int | None = option(None, "build only a sample", group=INPUTS)
    split_fractions: str | None = option(
        None, "divide train by a stable hash", metavar="train=0.8,test=0.2", group=INPUTS
    )
    check: str = option(
        "full",
        "decode all media, or read only headers (default: full)",
        choices=CHECKS,
        group=INPUTS,
    )
    on_error: str = option(
        "fail",
        "fail at a bad input, or skip and record it (default: fail)",
        choices=ERROR_POLICIES,
        group=INPUTS,
    )
    short_side: int | None = option(
        None, "shrink larger images to this short side", metavar="PIXELS", group=IMAGES
    )
    quality: int | None = option(
        None, "re-encode every image as a JPEG of quality 1 to 100", metavar="Q", group=IMAGES
    )
    keep_orientation: bool = option(
        False, "do not rotate images by their EXIF tag", group=IMAGES, exclusive="orientation"
    )
    restart_markers: bool = option(
        False, "store JPEGs so that a crop decodes only its own blocks", group=IMAGES
    )
    # The rest decide only whether a build succeeds, and not which bytes it stores.
    turn_upright: bool = option(
        False,
        "rotate images by their EXIF tag, whatever other features they have",
        group=IMAGES,
        exclusive="orientation",
    )
    allow_loss: bool = option(
        False, "convert an image even if it loses pages, bands or most of its range", group=IMAGES
    )
    max_skipped: float | None = option(
        None,
        "fail if more than this fraction is skipped, such as 1%",
        metavar="SHARE",
        parse=str,
        group=INPUTS,
    )
    item_timeout: float = option(
        600,
        "the seconds that a worker may be stuck on one input (default: 600)",
        metavar="S",
        group=INPUTS,
    )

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
        if self.turn_upright and self.keep_orientation:
            raise UsageError("turn_upright is the opposite of keep_orientation; give only one")
        if self.max_skipped is not None:
            object.__setattr__(self, "max_skipped", _parse_fraction(self.max_skipped))
            if self.on_error != "skip":
                raise UsageError("max_skipped is a limit for on_error skip")
        if not (isinstance(self.item_timeout, int | float) and self.item_timeout > 0):
            raise UsageError(f"item_timeout must be more than 0; got {self.item_timeout!r}")

    def media_options(self) -> MediaOptions:
        names = (each.name for each in dataclasses.fields(MediaOptions) if hasattr(self, each.name))
        return MediaOptions(**{name: getattr(self, name) for name in names})

    def recorded(self) -> dict[str, Any]:
        """Returns the settings that the manifest records."""
        return {k: v for k, v in vars(self).items() if k not in _NOT_RECORDED}


def _parse_fraction(given: str | float) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)(%?)", str(given).strip())
    if not match or (fraction := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise UsageError(f"max_skipped must be a share, such as 0.01 or 1%; got {given!r}")
    return fraction
