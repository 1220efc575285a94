import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shardwright import BadInputError
from shardwright.media import MediaOptions
from shardwright.media.image.decode import decode_image
from shardwright.media.image.prepare import prepare_image
from tests.support.samples import distance, encoded, jpeg, picture, pixels

PICTURE = picture()
GRAY = PICTURE.convert("L")
CHECKS = pytest.mark.parametrize("check", ["full", "header"])


def with_segment(data, marker, body):
    return data[:2] + bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body + data[2:]


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def as_tfds_decodes(data):
    decoded = tf.image.decode_image(data, channels=3).numpy()
    assert distance(decoded, decode_image(data)) < 2
    return decoded


KEPT = {
    "RGB": jpeg(),
    "gray": encoded(GRAY),
    "progressive": jpeg(progressive=True),
    "restart markers": jpeg(restart_marker_rows=1),
    "RGB, not YCbCr": jpeg(keep_rgb=True),
    "junk before the end marker": jpeg()[:-2] + b"left by a camera" + b"\xff\xd9",
    "junk after the end marker": jpeg() + b"a video",
    "junk between segments": jpeg().replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "non-UTF-8 XMP": with_segment(jpeg(), 0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff\xfe\xe9"),
    "broken EXIF": with_segment(jpeg(), 0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "broken colour profile": with_segment(jpeg(), 0xE2, b"ICC_PROFILE\0\5\1"),
    "a later JFIF": jpeg().replace(b"JFIF\0\1", b"JFIF\0\2"),
    "odd scan parameters": jpeg().replace(b"\x11\0\x3f\0", b"\x11\0\0\0"),
    "PNG with a large profile": encoded(PICTURE, "PNG", icc_profile=bytes(2 << 20)),
    "upright EXIF": jpeg(exif=tagged(1)),
    "one pixel": jpeg(size=(1, 1)),
    "PNG": encoded(PICTURE, "PNG"),
    "gray PNG": encoded(GRAY, "PNG"),
    "palette PNG": encoded(PICTURE.quantize(), "PNG"),
    "black and white PNG": encoded(GRAY.convert("1"), "PNG"),
}


@CHECKS
@pytest.mark.parametrize("case", KEPT)
def test_a_valid_image_keeps_its_bytes(case, check):
    assert prepare_image(KEPT[case], MediaOptions(check=check)) == (KEPT[case], None)
    assert as_tfds_decodes(KEPT[case]).shape[2:] == (3,)


def cut_out():
    """Opaque on the left; on the right, transparent over black."""
    values = np.array(PICTURE.convert("RGBA"))
    values[:, 48:] = 0
    return Image.fromarray(values), np.where(values[..., 3:] == 0, 255, values[..., :3])


DEEP_GRAY = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
ANIMATION = {"save_all": True, "append_images": [picture(1)]}
CONVERTED = {
    "GIF animation": (
        encoded(PICTURE.quantize(), "GIF", **ANIMATION),
        PICTURE.quantize().convert("RGB"),
    ),
    "PNG animation": (encoded(PICTURE, "PNG", **ANIMATION), PICTURE),
    "WebP": (encoded(PICTURE, "WEBP", quality=95), PICTURE),
    "BMP": (encoded(PICTURE, "BMP"), PICTURE),
    "TIFF": (encoded(PICTURE, "TIFF"), PICTURE),
    "PPM": (encoded(PICTURE, "PPM"), PICTURE),
    "AVIF": (encoded(PICTURE, "AVIF", quality=95), PICTURE),
    "JPEG 2000": (encoded(PICTURE, "JPEG2000"), PICTURE),
    "CMYK JPEG": (encoded(PICTURE.convert("CMYK"), quality=95), PICTURE),
    "opaque alpha": (encoded(PICTURE.convert("RGBA"), "PNG"), PICTURE),
    "gray with alpha": (encoded(GRAY.convert("LA"), "PNG"), GRAY.convert("RGB")),
    "cut-out": (encoded(cut_out()[0], "PNG"), cut_out()[1]),
    "16-bit PNG": (encoded(DEEP_GRAY, "PNG"), GRAY.convert("RGB")),
    "16-bit TIFF": (encoded(DEEP_GRAY, "TIFF"), GRAY.convert("RGB")),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_any_other_image_becomes_the_right_rgb_picture(case):
    data, wanted = CONVERTED[case]
    stored, change = prepare_image(data, MediaOptions())
    assert change.startswith("converted")
    assert distance(as_tfds_decodes(stored), wanted) < 4
    assert prepare_image(data, MediaOptions(check="header"))[0] == stored


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_image_is_stored_upright(orientation, kind):
    data = encoded(PICTURE, kind, exif=tagged(orientation))
    sideways = PICTURE.copy()
    sideways.info["exif"] = tagged(orientation)
    stored, _ = prepare_image(data, MediaOptions())
    assert distance(as_tfds_decodes(stored), ImageOps.exif_transpose(sideways)) < 4
    assert prepare_image(stored, MediaOptions()) == (stored, None)


def test_the_orientation_is_read_from_truncated_exif():
    exif = Image.Exif()
    exif.update({0x010F: "The name of the camera's maker", 0x0112: 6})
    stored, change = prepare_image(jpeg(exif=exif.tobytes()[:-20]), MediaOptions())
    assert (stored, change) == prepare_image(jpeg(exif=tagged(6)), MediaOptions())
    assert change == "turned upright"


def test_an_option_keeps_a_sideways_image():
    data = jpeg(exif=tagged(6))
    assert prepare_image(data, MediaOptions(keep_orientation=True)) == (data, None)


def test_real_sideways_photos_come_out_alike(shared_data):
    paths = sorted((shared_data / "exif").glob("*.jpg"))
    upright, *others = (pixels(prepare_image(p.read_bytes(), MediaOptions())[0]) for p in paths)
    assert len(others) == 7
    assert all(distance(other, upright) < 5 for other in others)


def png_claiming(width, height):
    data = encoded(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BROKEN = [
    ("empty file", b""),
    ("truncated JPEG", jpeg()[:-200]),
    ("truncated JPEG", jpeg()[:100]),
    ("truncated JPEG", with_segment(jpeg(), 0xE1, b"thumbnail\xff\xd9")[:-200]),
    ("truncated PNG", encoded(PICTURE, "PNG")[:-200]),
    ("truncated PNG", encoded(PICTURE, "PNG")[:-1]),
    ("truncated GIF", encoded(PICTURE, "GIF")[:-900]),
    ("web page", b"\n<!DOCTYPE html><title>404</title>"),
    ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:0"),
    ("corrupt HEIF", b"\0\0\0\x18ftypheic"),
    ("not an image", b"PK\3\4"),
    ("limit of 178 megapixels", jpeg().replace(b"\x08\0\x40\0\x60", b"\x08\x40\0\x40\0")),
    ("limit of 178 megapixels", png_claiming(20_000, 20_000)),
    ("not within 0 to 1", encoded(GRAY.convert("F"), "TIFF")),
]


@CHECKS
@pytest.mark.parametrize(("reason", "data"), BROKEN, ids=[reason for reason, _ in BROKEN])
def test_a_broken_image_gets_its_reason(reason, data, check):
    with pytest.raises(BadInputError, match=reason):
        prepare_image(data, MediaOptions(check=check))


HOLLOW = jpeg()[:-600] + b"\xff\xd9"
PNG = encoded(PICTURE, "PNG")


@pytest.mark.parametrize(
    "data",
    [
        HOLLOW,
        HOLLOW.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        KEPT["a later JFIF"][:-600] + b"\xff\xd9",
        KEPT["odd scan parameters"][:-600] + b"\xff\xd9",
        jpeg(progressive=True)[:-600] + b"\xff\xd9",
        PNG[:-15] + bytes([PNG[-15] ^ 1]) + PNG[-14:],
    ],
    ids=["JPEG", "behind junk", "behind JFIF", "behind a scan", "progressive", "PNG checksum"],
)
def test_only_the_full_check_finds_damage_inside(data):
    assert prepare_image(data, MediaOptions(check="header")) == (data, None)
    with pytest.raises(BadInputError, match="corrupt"):
        prepare_image(data, MediaOptions())


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(("size", "shrunk"), [((900, 600), (96, 64)), ((70, 140), (64, 128))])
def test_short_side_shrinks_and_keeps_the_shape(size, shrunk, kind):
    large = picture(size=size)
    stored, change = prepare_image(encoded(large, kind), MediaOptions(short_side=64))
    assert (change, stored[:2]) == ("shrunk", b"\xff\xd8")
    assert distance(pixels(stored), large.resize(shrunk)) < 3


def test_short_side_never_enlarges_and_quality_re_encodes():
    assert prepare_image(jpeg(), MediaOptions(short_side=256)) == (jpeg(), None)
    stored, _ = prepare_image(jpeg(), MediaOptions(short_side=256, quality=30))
    assert len(stored) < len(jpeg())
    assert distance(pixels(stored), PICTURE) < 5


def test_a_hundred_megapixel_panorama_is_kept():
    data = encoded(Image.new("L", (25_000, 4_000), 128), progressive=True)
    assert prepare_image(data, MediaOptions()) == (data, None)


@pytest.mark.parametrize("case", ["RGB", "progressive", "restart markers", "PNG", "palette PNG"])
@given(st.randoms(use_true_random=False))
def test_whatever_the_full_check_keeps_decodes_in_tensorflow(case, random):
    data = bytearray(KEPT[case])
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)
    try:
        stored, _ = prepare_image(bytes(data), MediaOptions())
    except BadInputError:
        return
    assert tf.image.decode_image(stored, channels=3).shape == decode_image(stored).shape
