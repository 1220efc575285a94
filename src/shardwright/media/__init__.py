"""Checks, converts, decodes and measures media. Each kind of media has one `Codec`."""

import importlib
from typing import Any

from shardwright.media.base import Codec, MediaOptions

__all__ = ["KINDS", "Codec", "MediaOptions", "create_codec"]

# A codec's module loads on first use, since libsndfile and Pillow are slow to import.
_CODECS = {
    "image": "image.codec.ImageCodec",
    "audio": "audio.codec.AudioCodec",
    "video": "video.codec.VideoCodec",
}

KINDS = tuple(_CODECS)


def create_codec(kind: str, *feature: Any) -> Codec:
    """Returns the codec for a kind of media. `feature` is the arguments of `Codec`."""
    module, class_name = _CODECS[kind].rsplit(".", 1)
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(*feature)
