"""Defines what is on disk: shard formats, export formats, the manifest and TFDS's metadata.

A format's module loads on first use, so that `--help` stays quick.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright.formats.base import Block, DamageError, Format

if TYPE_CHECKING:
    from shardwright.schema.field import Field

__all__ = ["BY_CHUNK", "NAMES", "Block", "DamageError", "Format", "can_read", "codecs", "create"]

# The compression of stock TFDS's ArrayRecord, in which each chunk names its codec. It is only read.
BY_CHUNK = "by chunk"

# The class for each format and compression.
_CLASSES = {
    "tfrecord": {"none": "tfrecord.shard.TFRecord", "gzip": "tfrecord.shard.GzipTFRecord"},
    "avro": dict.fromkeys(("none", "deflate", "snappy", "zstandard"), "avro.shard.Avro"),
    "array_record": dict.fromkeys(("none", BY_CHUNK), "array_record.ArrayRecord"),
}

NAMES = tuple(_CLASSES)


def codecs(name: str) -> tuple[str, ...]:
    """Returns the compressions in which a format is written."""
    return tuple(codec for codec in _CLASSES[name] if codec != BY_CHUNK)


def can_read(name: str, compression: str) -> bool:
    return compression in _CLASSES[name]


def create(
    name: str, compression: str, fields: Sequence[Field], wanted: Sequence[Field] | None = None
) -> Format:
    """Returns a shard format. If `wanted` is given, it reads only those fields."""
    module, class_name = _CLASSES[name][compression].rsplit(".", 1)
    format_class = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    return format_class(fields, compression, wanted or fields)
