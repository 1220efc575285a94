"""Decodes a video file from start to end, one frame at a time."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, NamedTuple, cast

import av
from av.container import InputContainer

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.demuxing import open_container
from shardwright.media.image.kinds import check_size
from shardwright.media.video import kinds

_NO_PROBE = {"probesize": "32", "skip_frame": "all"}
_DEFAULT_RATE = Fraction(25)
_TIME_TOLERANCE = Fraction(1, 1000)  # Matroska rounds times to milliseconds.
# A recording of one of these may begin at any byte, and its clock may jump.
_BROADCASTS = ("mpeg", "mpegts")
_CLOCK_JUMP_SECONDS = 10
# Where two transport streams were joined, FFmpeg marks a packet as damaged, up to this many before
# the keyframe that starts the second.
_JOINT_PACKETS = 2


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
    with _open(file, kind, _NO_PROBE if kind == "MP4" and not probe else {}) as container:
        stream = _main_stream(container)
        if not stream:
            hint = "; audio_folder reads its sound" if container.streams.audio else ""
            raise BadInputError(f"the {kind} file has no video stream{hint}")
        if not stream.codec_context:
            raise UnsupportedInputError(
                f"the {kind} file has a video codec that PyAV cannot decode"
            )
        coded = stream.codec_context
        if coded.width or coded.height:
            check_size(coded.width, coded.height)
        stream.codec_context.thread_count = 1  # The callers run a video on each thread.
        yield stream


def has_only_sound(file: BinaryIO) -> bool:
    """Whether a container that could hold video has audio and no video."""
    with _open(file, kinds.identify(file), {}) as container:
        has_video = _main_stream(container) is not None
        if not (has_video or container.streams.audio):
            raise BadInputError("it has neither sound nor video")
        return not has_video


@contextlib.contextmanager
def _open(file: BinaryIO, kind: str, options: dict[str, str]) -> Iterator[InputContainer]:
    file.seek(0)
    try:
        with open_container(file, kinds.DEMUXERS[kind], options) as container:
            yield container
    except MemoryError:  # PyAV's is also an FFmpegError, but the file may be valid.
        raise
    except av.FFmpegError as error:
        raise BadInputError(f"truncated or corrupt {kind}: {error.strerror}") from error


def _main_stream(container: InputContainer) -> av.VideoStream | None:
    stream = container.streams.best("video")
    is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
    return stream if isinstance(stream, av.VideoStream) and not is_cover else None


def packets(stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yields the packets that hold a frame. Theora has empty ones, which prolong the last frame."""
    found = (packet for packet in _container(stream).demux(stream) if packet.size)
    if stream.container.format.name in _BROADCASTS:
        return itertools.dropwhile(lambda packet: not packet.is_keyframe, found)
    return found


def seconds(stream: av.VideoStream) -> float:
    """Returns the length that the file states, or 0."""
    return max(0, _container(stream).duration or 0) / av.time_base


def _container(stream: av.VideoStream) -> InputContainer:
    return cast(InputContainer, stream.container)


def frames(stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yields every frame in display order. Damage that the decoder would conceal is an error."""
    patience = _JOINT_PACKETS if stream.container.format.name == "mpegts" else 0
    count, marked = 0, math.inf
    # The final None flushes the decoder.
    for number, packet in enumerate(itertools.chain(packets(stream), [None])):
        if packet and packet.is_keyframe:
            marked = math.inf
        if packet and packet.is_corrupt:
            marked = min(marked, number)
        is_damaged = number - marked >= (patience if packet else 0)
        decoded = stream.decode(packet)
        if is_damaged or any(frame.is_corrupt for frame in decoded):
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
    longest = _CLOCK_JUMP_SECONDS if stream.container.format.name in _BROADCASTS else math.inf
    decoded = frames(stream)
    last, now = next(decoded), Fraction(0)
    for frame in decoded:
        ticks = 0 if frame.pts is None or last.pts is None else frame.pts - last.pts
        now += ticks * unit if unit and 0 < ticks * unit <= longest else period
        yield last, now
        last = frame
    yield last, now + (last.duration * unit if unit and last.duration > 0 else period)
