"""Describes, checks, decodes and cuts encoded audio, through libsndfile."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soundfile

from shardwright.errors import BadInputError
from shardwright.media.audio import extent, kinds, mp3

try:
    import shardwright.media.audio._flac_frames as fast_path
except ImportError:  # Not built, or built for another machine: slower, with the same results.
    fast_path = None  # type: ignore[assignment]

MAX_SAMPLES = 1 << 33  # A day of stereo at 48 kHz.
_MAX_CHANNELS = 8  # More, and more than there are samples, is an array the wrong way round.
_BLOCK_SAMPLES = 1 << 18
_UNKNOWN_LENGTH = 1 << 62  # libsndfile gives about the largest number that it can.


class AudioInfo(NamedTuple):
    sample_rate: int
    channels: int
    num_samples: int  # In each channel.


def describe_audio(data: bytes) -> AudioInfo:
    """The true figures. They come from the header, where it has them."""
    with _opened(data, in_bulk=False) as (file, _, length):
        return AudioInfo(file.samplerate, file.channels, length)


def check(data: bytes, full: bool, sample_rate: int | None = None) -> None:
    """Checks that the file is all there and, if `full`, that every sample decodes."""
    is_sound = full and fast_path is not None and fast_path.check(data)
    with _opened(data, in_bulk=full and not is_sound) as (file, kind, length):
        if sample_rate not in (None, file.samplerate):
            raise BadInputError(f"its sample rate is {file.samplerate}, not {sample_rate}")
        if not is_sound:
            extent.check(data, kind, file.extra_info, length, full)
        if length * file.channels > MAX_SAMPLES:
            raise BadInputError(f"it claims {length:,} samples, over the limit; cut it up")
        if not length:
            raise BadInputError(f"the {kind} file has no samples")
        if is_sound:
            file.read(1)  # The decoder objects to a damaged tag only now.
            return
        if full:
            found = _count_samples(file)
        elif file.seekable():
            found = file.seek(length - 1) + len(file.read(1))
        else:
            found = length
        if found != length:
            raise BadInputError(
                f"truncated or corrupt {kind}: {found} of its {length} samples decode"
            )


def decode(data: bytes) -> np.ndarray:
    """float32 in [-1, 1]: [samples] for one channel, else [samples, channels]."""
    with _opened(data) as (file, _, _):
        return file.read(file.frames, dtype="float32")


def encode(samples: np.ndarray, sample_rate: int) -> bytes:
    """Without loss: FLAC for 16-bit integers, and WAV for floats."""
    if samples.ndim not in (1, 2) or samples.shape[1:] > (max(len(samples), _MAX_CHANNELS),):
        raise BadInputError(f"its samples have the shape {samples.shape}, not [samples, channels]")
    if samples.dtype.kind not in "if":  # Unsigned samples are silent at a value that we lack.
        raise BadInputError(f"its samples are {samples.dtype}; give signed integers or floats")
    out = io.BytesIO()
    if samples.dtype.kind == "f":
        subtype = "DOUBLE" if samples.dtype == np.float64 else "FLOAT"
        soundfile.write(out, samples, sample_rate, subtype, format="WAV")
        return _without_time_stamp(out.getvalue())
    if not np.array_equal(narrow := samples.astype(np.int16), samples):
        raise BadInputError("its samples do not fit in 16 bits; give floats, or an encoded file")
    soundfile.write(out, narrow, sample_rate, "PCM_16", format="FLAC")
    return out.getvalue()


def cut(data: bytes, spans: list[tuple[int, int]]) -> Iterator[bytes]:
    """Each (start, stop) of a FLAC file, in samples, as a FLAC file with the very same samples."""
    with _opened(data) as (file, kind, _):
        if file.format != "FLAC":
            raise BadInputError(f"it is {kind}, and only FLAC can be cut into clips")
        for start, stop in spans:
            file.seek(start)
            samples = file.read(stop - start, dtype="int32")
            if len(samples) != stop - start:
                raise BadInputError("truncated FLAC")
            out = io.BytesIO()
            soundfile.write(out, samples, file.samplerate, file.subtype, format="FLAC")
            yield out.getvalue()


@contextlib.contextmanager
def _opened(data: bytes, in_bulk: bool = True) -> Iterator[tuple[soundfile.SoundFile, str, int]]:
    """With its kind, and its number of samples."""
    kind = kinds.identify(data)
    data = data[kinds.after_id3(data) :]  # libsndfile takes one tag for part of a WAV's length.
    try:
        measured = mp3.measure(data) if kind == "MP3" and not mp3.stated_frames(data) else None
        if measured and soundfile.info(io.BytesIO(data)).frames < measured:
            data = mp3.with_stated_length(data)
        with _as_file(data, in_bulk) as source, soundfile.SoundFile(source) as file:
            if file.frames >= _UNKNOWN_LENGTH:
                state = "truncated OGG" if kind == "OGG" else f"the {kind} file"
                raise BadInputError(f"{state} does not state its length; encode it again")
            yield file, kind, min(file.frames, measured or file.frames)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ")
        raise BadInputError(f"truncated or corrupt {kind}: {reason}") from error


@contextlib.contextmanager
def _as_file(data: bytes, in_bulk: bool) -> Iterator[str | io.BytesIO]:
    """For much reading, a real file in memory: a Python one takes the GIL for every read."""
    if not (in_bulk and hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
        yield io.BytesIO(data)
        return
    with open(os.memfd_create("audio"), "wb") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _count_samples(file: soundfile.SoundFile) -> int:
    block = np.empty((min(_BLOCK_SAMPLES, file.frames), file.channels), np.int32)
    count = 0
    while count < file.frames and (found := len(file.read(out=block))):
        count += found
    return count


def _without_time_stamp(wav: bytes) -> bytes:
    """libsndfile dates its PEAK chunk, and equal samples must give equal bytes."""
    at = wav.find(b"PEAK", 0, 128) + 12
    return wav[:at] + bytes(4) + wav[at + 4 :] if at >= 12 else wav
