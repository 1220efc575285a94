import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardwright.media.image import crops, jpeg
from shardwright.media.image.jpeg import Box
from tests.support import samples

DRAWS = st.lists(st.floats(0, 1, exclude_max=True), min_size=crops.DRAWS, max_size=crops.DRAWS)


@given(DRAWS, st.integers(1, 5000), st.integers(1, 5000))
def test_a_crop_lies_inside_any_image(draws, width, height):
    left, top, right, bottom = crops.random_box(draws, width, height)
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_crops_cover_the_stated_areas_shapes_and_places():
    draws = np.random.default_rng(0).random((4000, crops.DRAWS))
    left, top, right, bottom = np.array([crops.random_box(each, 1000, 1000) for each in draws]).T
    area, ratio = (right - left) * (bottom - top) / 1e6, (right - left) / (bottom - top)
    assert 0.049 < area.min() < 0.055
    assert area.max() > 0.97
    assert 0.745 < ratio.min() < 0.76
    assert 1.32 < ratio.max() < 1.335
    # Up to 3/4 of the area every shape fits, so the area is uniform there.
    counts, _ = np.histogram(area, bins=7, range=(0.05, 0.75))
    assert counts.max() < 1.25 * counts.min()
    assert np.mean(left + right) == pytest.approx(1000, rel=0.02)
    assert np.mean(top + bottom) == pytest.approx(1000, rel=0.02)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("side", [400, 224, 100, 48, 20], ids=str)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"kind": "PNG"}], ids=str)
def test_the_output_is_pillows_crop_and_resize(options, side, flip, native, monkeypatch):
    if not native:
        monkeypatch.setattr(jpeg, "fast_path", None)
    data = samples.encoded(samples.picture(3, (501, 375), noise=0), **options)
    box = Box(101, 37, 433, 290)
    wanted = Image.fromarray(samples.pixels(data)).crop(box).resize((side, side), Image.BILINEAR)
    out = np.empty((side, side, 3), np.uint8)
    crops.decode_into(out, data, lambda width, height: box, flip)
    assert samples.distance(out[:, ::-1] if flip else out, wanted) < 1.5


def differences_from_pillow(data, draws, antialias):
    """Against a plain decode, crop and resize. Pillow's `transform` does not antialias."""
    whole = Image.fromarray(samples.pixels(data))
    crop = whole.crop(crops.random_box(draws, *whole.size))
    if antialias or min(crop.size) >= 2 * 224:
        wanted = crop.resize((224, 224), Image.BILINEAR)
    else:
        wanted = crop.transform((224, 224), Image.EXTENT, (0, 0, *crop.size), Image.BILINEAR)
    out = np.empty((224, 224, 3), np.uint8)
    crops.decode_into(out, data, functools.partial(crops.random_box, draws), False, antialias)
    return np.abs(out.astype(int) - np.asarray(wanted)), min(crop.size)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_sharp_noise_is_within_one_level_of_pillow(subsampling, antialias):
    data = samples.encoded(samples.picture(1, (600, 440), noise=200), subsampling=subsampling)
    for draws in np.random.default_rng(0).random((12, crops.DRAWS)):
        assert differences_from_pillow(data, draws, antialias)[0].max() <= 1


@pytest.mark.parametrize("antialias", [False, True])
def test_real_photos_are_within_the_stated_tolerance(shared_data, antialias):
    random, scaled = np.random.default_rng(0), []
    for number, path in enumerate(sorted((shared_data / "imagenet").iterdir())):
        if number % 8 and min(Image.open(path).size) < 2 * 224:
            continue
        draws = random.random(crops.DRAWS)
        differences, side = differences_from_pillow(path.read_bytes(), draws, antialias)
        if side < (8 if antialias else 2) * 224:
            assert differences.max() <= 1, path
        else:
            scaled.append(differences.mean())
    assert antialias or scaled
    assert max(scaled, default=0) < 4


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_a_shrunk_crop_keeps_its_exact_edges(flip, antialias):
    waves = 128 + 100 * np.sin(np.arange(500) / 25)
    picture = Image.fromarray(((waves + waves[:, None]) / 2).astype(np.uint8)).convert("RGB")
    out, box = np.empty((40, 40, 3), np.uint8), Box(19, 12, 379, 372)
    crops.decode_into(out, samples.encoded(picture, quality=100), lambda *_: box, flip, antialias)
    wanted = picture.crop(box).resize((40, 40), Image.BILINEAR)
    assert samples.distance(out[:, ::-1] if flip else out, wanted) < 0.7
