"""Turns decoded frames into arrays: pictures as a player shows them, and depth as its values."""

import re

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.image.kinds import check_size
from shardwright.media.video import color

_DEEP_GRAY = re.compile(r"gray(9|10|12|14|16)[lb]e")
_OTHER_DEEP_GRAY = re.compile(r"(gray|ya)f?(16|32)[lb]e")


def is_deep(frame: av.VideoFrame) -> bool:
    """Whether it is gray of 9 to 16 bits, as a depth map is."""
    return _DEEP_GRAY.fullmatch(frame.format.name) is not None


def check(frame: av.VideoFrame, deep: bool) -> None:
    """Raises BadInputError unless the frame can become pixels of the kind that `deep` says."""
    if not is_deep(frame) and _OTHER_DEEP_GRAY.fullmatch(frame.format.name):
        raise UnsupportedInputError(
            f"unsupported pixel format {frame.format.name}: gray keeps its values only as whole "
            "numbers of up to 16 bits, without alpha"
        )
    if is_deep(frame) != deep:
        raise BadInputError(
            f"it is {'not ' * deep}gray of over 8 bits, such as depth, unlike the first video of "
            "the source; build the two kinds apart"
        )
    if not deep:
        color.check(frame)


def shown_size(
    stream: av.VideoStream, width: int, height: int, short_side: int | None
) -> tuple[int, int]:
    """Returns a frame's width and height with square pixels, and shrunk to `short_side`."""
    # The container's ratio overrides the codec's, which may be known only once a frame is decoded.
    ratio = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    shown_width = width * float(ratio)
    scale = 1.0
    if short_side is not None and min(shown_width, height) > short_side:
        scale = short_side / min(shown_width, height)
    return max(1, round(shown_width * scale)), round(height * scale)


class Converter:
    """Converts the frames of one video.

    The first frame decides the size and the rotation, even if the stream changes its size later.

    Args:
      stream: the stream that the frames come from.
      short_side: shrink larger pictures to this. Depth is never resized.
    """

    def __init__(self, stream: av.VideoStream, short_side: int | None = None) -> None:
        self._stream = stream
        self._short_side = short_side
        self._scaler = VideoReformatter()
        self._size: tuple[int, int] | None = None
        self._is_deep = False
        self._transposes, self._steps = False, (1, 1)

    def pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns uint8 of [height, width, 3], or for depth uint16 of [height, width, 1].

        The array need not be contiguous.
        """
        width, height = self._size or self._inspect(frame)
        is_resized = (frame.width, frame.height) != (width, height)
        if is_deep(frame) != self._is_deep or (self._is_deep and is_resized):
            raise UnsupportedInputError("its depth frames change their size or format part way")
        check(frame, self._is_deep)
        if self._is_deep:
            pixels = _values(frame)
        else:
            pixels = color.to_rgb(frame, width, height, self._scaler)
        down, across = self._steps
        return (pixels.swapaxes(0, 1) if self._transposes else pixels)[::down, ::across]

    def _inspect(self, frame: av.VideoFrame) -> tuple[int, int]:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix:
            # The matrix shows the pixel (x, y) at (a x + c y, b x + d y).
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
            self._transposes = abs(b) + abs(c) > abs(a) + abs(d)
            down, across = (b, c) if self._transposes else (d, a)
            self._steps = -1 if down < 0 else 1, -1 if across < 0 else 1
        self._is_deep = is_deep(frame)
        if self._is_deep:
            self._size = frame.width, frame.height
        else:
            self._size = shown_size(self._stream, frame.width, frame.height, self._short_side)
        check_size(*self._size)
        return self._size


def _values(frame: av.VideoFrame) -> np.ndarray:
    """Reads the plane itself, since FFmpeg's scaler would stretch 12 bits to 16."""
    plane = frame.planes[0]
    stored = np.frombuffer(memoryview(plane), ">u2" if frame.format.is_big_endian else "<u2")
    rows = stored.reshape(frame.height, -1)
    if plane.line_size < 0:  # The rows are stored from the bottom up.
        rows = rows[::-1]
    return rows[:, : frame.width, None].astype(np.uint16)
