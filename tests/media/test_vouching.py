"""A codec vouches only for files that `prepare` would keep as they are."""

import random

import pytest
from PIL import Image

from shardwright.media import MediaOptions, create_codec
from shardwright.media.audio import codec as audio
from shardwright.media.audio import flac, wav
from tests.support import samples


def tagged(orientation, byte_order):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = byte_order, "A camera", orientation
    return samples.jpeg(0, (24, 16), exif=exif)


def damaged(files, count):
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(rng.choice(files))
        data[rng.randrange(rng.choice([44, 80, len(data)]))] ^= 1 << rng.randrange(8)
        yield bytes(data[: rng.choice([None, None, None, -1, -2, -40])])


PICTURE = samples.picture(0, (24, 16))
USUAL = [
    *(samples.encoded(PICTURE.convert(mode), "PNG") for mode in ("L", "RGB", "P")),
    *(samples.encoded(PICTURE.convert(mode)) for mode in ("RGB", "L")),
    *(tagged(1, order) for order in "<>"),
]
UNUSUAL = [
    *(tagged(orientation, order) for orientation in range(2, 9) for order in "<>"),
    *(samples.encoded(PICTURE.convert(mode), "PNG") for mode in ("RGBA", "LA")),
    samples.encoded(PICTURE.convert("CMYK")),
    samples.encoded(PICTURE, "WEBP"),
]


@pytest.mark.parametrize(
    ("shape", "options", "usual"),
    [
        (None, {}, 7),
        (None, {"check": "header"}, 7),
        (None, {"short_side": 16}, 7),
        (None, {"short_side": 15}, 0),
        (None, {"quality": 80}, 0),
        (None, {"restart_markers": True}, 0),
        ((16, None, 3), {}, 7),
        ((24, 16, 3), {}, 0),
        ((16, 24, 1), {}, 1),
        ((None, None, 4), {}, 0),
    ],
)
def test_images(shape, options, usual):
    codec, options = create_codec("image", "image", shape), MediaOptions(**options)
    assert codec.vouch(USUAL, options) == [True] * usual + [False] * (7 - usual)
    assert not any(codec.vouch([*UNUSUAL, b"", b"\xff\xd8"], options))
    files = [*USUAL, *damaged(USUAL + UNUSUAL[:4], 1500)]
    for data, is_vouched in zip(files, codec.vouch(files, options), strict=True):
        if is_vouched:
            assert codec.prepare(data, options) == (data, None)


def test_sounds(monkeypatch):
    subtypes = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32"]
    usual = [samples.sound(0, 0.01, 8000, n, "WAV", subtype=s) for s in subtypes for n in (1, 2)]
    usual += [
        samples.sound(0, 0.01, 8000, n, "FLAC", subtype=f"PCM_{8 * n + 8}") for n in (1, 2)
    ] * 8
    codec, options = create_codec("audio", "audio"), MediaOptions()
    assert all(codec.vouch(usual, options))
    assert not any(create_codec("audio", "audio", None, None, 16000).vouch(usual, options))
    files = [*usual, *damaged(usual, 2000)]
    vouched = {
        data: audio.describe_audio(data) for data in files if codec.vouch([data], options)[0]
    }
    monkeypatch.setattr(wav, "describe_plain", lambda data: None)
    monkeypatch.setattr(flac, "describe_plain", lambda data: None)
    for data, info in vouched.items():
        assert (codec.prepare(data, options), audio.describe_audio(data)) == ((data, None), info)
