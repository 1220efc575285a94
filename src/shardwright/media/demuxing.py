"""Opens a video or a recording with FFmpeg's libraries, through PyAV."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import av
from av.container import InputContainer

# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is given this argument,
# which later versions do not take. Python 3.11 has no later version.
_ALLOW_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)


def open_container(
    file: BinaryIO, demuxer: str, options: Mapping[str, str] | None = None
) -> InputContainer:
    """Opens a file for reading, whatever the encoding of its tags.

    Args:
        file: The encoded file.
        demuxer: FFmpeg's name for the container. Left to choose, FFmpeg would also accept a
            playlist, and open the files that it lists.
        options: FFmpeg's options for the container and its streams.
    """
    return av.open(file, "r", demuxer, dict(options or {}), **_ALLOW_ANY_TAGS)
