"""Makes previews of media, as data: URLs. Stored bytes never reach the browser."""

import base64
import io
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import Image

from shardwright.errors import BadInputError
from shardwright.media.audio import kinds as audio_kinds
from shardwright.media.audio.spans import Recording
from shardwright.media.image import kinds, pillow
from shardwright.media.image.decode import decode_image

EXCERPT_SECONDS = 5
_MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_PEAKS = 80


class Picture(NamedTuple):
    url: str
    width: int  # This and the height are those of the stored image.
    height: int


class Sound(NamedTuple):
    url: str
    seconds: float  # The length of the stored sound.
    sample_rate: int
    peaks: list[float]  # The excerpt's waveform, from 0 to 1.


def thumbnail(data: bytes, side: int) -> Picture:
    kind = kinds.identify(data)
    if kind == "JPEG":  # Pillow ignores damage that our readers refuse.
        image = Image.fromarray(decode_image(data))
    else:
        image = pillow.to_rgb(pillow.open_image(data, kind))
    return _picture(image, side)


def filmstrip(data: bytes, side: int, count: int) -> list[Picture]:
    """Shows up to `count` frames of a video file, from the first to the last."""
    from shardwright.media.video import clips  # Late: only video files need PyAV.

    def show(pixels: np.ndarray) -> Picture:
        return _picture(Image.fromarray(pixels), side)

    return clips.read_frames(data, lambda frames: evenly_spaced(count, frames), show)[1]


def evenly_spaced(wanted: int, total: int) -> list[int]:
    count = min(wanted, total)
    return [number * (total - 1) // max(count - 1, 1) for number in range(count)]


def _picture(image: Image.Image, side: int) -> Picture:
    size = image.size
    image.thumbnail((side, side))
    out = io.BytesIO()
    image.info.clear()
    image.save(out, "JPEG", quality=78, optimize=True)
    return Picture(_url("image/jpeg", out), *size)


def excerpt(data: bytes) -> Sound:
    """Decodes only the first seconds, and mixes them down to one channel."""
    recording = Recording(data, mono=True)
    rate, _, length = recording.info
    if not length:
        raise BadInputError(f"the {audio_kinds.identify(data)} file has no samples")
    samples = np.empty((min(length, EXCERPT_SECONDS * rate), 1), np.float32)
    recording.read_into(samples)
    mono = np.nan_to_num(samples[:, 0]).clip(-1, 1)
    peaks = [float(part.max(initial=0)) for part in np.array_split(np.abs(mono), _PEAKS)]
    loudest = max(peaks) or 1
    return Sound(_playable(mono, rate), length / rate, rate, [peak / loudest for peak in peaks])


def _playable(mono: np.ndarray, rate: int) -> str:
    """MP3 is the one small format that every browser plays."""
    new_rate = next((each for each in _MP3_RATES if each >= rate), _MP3_RATES[-1])
    mono = np.interp(np.arange(0, len(mono), rate / new_rate), np.arange(len(mono)), mono)
    has_mp3 = "MP3" in soundfile.available_formats()
    out = io.BytesIO()
    soundfile.write(out, mono, new_rate, format="MP3" if has_mp3 else "WAV")
    return _url("audio/mpeg" if has_mp3 else "audio/wav", out)


def _url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
