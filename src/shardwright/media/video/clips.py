"""Decodes a few frames of a stored video file, starting from the keyframe before them."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import av
import numpy as np

from shardwright.media.video import decode, pixels

Result = TypeVar("Result")
# It takes the number of frames in the video, and returns the numbers of those to decode.
Chooser = Callable[[int], Sequence[int]]
# In other containers a packet may hold half a frame, or have a time that FFmpeg has only guessed.
_TIMED_CONTAINERS = ("mov", "matroska", "avi", "flv")


def read_frames(
    data: bytes, choose: Chooser, convert: Callable[[np.ndarray], Result]
) -> tuple[Sequence[int], list[Result]]:
    """Returns the chosen numbers, and what `convert` makes of each of those frames' pixels."""
    with decode.open_stream(io.BytesIO(data), probe=False) as stream:
        packets = list(decode.packets(stream))
        found = _from_keyframe(stream, packets, choose, convert)
        if found:
            return found
    # A packet is almost always a frame, so counting the frames rarely takes a pass of its own.
    for count in (lambda: len(packets), lambda: decode.count_frames(data)):
        numbers = choose(count())
        with decode.open_stream(io.BytesIO(data)) as stream:
            converted = _convert(stream, enumerate(decode.frames(stream)), set(numbers), convert)
        if len(converted) == len(set(numbers)):
            break
    return numbers, [converted[number] for number in numbers]


def _from_keyframe(
    stream: av.VideoStream,
    packets: Sequence[Any],
    choose: Chooser,
    convert: Callable[[np.ndarray], Result],
) -> tuple[Sequence[int], list[Result]] | None:
    """Numbers the frames by their packets' times. Returns None where those cannot be trusted."""
    if stream.container.format.name.split(",")[0] not in _TIMED_CONTAINERS:
        return None
    if not (packets and packets[0].is_keyframe and decode.has_display_times(stream)):
        return None
    if len({packet.pts for packet in packets} - {None}) < len(packets):
        return None
    # An MP4 that was cut between keyframes keeps packets that are decoded but never shown.
    times = sorted(packet.pts for packet in packets if not packet.is_discard)
    if not times or times[0] < packets[0].pts:
        return None
    numbers = choose(len(times))
    wanted, first = {times[number] for number in numbers}, times[min(numbers)]
    start = max(n for n, packet in enumerate(packets) if packet.is_keyframe and packet.pts <= first)
    stop = max(n for n, packet in enumerate(packets) if packet.pts in wanted) + 1
    frames = _decode_wanted(stream, packets[start:stop], wanted)
    converted = _convert(stream, frames, wanted, convert)
    if len(converted) < len(wanted):
        return None
    return numbers, [converted[times[number]] for number in numbers]


def _decode_wanted(
    stream: av.VideoStream, packets: Sequence[av.Packet], wanted: set[int]
) -> Iterable[tuple[int | None, av.VideoFrame]]:
    decoder: Any = stream.codec_context
    # Only in H.264 is a frame that is marked as not referenced sure to be so.
    otherwise = "NONREF" if decoder.name == "h264" else "DEFAULT"
    for packet in (*packets, None):
        decoder.skip_frame = otherwise if packet and packet.pts not in wanted else "DEFAULT"
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                return
            yield frame.pts, frame


def _convert(
    stream: av.VideoStream,
    frames: Iterable[tuple[int | None, av.VideoFrame]],
    wanted: set[int],
    convert: Callable[[np.ndarray], Result],
) -> dict[int | None, Result]:
    converter = pixels.Converter(stream)
    converted: dict[int | None, Result] = {}
    for key, frame in frames:
        if key in wanted:
            converted[key] = convert(converter.pixels(frame))
            if len(converted) == len(wanted):
                break
    return converted
