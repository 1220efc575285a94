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
    "mpg": ("mpeg", "mpeg2video", {"g": "8", "bf": "2", "qmax": "2"}),
    "m2v": ("mpeg2video", "mpeg2video", {"g": "8", "bf": "2", "qmax": "2"}),
    "ts": ("mpegts", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
    "m2ts": ("mpegts", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
    "wmv": ("asf", "wmv2", {"g": "8", "qmax": "2"}),
    "asf": ("asf", "mpeg4", {"g": "8", "bf": "2", "qmax": "2"}),
    "flv": ("flv", "libx264", {"crf": "12", "x264-params": "keyint=8:b-adapt=0:scenecut=0"}),
    "ogv": ("ogg", "libvpx", {"g": "8", "qmin": "2", "qmax": "8", "b": "1M"}),
    "3gp": ("3gp", "mpeg4", {"g": "8", "qmax": "2"}),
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
    if kind == "m2ts":
        muxing["mpegts_m2ts_mode"] = "1"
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


def lossless(frames, pixel_format, container="matroska", codec="ffv1", options=None, **tags):
    """Each frame is a list of planes, which are stored as they are. `tags` are the encoder's."""
    height, width = frames[0][0].shape
    out = io.BytesIO()
    with av.open(out, "w", container) as file:
        stream = file.add_stream(codec, 10, options, width=width, height=height)
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number, planes in enumerate(frames):
            frame = av.VideoFrame(width, height, pixel_format)
            for plane, values in zip(frame.planes, planes, strict=True):
                np.frombuffer(plane, values.dtype).reshape(height, -1)[:, :width] = values
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return out.getvalue()
