"""The duration and the encoding of each sound, without opening every file once more."""

import functools
import operator
from collections.abc import Sequence

from shardwright.audio import kinds
from shardwright.schema import Example, Field

_DESCRIPTION = ("sample_rate", "channels", "num_samples")
_STATED = operator.itemgetter(*_DESCRIPTION)
_CHECK_EVERY = 256


class SoundMeter:
    """For the feature `name`. The audio builders put the header's figures beside `audio`.

    A user's features of those names may mean something else, so they are believed only for as
    long as they agree with the headers that are read.
    """

    def __init__(self, fields: Sequence[Field], name: str) -> None:
        held = {field.name: field.kind for field in fields if not field.nullable}
        self._is_described = (
            name == "audio" == held.get(name)
            and all(held.get(key) == "int" for key in _DESCRIPTION)
            and "audio_path" not in held  # A table's columns are never ours.
        )
        self._seen = 0

    def measure(self, data: bytes, example: Example) -> tuple[int, str]:
        """Milliseconds, and words such as "FLAC, 16,000 Hz, 1 channel"."""
        stated = _STATED(example) if self._is_described else None
        if stated and self._seen % _CHECK_EVERY and min(stated) > 0:
            rate, channels, samples = stated
        else:
            from shardwright.audio import codec  # Late: it loads libsndfile.

            rate, channels, samples = found = codec.describe(data)
            self._is_described = stated == found
        self._seen += 1
        return round(1000 * samples / rate), _words(_kind(data), rate, channels)


@functools.lru_cache
def _words(kind: str, rate: int, channels: int) -> str:
    return f"{kind}, {rate:,} Hz, {channels} channel{'s' * (channels > 1)}"


def _kind(data: bytes) -> str:
    if data.startswith(b"ID3"):  # FLAC can have such a tag too.
        end = 10 + sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
        return "FLAC" if data.startswith(b"fLaC", end) else "MP3"
    return kinds.identify(data)
