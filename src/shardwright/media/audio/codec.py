"""The codec of audio features, and the functions that check, decode and cut with libsndfile."""

import contextlib
import io
import os
import re
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import soundfile

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.audio import completeness, flac, kinds, mp3, wav
from shardwright.media.base import Codec, MediaOptions, Prepared
from shardwright.util import extensions

if TYPE_CHECKING:
    import shardwright.media.audio._flac_frames as fast_path
else:
    fast_path = extensions.load("shardwright.media.audio._flac_frames")

MAX_SAMPLES = 1 << 33  # This is about a day of stereo at 48 kHz.
_MAX_CHANNELS = 8  # An array with more channels than this, and than samples, is transposed.
_BLOCK_SAMPLES = 1 << 18
_SHORT_FLAC = 1 << 20
_UNKNOWN_LENGTH = 1 << 62  # libsndfile gives about the largest number that it can.
_OGG_OF_LIBSNDFILE = re.compile(rb"\x01vorbis|OpusHead")
_G722_IN_AU = (24).to_bytes(4)


class AudioInfo(NamedTuple):
    sample_rate: int
    channels: int
    num_samples: int  # It counts the samples of one channel.


class AudioCodec(Codec):
    MEASURES = ("milliseconds",)
    HAS_ENCODINGS = True

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, np.ndarray):
            return super().encode(value)
        if not self.sample_rate:
            raise TypeError(f"feature {self.name!r} needs a sample_rate in order to take samples")
        return _encode_samples(value, self.sample_rate)

    def prepare(self, data: bytes, options: MediaOptions) -> Prepared:
        check(data, options.check == "full", self.sample_rate)
        return data, None

    def vouch(self, values: Sequence[bytes], options: MediaOptions) -> list[bool]:
        def is_valid(data: bytes) -> bool:
            info = wav.describe_plain(data)
            # A long file is left to `prepare`, where a crash or a hang names it alone.
            if not info and options.check == "full" and fast_path and len(data) <= _SHORT_FLAC:
                info = flac.describe_plain(data)
                info = info if info and fast_path.check(data) else None
            return info is not None and self.sample_rate in (None, info[0])

        return list(map(is_valid, values))

    def decode(self, data: bytes) -> np.ndarray:
        return decode(data)

    def measure(self, data: bytes) -> tuple[tuple[int, ...], str]:
        rate, channels, samples = quick_info(data)
        encoding = f"{kinds.identify(data)}, {rate:,} Hz, {channels} channel{'s' * (channels > 1)}"
        return (round(1000 * samples / rate),), encoding


def describe_audio(data: bytes) -> AudioInfo:
    """Returns the sample rate, the number of channels and the length of an audio file."""
    plain = wav.describe_plain(data) or flac.describe_plain(data)
    if plain:
        return AudioInfo(*plain)
    if ffmpeg := _ffmpeg_for(data):
        return AudioInfo(*ffmpeg.describe(data, MAX_SAMPLES))
    with _opened(data, reads_all=False) as (file, _, length):
        return AudioInfo(file.samplerate, file.channels, length)


def quick_info(data: bytes | memoryview) -> AudioInfo:
    """Does what `describe_audio` does for a file that a build has checked, and faster."""
    info = flac.stream_info(bytes(data[:42]))
    return AudioInfo(*info) if info else describe_audio(bytes(data))


def check(data: bytes, full: bool, sample_rate: int | None = None) -> None:
    """Checks that the file is complete and, if `full` is set, that every sample decodes."""
    if _ffmpeg_for(data):
        if sample_rate not in (None, found_rate := describe_audio(data).sample_rate):
            raise BadInputError(f"its sample rate is {found_rate}, not {sample_rate}")
        return
    is_verified = full and fast_path is not None and fast_path.check(data)
    with _opened(data, reads_all=full and not is_verified) as (file, kind, length):
        if sample_rate not in (None, file.samplerate):
            raise BadInputError(f"its sample rate is {file.samplerate}, not {sample_rate}")
        if not is_verified:
            completeness.check(kinds.unwrap(data)[1], kind, file.extra_info, length, full)
        if length * file.channels > MAX_SAMPLES:
            raise BadInputError(f"it claims {length:,} samples, which is over the limit; split it")
        if not length:
            raise BadInputError(f"the {kind} file has no samples")
        if is_verified:
            file.read(1)  # The decoder reports a damaged tag only on the first read.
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


