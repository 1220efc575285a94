"""Makes video files in which each frame shows its own number."""

import io
from fractions import Fraction

import av
import numpy as np

# Each has keyframes 8 apart and, where the codec has them, B-frames.
KINDS = {
    "mp4": ("mp4", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
    "mov": ("mov", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:open-gop=1"}),
    "mkv": ("matroska", "mpeg4", {"g": "8", "bf": "2", "qmax": "2"}),
    "webm": ("webm", "libvpx", {"g": "8", "qmin": "2", "qmax": "8", "b": "1M"}),
    "avi": ("avi", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
}
_STEP = 5


def picture(number, size=(64, 48)):
    """Gray of a level that gives the number, with a red top left and a blue bottom left."""
    width, height = size
    pixels = np.full((height, width, 3), 20 + _STEP * number, np.uint8)
    pixels[: height // 4, : width // 4] = 255, 0, 0
    pixels[-height // 4 :, : width // 4] = 0, 0, 255
    return pixels


def number_of(pixels):
    return round((np.median(pixels) - 20) / _STEP)


def movie(count, kind="mp4", rate=10, *, size=(64, 48), times=None, turn=None, **muxing):
    """`times` count periods of `rate`. `turn` is the arguments of `set_display_rotation`."""
    container, codec, options = KINDS[kind]
    out = io.BytesIO()
    with av.open(out, "w", container, container_options=muxing) as file:
        stream = file.add_stream(codec, rate, options, width=size[0], height=size[1])
        stream.codec_context.thread_count = 1
        if turn:
            stream.set_display_rotation(*turn)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number, size), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return out.getvalue()
