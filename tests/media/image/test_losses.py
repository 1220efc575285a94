"""What a conversion must not lose, and the three reasons for which an image is not stored."""

import io
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import shardwright
from shardwright import BadInputError, BuildError, UnsupportedInputError
from shardwright.builders.table import Table
from shardwright.media import MediaOptions
from shardwright.media.image import losses
from shardwright.media.image.codec import ImageCodec
from shardwright.media.image.prepare import prepare_image
from tests.support import samples
from tests.support.samples import encoded

PICTURE = samples.picture(size=(48, 32))
TWELVE_BITS = np.asarray(PICTURE).astype(np.uint16) * 16 + 3


def on_its_side(kind, picture=PICTURE):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture, kind, exif=exif)


def deep(ending, pixels):
    return cv2.imencode(ending, np.ascontiguousarray(pixels[..., ::-1]))[1].tobytes()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("values", "marker", "stops"),
    [
        (range(500, 3000), 65535, True),
        (range(500, 3000), 32767, True),
        (range(30000, 31000), 0, True),
        (range(3), 0, True),
        (range(1), 0, False),
        (range(1), 65535, False),
        (range(1), 30000, False),
        (range(65536), 65535, False),
    ],
)
def test_pixels_with_no_data_do_not_hide_a_loss(values, marker, stops, channels):
    pixels = np.random.default_rng(0).choice(values, (20, 20, channels)).astype(np.uint16)
    pixels[:2] = marker
    _, change = prepare_image(deep(".png", pixels), MediaOptions())
    assert (losses.DARKENED in (change or "")) == stops


def test_few_bits_in_sixteen_need_an_option(tmp_path):
    gray = TWELVE_BITS[..., :1]
    wanted = {"rgb.png": TWELVE_BITS, "rgb.tif": TWELVE_BITS, "gray.png": gray, "gray.tif": gray}
    files = {name: deep(name[-4:], pixels) for name, pixels in wanted.items()}
    files |= {"full.png": deep(".png", gray * 16), "plain.bmp": encoded(PICTURE, "BMP")}
    wanted |= {"full.png": gray * 16, "plain.bmp": np.asarray(PICTURE) * np.uint16(257)}
    source = samples.write_files(tmp_path / "in", files | {"plain.jpg": samples.jpeg()})
    with pytest.raises(BuildError, match=r"(gray|rgb)\.\w+: .*--bit-depth 16.*--allow-loss"):
        samples.build(source, tmp_path, on_error="skip")
    assert samples.build(source, tmp_path, allow_loss=True).notes[-1].endswith("(4 in all).")
    result = samples.build(source, tmp_path / "deep", bit_depth=16)
    ours = samples.examples(result, decode=True)
    for found, by_tfds in zip(ours, samples.through_tfds(result), strict=True):
        assert (found["image"].dtype, found["image"].tolist()) == (np.uint16, by_tfds["image"])
        assert (found["image"] == wanted.get(found["filename"], found["image"])).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_follow_the_same_rules_of_orientation(kind):
    codec, gray = ImageCodec("image", (None, None, 3), "uint16"), TWELVE_BITS[..., 0]
    data = on_its_side(kind, Image.fromarray(gray))
    for is_pinned, wanted in ((True, gray), (False, np.rot90(gray, -1))):
        stored = codec.prepare(data, MediaOptions(keep_orientation=is_pinned))[0]
        assert np.array_equal(codec.decode(stored)[..., 0], wanted)


def test_heic_is_converted_and_upright():
    exif, out = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pillow_heif.from_pillow(PICTURE).save(out, quality=95, exif=exif.tobytes())
    stored, change = prepare_image(out.getvalue(), MediaOptions())
    assert change == "converted from HEIF to JPEG"
    assert samples.distance(samples.pixels(stored), np.rot90(PICTURE, -1)) < 6
    with pytest.raises(BadInputError, match="HEIF"):
        prepare_image(out.getvalue()[:-200], MediaOptions())