def decode(data: bytes, stop: int | None = None) -> np.ndarray:
    """Returns float32 in [-1, 1], as [samples] for one channel and else as [samples, channels].

    Given `stop`, it returns at most that many samples.
    """
    if ffmpeg := _ffmpeg_for(data):
        return ffmpeg.decode(data)[:stop]
    with _opened(data) as (file, _, _):
        return file.read(min(file.frames, stop or file.frames), dtype="float32")


def _encode_samples(samples: np.ndarray, sample_rate: int) -> bytes:
    """Encodes 16-bit integers as FLAC and floats as WAV, both without loss."""
    if samples.ndim not in (1, 2) or samples.shape[1:] > (max(len(samples), _MAX_CHANNELS),):
        raise BadInputError(f"its samples have the shape {samples.shape}, not [samples, channels]")
    if samples.dtype.kind not in "if":  # The zero level of unsigned samples is unknown.
        raise BadInputError(f"its samples are {samples.dtype}; give signed integers or floats")
    out = io.BytesIO()
    if samples.dtype.kind == "f":
        subtype = "DOUBLE" if samples.dtype == np.float64 else "FLOAT"
        soundfile.write(out, samples, sample_rate, subtype, format="WAV")
        return _without_timestamp(out.getvalue())
    if not np.array_equal(narrow := samples.astype(np.int16), samples):
        raise BadInputError("its samples do not fit in 16 bits; give floats, or an encoded file")
    soundfile.write(out, narrow, sample_rate, "PCM_16", format="FLAC")
    return out.getvalue()


def cut(data: bytes, spans: list[tuple[int, int]]) -> Iterator[bytes]:
    """Yields each (start, stop) span of a FLAC file's samples as a FLAC file of its own."""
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


def _ffmpeg_for(data: bytes) -> types.ModuleType | None:
    """Returns the module `ffmpeg` for a file that libsndfile cannot decode."""
    kind, data = kinds.unwrap(data)
    if kind == "FLAC":
        # An encoder that writes to a pipe states a length of 0.
        info = int.from_bytes(data[18:26])
        is_needed = not info % (1 << 36) or (info >> 36 & 31) + 1 not in (8, 16, 24)
    elif kind == "OGG":
        is_needed = not _OGG_OF_LIBSNDFILE.search(data, 0, 512)
    elif kind == "WAV":
        is_needed = wav.codec_of(data) not in (None, *wav.LIBSNDFILE_CODECS)
    elif kind == "AU":
        is_needed = data[12:16] == _G722_IN_AU
    else:
        is_needed = kind in ("M4A", "WEBM", "AAC", "WMA", "AVI", "FLV", "MPEG", "TS", "MP1", "MP2")
    if not is_needed:
        return None
    from shardwright.media.audio import ffmpeg  # Late: it is slow to load.

    return ffmpeg


@contextlib.contextmanager
def _opened(data: bytes, reads_all: bool = True) -> Iterator[tuple[soundfile.SoundFile, str, int]]:
    """Yields the open file, its kind and its number of samples."""
    kind, data = kinds.unwrap(data)
    try:
        measured = mp3.measure(data) if kind == "MP3" and not mp3.stated_frames(data) else None
        if measured and soundfile.info(io.BytesIO(data)).frames < measured:
            data = mp3.with_stated_length(data)
        with _as_file(data, reads_all) as source, soundfile.SoundFile(source) as file:
            if file.frames >= _UNKNOWN_LENGTH:
                state = "truncated OGG" if kind == "OGG" else f"the {kind} file"
                raise BadInputError(f"{state} does not state its length; encode it again")
            yield file, kind, min(file.frames, measured or file.frames)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ")
        if "malloc" in reason:
            raise MemoryError(reason) from error
        if re.search("unimplemented|unsupported", reason, re.IGNORECASE):
            raise UnsupportedInputError(f"unsupported {kind}: {reason}") from error
        raise BadInputError(f"truncated or corrupt {kind}: {reason}") from error


@contextlib.contextmanager
def _as_file(data: bytes, reads_all: bool) -> Iterator[str | io.BytesIO]:
    """For a full read it uses a memory file, since each read of a Python file takes the GIL."""
    if not (reads_all and hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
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


def _without_timestamp(data: bytes) -> bytes:
    """libsndfile writes the time into its PEAK chunk, and the output must be deterministic."""
    at = data.find(b"PEAK", 0, 128) + 12
    return data[:at] + bytes(4) + data[at + 4 :] if at >= 12 else data
