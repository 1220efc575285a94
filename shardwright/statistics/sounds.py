"""The duration and the encoding of a sound."""

import functools

from shardwright.audio import kinds
from shardwright.schema import Example


def measure(data: bytes, described: Example | None) -> tuple[int, str]:
    """Milliseconds, and words such as "FLAC, 16,000 Hz, 1 channel".

    `described` has the header's figures, where a source has read them already.
    """
    if described:
        rate, channels = described["sample_rate"], described["channels"]
        samples = described["num_samples"]
    else:
        from shardwright.audio import codec  # Late: it loads libsndfile.

        rate, channels, samples = codec.describe(data)
    return round(1000 * samples / rate), _words(kinds.identify(data), rate, channels)


@functools.lru_cache
def _words(kind: str, rate: int, channels: int) -> str:
    return f"{kind}, {rate:,} Hz, {channels} channel{'s' * (channels > 1)}"