def test_a_tiff_of_several_pages_needs_an_option(tmp_path):
    data = encoded(PICTURE, "TIFF", save_all=True, append_images=[PICTURE.rotate(9)])
    source = samples.write_files(tmp_path / "in", {"a.tif": data})
    for bit_depth in (8, 16):
        with pytest.raises(BuildError, match=r"a\.tif: .*several pages.*--allow-loss"):
            samples.build(source, tmp_path / str(bit_depth), bit_depth=bit_depth)
    result = samples.build(source, tmp_path, allow_loss=True)
    assert np.array_equal(samples.examples(result, decode=True)[0]["image"], PICTURE)
    assert "only the first is stored (1 in all)" in result.notes[-1]


def test_an_animation_and_a_tiff_with_a_thumbnail_need_no_option(tmp_path):
    thumbnail = PICTURE.resize((6, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    files = {
        "a.tif": encoded(PICTURE, "TIFF", save_all=True, append_images=[thumbnail]),
        "b.gif": encoded(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(9)]),
    }
    result = samples.build(samples.write_files(tmp_path / "in", files), tmp_path)
    assert [e["image"].shape for e in samples.examples(result, decode=True)] == [(32, 48, 3)] * 2
    assert "only the first frame is stored (1 in all)" in result.notes[-1]


def test_a_schema_keeps_sixteen_bits_in_a_table(tmp_path):
    files = {"t.csv": b"n,scan\n1,a.png\n", "a.png": deep(".png", TWELVE_BITS)}
    source = samples.write_files(tmp_path / "in", files)
    with pytest.raises(BuildError, match=r"image\[uint16\]"):
        samples.build(source, tmp_path, Table, image_column="scan")
    (tmp_path / "schema.json").write_text('{"scan": "image[uint16]"}')
    schema = str(tmp_path / "schema.json")
    result = samples.build(source, tmp_path, Table, image_column="scan", schema=schema)
    assert np.array_equal(samples.examples(result, decode=True)[0]["scan"], TWELVE_BITS)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encoded(PICTURE, "TIFF", tiffinfo={50706: b"\1\4\0\0"}), "camera RAW"),
        (encoded(PICTURE, "TIFF", tiffinfo={254: 1, 330: 8}), "camera RAW"),
        (b"II*\0\x10\0\0\0CR\2\0", "camera RAW"),
        (b"FUJIFILMCCD-RAW 0201", "camera RAW"),
        (b"\0\0\0\x18ftypcrx \0\0\0\1", "camera RAW"),
        (b"\xff\x0a\xfa\x7f", "JPEG XL"),
        (deep(".tif", np.zeros((4, 4, 3), np.float32)), "3 bands of 32-bit floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_valid_file_that_we_cannot_store_is_not_called_corrupt(data, reason):
    with pytest.raises(UnsupportedInputError, match=f"unsupported.*{reason}"):
        prepare_image(data, MediaOptions())


OUT_OF_MEMORY = """
import resource, sys, psutil
from shardwright.media import MediaOptions
from shardwright.media.image.prepare import prepare_image
from PIL import Image
Image.init()
for path in sys.argv[1:]:
    data = open(path, "rb").read()
    for megabytes in (4, 20, 40, 70):
        limit = psutil.Process().memory_info().vms + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
        try:
            prepare_image(data, MediaOptions())
        except MemoryError:
            print(path)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_decoder_that_lacks_memory_does_not_blame_the_file(tmp_path):
    large = Image.new("RGB", (3000, 3000), "red")
    files = {
        "a.jpg": encoded(large, progressive=True),
        "b.webp": encoded(large, "WEBP", method=0),
        "c.webp": encoded(large, "WEBP", method=0, lossless=True),
    }
    samples.write_files(tmp_path, files)
    printed = samples.run("python", "-c", OUT_OF_MEMORY, *files, cwd=tmp_path).stdout
    assert set(printed.split()) == set(files)


@pytest.mark.parametrize("step", ["vouch", "prepare"])
def test_a_lack_of_memory_is_never_skipped(step, pets, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(ImageCodec, "vouch", lambda _, values, options: [False] * len(values))
    monkeypatch.setattr(ImageCodec, step, fail)
    with pytest.raises(shardwright.ResourceError, match=r"\.jpg[ \w]*: ran out of memory"):
        samples.build(pets, tmp_path, on_error="skip")
