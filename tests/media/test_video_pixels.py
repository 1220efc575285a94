"""Depth keeps its values, and pictures are as a player shows them, however they are read."""

from fractions import Fraction

import numpy as np
import pytest

import shardwright
from shardwright import BuildError, UnsupportedInputError, UsageError
from shardwright.builders.video_sequences import VideoSequences
from shardwright.media.video import clips
from shardwright.media.video.codec import VideoCodec
from tests.support import movies, samples

CODEC = VideoCodec("video")
ORANGE = np.array([0.8, 0.4, 0.15])
# The weights of red and blue in the luma.
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
PQ, HLG = 16, 18
H264 = {"container": "mp4", "codec": "libx264", "options": {"qp": "0", "preset": "ultrafast"}}


def build(folder, inputs, **options):
    source = samples.write_files(folder / "in", inputs)
    return samples.build(source, folder / "out", VideoSequences, **options)


def luma_and_chroma(rgb, weights):
    (red, green, blue), (of_red, of_blue) = rgb, weights
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    return luma, (blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)


def flat(signal, size=(32, 16), **how):
    """Returns a video of one color, in 10 bits of the limited range."""
    levels = 64 + 876 * signal[0], 512 + 896 * signal[1], 512 + 896 * signal[2]
    planes = [np.full(size[::-1], round(level), np.uint16) for level in levels]
    return movies.lossless([planes], "yuv444p10le", **how)


def shown(data):
    """Returns the first frame, which must be the same in a clip as in the whole video."""
    frame = CODEC.decode(data)[0]
    assert np.array_equal(clips.read_frames(data, lambda _: [0], np.array)[1][0], frame)
    return frame


def color_of(data):
    return shown(data)[8, 8].astype(int)


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hdr(rgb, curve=PQ):
    signal = luma_and_chroma(rgb, BT2020)
    return flat(signal, colorspace=9, color_primaries=9, color_trc=curve, **H264)


def depth(bits, order="le", **how):
    values = np.random.default_rng(bits).integers(2**bits, size=(3, 18, 22), dtype=np.uint16)
    planes = [[each.astype(">u2" if order == "be" else "<u2")] for each in values]
    return values[..., None], movies.lossless(planes, f"gray{bits}{order}", **how)


@pytest.mark.parametrize(
    ("bits", "how"),
    [(10, {}), (12, {}), (16, {}), (16, {"order": "be", "container": "mov", "codec": "png"})],
)
def test_depth_decodes_to_its_values(bits, how):
    values, data = depth(bits, **how)
    assert shown(data).dtype == np.uint16
    assert np.array_equal(CODEC.decode(data), values)


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("image/encoded", {"short_side": 8}),
        ("image/encoded", {"config": "avro"}),
        ("video", {"video_layout": "file"}),
        ("video", {"video_layout": "file", "config": "avro"}),
    ],
)
def test_a_dataset_of_depth_has_its_values(feature, options, tmp_path):
    values, data = depth(12)
    ds = shardwright.open(build(tmp_path, {"a.mkv": data}, **options).path, decode=True)
    for found in (ds[0][feature], next(iter(ds.to_tf()))[feature]):
        assert np.asarray(found).dtype == np.uint16
        assert np.array_equal(found, values)
    with pytest.raises(UsageError, match="8-bit"):
        shardwright.VideoLoader(ds)


@pytest.mark.parametrize("layout", ["video", "file"])
def test_depth_among_pictures_is_named(layout, tmp_path):
    inputs = {"a.mp4": movies.movie(2), "b.mkv": depth(16)[1]}
    with pytest.raises(BuildError, match=r"b\.mkv: it is gray of over 8 bits"):
        build(tmp_path, inputs, video_layout=layout)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize(("ratio", "width"), [(Fraction(2), 72), (Fraction(8, 9), 32)])
