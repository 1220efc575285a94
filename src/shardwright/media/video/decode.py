"""Decodes a video file from start to end, one frame at a time, into upright RGB pixels."""

import contextlib
import io
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.demuxing import open_container
from shardwright.media.image.kinds import check_size
from shardwright.media.video import kinds

_DEMUXERS = {"MP4": "mov", "Matroska": "matroska", "AVI": "avi"}
_NO_PROBE = {"probesize": "32", "skip_frame": "all"}
_DEFAULT_RATE = Fraction(25)
_TIME_TOLERANCE = Fraction(1, 1000)  # Matroska rounds times to milliseconds.


class Shown(NamedTuple):
    number: int  # Its position among the file's frames.
    frame: av.VideoFrame
    times: int  # How many frames it is at the chosen frame rate.


@contextlib.contextmanager
def open_stream(file: BinaryIO, probe: bool = True) -> Iterator[av.VideoStream]:
    """Yields the main video stream. In the block, FFmpeg's errors become BadInputError.

    Without `probe`, FFmpeg relies on an MP4's header, and does not decode a frame to learn more.
    """
    kind = kinds.identify(file)
    kinds.check_complete(file, kind)
    file.seek(0)
    options = _NO_PROBE if kind == "MP4" and not probe else {}
    try:
        with open_container(file, _DEMUXERS[kind], options) as container:
            stream = container.streams.best("video")
            is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
            if not isinstance(stream, av.VideoStream) or is_cover:
                raise BadInputError(f"the {kind} file has no video stream")
            if not stream.codec_context:
                raise UnsupportedInputError(
                    f"the {kind} file has a video codec that PyAV cannot decode"
                )
            if stream.width or stream.height:
                check_size(stream.width, stream.height)
            stream.codec_context.thread_count = 1  # The callers run a video on each thread.
            yield stream
    except MemoryError:  # PyAV's is also an FFmpegError, but the file may be valid.
        raise
    except av.FFmpegError as error:
        raise BadInputError(f"truncated or corrupt {kind}: {error.strerror}") from error


def packets(stream: av.VideoStream) -> Iterator[av.Packet]:
    """The last packet is empty, and flushes the decoder."""
    return _container(stream).demux(stream)


def seconds(stream: av.VideoStream) -> float:
    """Returns the length that the file states, or 0."""
    return max(0, _container(stream).duration or 0) / av.time_base


def _container(stream: av.VideoStream) -> InputContainer:
    return cast(InputContainer, stream.container)


def frames(stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yields every frame in display order. Damage that the decoder would conceal is an error."""
    count = 0
    for packet in packets(stream):
        decoded = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in decoded):
            raise BadInputError(f"truncated or corrupt video: it has errors near frame {count}")
        count += len(decoded)
        yield from decoded
    if not count:
        raise BadInputError("none of its frames decodes")


def count_frames(data: bytes) -> int:
    """Decodes every frame, so it also checks the file."""
    with open_stream(io.BytesIO(data)) as stream:
        return sum(1 for _ in frames(stream))


def frame_rate(stream: av.VideoStream) -> Fraction:
    return stream.guessed_rate or stream.average_rate or _DEFAULT_RATE


def has_display_times(stream: av.VideoStream) -> bool:
    """AVI stores only the order of decoding, which B-frames make differ from that of display."""
    return not (stream.container.format.name == "avi" and stream.codec_context.has_b_frames)


def at_rate(stream: av.VideoStream, rate: float | None) -> Iterator[Shown]:
    """Yields the frames that are on show at each multiple of 1 / `rate` seconds, or else all."""
    if rate is None:
        yield from (Shown(number, frame, 1) for number, frame in enumerate(frames(stream)))
        return
    done = 0
    for number, (frame, end) in enumerate(_with_end_times(stream)):
        due = max(1, math.ceil((end - _TIME_TOLERANCE) * Fraction(rate)))
        if due > done:
            yield Shown(number, frame, due - done)
            done = due


def _with_end_times(stream: av.VideoStream) -> Iterator[tuple[av.VideoFrame, Fraction]]:
    """Yields each frame with the seconds from the video's start until the next one replaces it."""
    period = 1 / frame_rate(stream)
    unit = stream.time_base if has_display_times(stream) else None
    decoded = frames(stream)
    last, now = next(decoded), Fraction(0)
    for frame in decoded:
        ticks = 0 if frame.pts is None or last.pts is None else frame.pts - last.pts
        now += ticks * unit if unit and ticks > 0 else period
        yield last, now
        last = frame
    yield last, now + (last.duration * unit if unit and last.duration > 0 else period)


class Upright:
    """Converts one video's frames to RGB, as a player shows them.

    The first frame decides the size and the rotation, even if the stream changes its size later.
    """

    def __init__(self, short_side: int | None = None) -> None:
        self._short_side = short_side
        self._reformatter = VideoReformatter()
        self._size: tuple[int, int] | None = None
        self._transposes, self._steps = False, (1, 1)

    def pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns uint8 of [height, width, 3], which need not be contiguous."""
        width, height = self._size or self._inspect(frame)
        rgb = self._reformatter.reformat(
            frame, width, height, "rgb24", interpolation="BICUBIC", threads=1
        ).to_ndarray()
        down, across = self._steps
        return (rgb.swapaxes(0, 1) if self._transposes else rgb)[::down, ::across]

    def _inspect(self, frame: av.VideoFrame) -> tuple[int, int]:
        if matrix := frame.side_data.get("DISPLAYMATRIX"):
            # The matrix shows the pixel (x, y) at (a x + c y, b x + d y).
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
            self._transposes = abs(b) + abs(c) > abs(a) + abs(d)
            down, across = (b, c) if self._transposes else (d, a)
            self._steps = -1 if down < 0 else 1, -1 if across < 0 else 1
        self._size = shrunk(frame.width, frame.height, self._short_side)
        return self._size


def shrunk(width: int, height: int, short_side: int | None) -> tuple[int, int]:
    if short_side is None or min(width, height) <= short_side:
        return width, height
    scale = short_side / min(width, height)
    return round(width * scale), round(height * scale)
