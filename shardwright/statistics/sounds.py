"""The duration and the sample rate of each sound, without opening every file once more."""

from collections.abc import Sequence

from shardwright.schema import Example, Field

_DESCRIPTION = ("sample_rate", "channels", "num_samples")
_CHECK_EVERY = 64


class SoundMeter:
    """For the feature `name`. The audio builders put the header's figures beside `audio`.

    A user's features of those names may mean something else, so they are believed only for as
    long as they agree with the headers that are read.
    """

    def __init__(self, fields: Sequence[Field], name: str) -> None:
        kinds = {field.name: field.kind for field in fields if not field.nullable}
        self._is_described = (
            name == "audio" == kinds.get(name)
            and all(kinds.get(key) == "int" for key in _DESCRIPTION)
            and "audio_path" not in kinds  # A table's columns are never ours.
        )
        self._seen = 0

    def measure(self, data: bytes, example: Example) -> tuple[int, int]:
        """Milliseconds, and samples in a second."""
        stated = tuple(example[key] for key in _DESCRIPTION) if self._is_described else None
        if stated and self._seen % _CHECK_EVERY and min(stated) > 0:
            rate, _, samples = stated
        else:
            from shardwright.audio import codec  # Late: it loads libsndfile.

            rate, _, samples = found = codec.describe(data)
            self._is_described = stated == found
        self._seen += 1
        return round(1000 * samples / rate), rate
