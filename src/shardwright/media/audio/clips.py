"""Chooses where to cut a long recording, from its segments of speech."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.errors import BadInputError
from shardwright.media.audio.codec import AudioInfo


class Clip(NamedTuple):
    start: int  # Both ends count samples.
    stop: int
    voice_activity: list[list[float]]  # It counts seconds from the clip's start.


def choose_clips(
    voice_activity: Sequence[Sequence[float]], audio: AudioInfo, seconds: float
) -> list[Clip]:
    """Joins neighboring segments and the pauses between them into clips of up to `seconds`.

    A cut never falls inside speech, so a longer segment is kept whole. A recording without segments
    is cut into equal parts.
    """
    rate, length = audio.sample_rate, audio.num_samples
    if not voice_activity:
        count = min(length, math.ceil(length / (seconds * rate)))
        return [Clip(length * n // count, length * (n + 1) // count, []) for n in range(count)]
    clips: list[Clip] = []
    for begin, end in sorted(map(tuple, voice_activity)):
        start, stop = round(begin * rate), min(round(end * rate), length)
        if start >= length:
            raise BadInputError(
                f"its voice_activity has speech at {begin} s, but it ends at {length / rate} s"
            )
        stop = max(stop, start + 1)
        if clips and (start < clips[-1].stop or stop - clips[-1].start <= seconds * rate):
            clips[-1] = clips[-1]._replace(stop=max(stop, clips[-1].stop))
        else:
            clips.append(Clip(start, stop, []))
        origin = clips[-1].start
        clips[-1].voice_activity.append([(start - origin) / rate, (stop - origin) / rate])
    return clips