def test_pixels_become_square(container, ratio, width):
    how = {**H264, "container": container}
    data = flat((0.5, 0, 0), (36, 16), sample_aspect_ratio=ratio, **how)
    assert shown(data).shape == (16, width, 3)


def test_the_short_side_is_that_of_the_stretched_frame(tmp_path):
    data = flat((0.5, 0, 0), (32, 48), sample_aspect_ratio=Fraction(3), **H264)
    (video,) = samples.examples(build(tmp_path, {"a.mp4": data}, short_side=24), decode=True)
    assert video["image/encoded"][0].shape == (24, 48, 3)


@pytest.mark.parametrize(
    ("size", "weights", "tags"),
    [
        ((720, 576), BT601, {}),
        ((480, 640), BT601, {}),
        ((1280, 534), BT709, {}),
        ((720, 1280), BT709, {}),
        ((1280, 720), BT601, {"colorspace": 6}),
        ((32, 16), BT709, {"colorspace": 1}),
    ],
)
def test_the_matrix_is_that_of_the_tag_or_else_of_the_size(size, weights, tags):
    data = flat(luma_and_chroma(ORANGE, weights), size, **tags, **H264)
    assert abs(color_of(data) - 255 * ORANGE).max() < 3


def test_ycgco_is_read():
    red, green, blue = ORANGE
    chroma = np.array([green / 2 - (red + blue) / 4, (red - blue) / 2]) * 876 / 896
    data = flat((green / 2 + (red + blue) / 4, *chroma), colorspace=8, **H264)
    assert abs(color_of(data) - 255 * ORANGE).max() < 2


def test_constant_luminance_is_read():
    light = ((ORANGE + 0.099) / 1.099) ** (1 / 0.45)
    luma = 1.099 * luma_and_chroma(light, BT2020)[0] ** 0.45 - 0.099
    signal = luma, (ORANGE[2] - luma) / 1.9404, (ORANGE[0] - luma) / 0.9936
    assert abs(color_of(flat(signal, colorspace=10, **H264)) - 255 * ORANGE).max() < 2


@pytest.mark.parametrize("layout", ["video", "file"])
def test_another_matrix_is_called_unsupported(layout, tmp_path):
    data = flat((0.5, 0, 0), colorspace=14, **H264)
    with pytest.raises(UnsupportedInputError):
        CODEC.decode(data)
    with pytest.raises(BuildError, match=r"a\.mp4: unsupported color matrix \(ICtCp\)"):
        build(tmp_path, {"a.mp4": data}, video_layout=layout)


def test_hdr_has_a_bright_white_and_keeps_its_highlights_apart():
    levels = [color_of(hdr(pq([nits] * 3)))[1] for nits in (0, 26, 203, 400, 1000, 10_000)]
    assert np.allclose(levels, [0, 108, 226, 241, 250, 255], atol=2)
    # ITU-R BT.2408 puts a gray card and a white page at these levels of HLG.
    in_hlg = [color_of(hdr([signal] * 3, HLG))[1] for signal in (0.38, 0.75)]
    assert np.allclose(in_hlg, levels[1:3], atol=2)


def test_hdr_gives_back_the_colors_of_an_ordinary_screen(tmp_path):
    wanted = 0.9 * ORANGE
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    data = hdr(pq(203 * np.dot(to_bt2020, wanted**2.4)))
    assert abs(color_of(data) - 255 * wanted).max() < 4
    for layout in ("video", "file"):
        ds = shardwright.open(build(tmp_path / layout, {"a.mp4": data}, video_layout=layout).path)
        (batch,) = shardwright.VideoLoader(ds, frames=1, size=8, crop="none")
        assert abs(batch["video"] - 255 * wanted).max() < 5


def test_a_file_named_ogg_is_a_video_if_it_has_pictures(tmp_path):
    files = {"a.ogg": movies.movie(3, "ogv"), "b.mp4": movies.movie(3), "c.ogg": b"OggS"}
    assert len(samples.examples(build(tmp_path, files))) == 2
