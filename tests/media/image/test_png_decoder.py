"""Holds the C extension's PNG decoder to zlib and Pillow."""

import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from shardwright.errors import BadInputError
from shardwright.media.image import crops, jpeg
from shardwright.media.image.decode import decode_image, decode_natively

pytestmark = pytest.mark.skipif(not jpeg.fast_path, reason="the C extension is not built")

COLOR_TYPES = {1: 0, 3: 2, 4: 6}
STRATEGIES = (zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_RLE, zlib.Z_HUFFMAN_ONLY)


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of(stream, shape, bits=8, extra=b""):
    height, width, channels = shape
    header = struct.pack(">IIBB3x", width, height, bits, COLOR_TYPES[channels])
    data = (chunk(b"IDAT", stream[at : at + 700]) for at in range(0, len(stream), 700))
    return b"".join([b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), extra, *data, chunk(b"IEND")])


def random_stream(rng, shape, bits=8):
    """Any bytes are valid rows, whatever their filters."""
    size = shape[1] * shape[2] * bits // 8
    rate = rng.choice([0.02, 0.7, 5])  # A steep distribution has the longest codes.
    rows = []
    for _ in range(shape[0]):
        values = bytes(int(rng.expovariate(rate)) % 256 for _ in range(size))
        is_repeat = rows and rng.random() < 0.2
        rows.append(rng.choice(rows) if is_repeat else bytes([rng.randrange(5)]) + values)
    level, window, memory = rng.randrange(10), rng.randint(9, 15), rng.randint(1, 9)
    deflater = zlib.compressobj(level, zlib.DEFLATED, window, memory, rng.choice(STRATEGIES))
    return deflater.compress(b"".join(rows)) + deflater.flush()


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def test_every_filter_and_kind_of_block_gives_the_pixels_of_pillow():
    rng = random.Random(0)
    for _ in range(150):
        channels, bits = rng.choice([(1, 8), (1, 16), (3, 8), (4, 8)])
        shape = rng.randint(1, 50), rng.randint(1, 50), channels
        data = png_of(random_stream(rng, shape, bits), shape, bits)
        out = np.empty((1, *shape), f"uint{bits}")
        assert decode_natively([data], out) == [True]
        assert np.array_equal(out[0], np.atleast_3d(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("changes", [3000, pytest.param(300_000, marks=pytest.mark.slow)])
def test_a_changed_stream_is_accepted_only_if_zlib_accepts_it(changes):
    rng, shape = random.Random(1), (9, 11, 3)
    streams = [random_stream(rng, shape) for _ in range(50)]
    accepted = 0
    for _ in range(changes):
        stream = bytearray(rng.choice(streams))
        stream[rng.randrange(len(stream))] ^= 1 << rng.randrange(8)
        # With the right checksum, only the decoder's own rules can refuse it.
        with contextlib.suppress(zlib.error):
            rows = zlib.decompressobj(-15).decompress(stream[2:-4])
            stream[-4:] = struct.pack(">I", zlib.adler32(rows))
        data = png_of(bytes(stream), shape)
        out = np.empty((1, *shape), np.uint8)
        (is_done,) = decode_natively([data], out)
        assert jpeg.fast_path.check_images([data]) == [is_done]
        if is_done:
            accepted += 1
            assert len(zlib.decompress(stream)) == 9 * 34
            assert np.array_equal(out[0], Image.open(io.BytesIO(data)))
    assert 0.05 < accepted / changes < 0.95


def test_damage_another_size_and_transparency_are_declined():
    shape = 6, 5, 3
    stream = random_stream(random.Random(2), shape)
    good = png_of(stream, shape)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    cut = [good[:at] for at in range(len(good))]
    others = [png_of(stream, shape, extra=chunk(kind, bytes(6))) for kind in (b"tRNS", b"acTL")]
    files = [good, *flipped, *cut, *others, png_of(stream + b"\0", shape)]
    wanted = [True] + [False] * (len(files) - 1)
    assert decode_natively(files, np.empty((len(files), *shape), np.uint8)) == wanted
    assert jpeg.fast_path.check_images(files) == wanted
    assert decode_natively([good], np.empty((1, 5, 5, 3), np.uint8)) == [False]
    with pytest.raises(BadInputError, match="truncated PNG"):
        crops.decode_into(np.empty((4, 4, 3), np.uint8), good[:-30], crops.whole_box, False)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA", "I;16", "1"])
def test_the_results_are_the_same_without_the_extension(mode, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 41, 4), np.uint8)
    image = Image.fromarray(pixels)
    data = saved(image.convert({"I;16": "L", "P": "RGB"}.get(mode, "RGBA")).convert(mode))

    def results():
        crop = np.empty((16, 16, 3), np.uint8)
        crops.decode_into(crop, data, lambda width, height: crops.Box(3, 4, 29, 25), True)
        return [crop, *(decode_image(data, channels) for channels in (1, 3, 4, None))]

    with_it = results()
    monkeypatch.setattr(jpeg, "fast_path", None)
    for found, wanted in zip(with_it, results(), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
