"""The codec of features that hold a video file."""

import io

import numpy as np

from shardwright.media.base import Codec, MediaOptions, Prepared
from shardwright.media.video import decode, pixels


class VideoCodec(Codec):
    MEASURES = ("width", "height", "milliseconds")

    def prepare(self, data: bytes, options: MediaOptions) -> Prepared:
        if options.check == "full":
            decode.count_frames(data)
        else:
            self.measure(data)
        return data, None

    def decode(self, data: bytes) -> np.ndarray:
        """Returns uint8 of [frames, height, width, 3], or for depth uint16 with one channel."""
        with decode.open_stream(io.BytesIO(data)) as stream:
            return np.stack(list(map(pixels.Converter(stream).pixels, decode.frames(stream))))

    def measure(self, data: bytes) -> tuple[tuple[int, ...], None]:
        """The size is the coded one, and the length is 0 if the file states none."""
        with decode.open_stream(io.BytesIO(data)) as stream:
            coded = stream.codec_context
            return (coded.width, coded.height, round(1000 * decode.seconds(stream))), None
