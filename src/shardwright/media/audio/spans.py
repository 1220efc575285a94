"""Decodes a span of a recording into an array that the caller owns, at a chosen rate and mix."""

import io
import math
from collections.abc import Sequence

import numpy as np
import soundfile
import soxr

from shardwright.errors import BadInputError
from shardwright.media.audio import codec, kinds
from shardwright.media.audio.codec import AudioInfo

# A seek in these gives the same samples as decoding from the start. A lossy decoder's does not.
_EXACT_SEEK_KINDS = ("FLAC", "WAV", "AIFF", "AU", "NIST")
_EXACT_SEEK_SUBTYPES = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# The resampler's filter reaches less than this many samples, at the lower rate, to each side.
_FILTER_REACH = 256


class Recording:
    """An encoded file. `info` describes it as it is after any resampling and mixing."""

    def __init__(
        self, data: bytes | memoryview, sample_rate: int | None = None, mono: bool = False
    ) -> None:
        self.data = data
        self._stored = codec.quick_info(data)
        self.info = _converted(self._stored, sample_rate, mono)

    @property
    def is_plain_file(self) -> bool:
        """Whether decoding `data` gives the samples."""
        return not self.is_converted

    @property
    def is_converted(self) -> bool:
        return self.info != self._stored

    def read_into(self, out: np.ndarray, start: int = 0) -> None:
        """Fills `out`, which is contiguous float32 of [samples, channels], from `start` on."""
        if not self.is_converted:
            self._decode_into(out, start)
        elif self.info.sample_rate == self._stored.sample_rate:
            out[:] = self._mixed(start, start + len(out))
        else:
            self._resample_into(out, start)

    def _resample_into(self, out: np.ndarray, start: int) -> None:
        """A span with a margin, cut where the two grids meet, resamples as the whole file would."""
        old, new = self._stored.sample_rate, self.info.sample_rate
        old_step, new_step = (rate // math.gcd(old, new) for rate in (old, new))
        margin = _FILTER_REACH * new // min(old, new)
        steps = max(0, start - margin) // new_step
        stop = min(self._stored.num_samples, (start + len(out) + margin) * old // new)
        resampled = soxr.resample(self._mixed(steps * old_step, stop), old, new)
        found = resampled[start - steps * new_step :][: len(out)]
        out[: len(found)] = found
        out[len(found) :] = 0  # soxr may round a length that ends in one half the other way.

    def _mixed(self, start: int, stop: int) -> np.ndarray:
        channels = self._stored.channels
        samples = np.empty((stop - start, channels), np.float32)
        self._decode_into(samples, start)
        if channels == self.info.channels:
            return samples
        return sum(samples.T[1:], samples.T[0])[:, None] / channels  # `mean` is slow on this axis.

    def _decode_into(self, out: np.ndarray, start: int) -> None:
        if all(_decode_natively([(self.data, start, out)])):
            return
        data = bytes(self.data)
        if len(out) < self._stored.num_samples and _seek_and_read(data, start, out):
            return
        samples = codec.decode(data, start + len(out))
        if len(samples) < start + len(out):
            raise BadInputError(
                f"truncated or corrupt {kinds.identify(data)}: {len(samples)} of its "
                f"{self._stored.num_samples} samples decode"
            )
        out[:] = samples[start : start + len(out)].reshape(out.shape)


class Samples(Recording):
    """A recording that is stored as [samples] or [samples, channels], as TFDS's Audio is.

    Args:
      stored_rate: its rate, or 0 if that is unknown.
      bits: the depth of the samples, if they are integers. Floats are taken as they are.
    """

    def __init__(
        self, samples: np.ndarray, stored_rate: int, bits: int, sample_rate: int | None, mono: bool
    ) -> None:
        self._samples = samples if samples.ndim == 2 else samples[:, None]
        self._stored = AudioInfo(stored_rate, self._samples.shape[1], len(samples))
        self.info = _converted(self._stored, sample_rate, mono)
        self._full_scale = 1 if samples.dtype.kind == "f" else 2 ** (bits - 1)
        if samples.dtype.kind != "f" and samples.size:
            least, most = int(samples.min()), int(samples.max())
            if least < -self._full_scale or most >= self._full_scale:
                raise BadInputError(
                    f"its samples, from {least} to {most}, do not fit {bits} bits; pass sample_bits"
                )

    @property
    def is_plain_file(self) -> bool:
        return False

    def _decode_into(self, out: np.ndarray, start: int) -> None:
        out[:] = self._samples[start : start + len(out)]
        out /= self._full_scale


def _converted(stored: AudioInfo, sample_rate: int | None, mono: bool) -> AudioInfo:
    old_rate, channels, length = stored
    if sample_rate:
        length = (2 * length * sample_rate + old_rate) // (2 * old_rate)  # As soxr rounds it.
    return AudioInfo(sample_rate or old_rate, 1 if mono else channels, length)


def read_natively(reads: Sequence[tuple[Recording, np.ndarray, int]]) -> list[bool]:
    """Does `read_into` for many recordings in one call of the C extension, where it can."""
    plain = [(each.data, start, out) for each, out, start in reads if each.is_plain_file]
    done = iter(_decode_natively(plain))
    return [each.is_plain_file and next(done) for each, _, _ in reads]


def _decode_natively(spans: list[tuple[bytes | memoryview, int, np.ndarray]]) -> list[bool]:
    return codec.fast_path.decode_spans(spans) if codec.fast_path else [False] * len(spans)


def _seek_and_read(data: bytes, start: int, out: np.ndarray) -> bool:
    """Returns False if only `codec.decode` can read the span, or say what is wrong with it."""
    if kinds.sniff(data) not in _EXACT_SEEK_KINDS:
        return False
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if not (file.seekable() and file.subtype.startswith(_EXACT_SEEK_SUBTYPES)):
                return False
            return file.seek(start) == start and len(file.read(out=out)) == len(out)
    except soundfile.LibsndfileError:
        return False
