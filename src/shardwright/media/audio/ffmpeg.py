"""Checks and decodes the recordings that libsndfile cannot, with FFmpeg's libraries through PyAV.

MP3 stays with libsndfile. FFmpeg gives it slightly different samples, and accepts a truncated one.
"""

import io
from collections.abc import Iterator

import av
import numpy as np
import xxhash

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.audio import completeness, kinds, mp3
from shardwright.media.demuxing import open_container

_DEMUXERS = {
    "M4A": "mp4",
    "WEBM": "webm",
    "AAC": "aac",
    "WMA": "asf",
    "AVI": "avi",
    "FLV": "flv",
    "MPEG": "mpeg",
    "TS": "mpegts",
    "FLAC": "flac",
    "OGG": "ogg",
    "WAV": "wav",
    "AU": "au",
    "MP1": "mp3",
    "MP2": "mp3",
}
_SLACK_SECONDS = 0.25  # A stated duration may include the encoder's delay and padding.
_MAX_REMEMBERED = 1024

# A build asks for a file's length three times, and only decoding tells it.
_lengths: dict[int, tuple[int, int, int]] = {}


def describe(data: bytes, max_samples: int) -> tuple[int, int, int]:
    """Decodes the file, and returns its sample rate, its number of channels and its length."""
    key = xxhash.xxh3_128_intdigest(data)
    if not (found := _lengths.get(key)):
        length = 0
        for frame in _frames(data):
            length += frame.samples
            found = frame.sample_rate, frame.layout.nb_channels, length
            if length * found[1] > max_samples:
                raise UnsupportedInputError(f"it has over {max_samples:,} samples; split it")
        assert found, "a file with no frames is rejected"
        if len(_lengths) >= _MAX_REMEMBERED:
            _lengths.clear()
        _lengths[key] = found
    return found


def decode(data: bytes) -> np.ndarray:
    """Returns float32, as [samples] for one channel and else as [samples, channels]."""
    samples = np.concatenate(list(map(_as_floats, _frames(data))))
    return samples[:, 0] if samples.shape[1] == 1 else samples


def _as_floats(frame: av.AudioFrame) -> np.ndarray:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return np.ascontiguousarray(values, np.float32)
    full_scale = np.float32(2 ** (8 * values.itemsize - 1))
    return np.ascontiguousarray(values, np.float32) / full_scale - (values.dtype.kind == "u")


def _frames(data: bytes) -> Iterator[av.AudioFrame]:
    kind, data = kinds.unwrap(data)
    completeness.check_container(data, kind)
    if kind in ("MP1", "MP2"):  # FFmpeg would take a tag at the end for a damaged frame.
        data = data[: mp3.walk(data).end]
    try:
        with open_container(io.BytesIO(data), _DEMUXERS[kind]) as file:
            yield from _decode_stream(file, kind)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        if isinstance(error, av.error.PatchWelcomeError | av.error.DecoderNotFoundError):
            raise UnsupportedInputError(f"unsupported {kind}: {error.strerror}") from error
        raise BadInputError(f"truncated or corrupt {kind}: {error.strerror}") from error


def _decode_stream(file: av.container.InputContainer, kind: str) -> Iterator[av.AudioFrame]:
    if len(file.streams.audio) != 1:
        count = len(file.streams.audio)
        raise UnsupportedInputError(f"unsupported {kind}: it has {count} audio tracks, not one")
    stream = file.streams.audio[0]
    if not stream.codec_context:
        raise UnsupportedInputError(f"unsupported {kind}: FFmpeg has no decoder for its audio")
    stream.codec_context.options = {"err_detect": "crccheck+explode"}
    stream.codec_context.thread_count = 1  # A threaded decoder can lose an error.
    forms, length = set(), 0
    for packet in file.demux(stream):
        # A WAV of unknown length ends in a short packet. One of known length has been checked.
        if packet.is_corrupt and kind != "WAV":
            raise BadInputError(f"truncated {kind}")
        for frame in packet.decode():
            forms.add((frame.sample_rate, frame.layout.nb_channels))
            if len(forms) > 1:
                raise UnsupportedInputError(
                    f"the {kind} changes its sample rate or channels part way; encode it again"
                )
            length += frame.samples
            yield frame
    if not length:
        raise BadInputError(f"the {kind} file has no samples")
    seconds, stated = length / min(forms)[0], 0.0
    if kind == "WEBM" and len(file.streams) == 1:
        stated = (file.duration or 0) / av.time_base - _SLACK_SECONDS
    elif kind in ("M4A", "FLAC"):  # FFmpeg only estimates the duration of the other kinds.
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        stated -= _SLACK_SECONDS if kind == "M4A" else 1e-7
    if seconds < stated:
        raise BadInputError(f"truncated or corrupt {kind}: only {seconds:g} s of it decode")
