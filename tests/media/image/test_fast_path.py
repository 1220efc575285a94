"""The native JPEG path must agree with libjpeg-turbo, on valid files and on damaged ones."""

import random

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st

from shardwright.media.image import jpeg
from shardwright.media.image.jpeg import fast_path
from tests.support import samples
from tests.support.jpegs import JPEGS, decoded_box


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@given(data=JPEGS, seed=st.integers(0, 999))
def test_any_box_has_libjpeg_turbos_exact_pixels(shrink, data, seed):
    chooser, header = random.Random(seed), jpeg.check_header(data)
    if shrink > 1 and min(header.width, header.height) < 8 * shrink:
        data = samples.jpeg(seed, (64 + header.width, 64 + header.height), subsampling=seed % 3)
    wanted = jpeg.decode(data, jpeg.check_header(data), shrink)
    height, width, _ = wanted.shape
    assert fast_path.check(data)
    for portable in (False, True):
        found = decoded_box(data, 0, 0, width, height, shrink, portable)
        np.testing.assert_array_equal(found, wanted)
    for _ in range(20):
        left, right = sorted(chooser.sample(range(width + 1), 2))
        top, bottom = sorted(chooser.sample(range(height + 1), 2))
        found = decoded_box(data, left, top, right, bottom, shrink)
        assert np.array_equal(found, wanted[top:bottom, left:right])


@given(JPEGS, st.integers(0, 999))
def test_it_passes_no_file_that_libjpeg_turbo_faults(data, seed):
    chooser = random.Random(seed)
    for _ in range(200):
        damaged = bytearray(data)
        at = chooser.randrange(len(data))
        damaged[at : at + chooser.choice([1, 1, 1, 0, 9])] = chooser.randbytes(1)
        damaged = bytes(damaged)
        decoded_box(damaged, 2, 0, 5, 1)
        assert fast_path.add_restarts(damaged, 16) is None or fast_path.check(damaged)
        if fast_path.check(damaged):
            header = jpeg.check_header(damaged)
            assert jpeg.decode(damaged, header).shape == (header.height, header.width, 3)


def test_real_photos_have_libjpeg_turbos_exact_pixels(shared_data):
    for path in sorted((shared_data / "imagenet").iterdir()):
        data = path.read_bytes()
        wanted = simplejpeg.decode_jpeg(data)
        assert fast_path.check(data), path
        assert np.array_equal(decoded_box(data, 0, 0, *wanted.shape[1::-1]), wanted), path
        half = jpeg.decode(data, jpeg.check_header(data), 2)
        assert np.array_equal(decoded_box(data, 0, 0, *half.shape[1::-1], 2), half), path


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}])
def test_unusual_files_are_left_to_libjpeg_turbo(options):
    assert not fast_path.check(samples.jpeg(**options))
    assert decoded_box(samples.jpeg(**options), 0, 0, 8, 8) is None


def test_a_box_outside_the_image_or_the_output_is_refused():
    assert decoded_box(samples.jpeg(), 0, 0, 97, 8) is None
    assert decoded_box(samples.jpeg(), 0, 0, 49, 8, shrink=2) is None
    with pytest.raises(ValueError, match="shrink"):
        decoded_box(samples.jpeg(), 0, 0, 8, 8, shrink=0)
    with pytest.raises(ValueError, match="not of its size"):
        fast_path.decode(samples.jpeg(), (0, 0, 8, 8), np.empty((8, 7, 3), np.uint8))


def test_a_batch_shares_the_tables_of_equal_headers_and_of_no_others():
    files = [samples.jpeg(seed, (40, 24), quality=50 + seed // 3) for seed in range(9)]
    files[4:4] = [files[3][:-40], files[3][:100], samples.jpeg(0, (48, 24), quality=51)]
    out = np.empty((len(files), 24, 40, 3), np.uint8)
    are_done = fast_path.decode_images(files, out)
    assert are_done == [True] * 4 + [False] * 3 + [True] * 5
    for number in np.flatnonzero(are_done):
        assert np.array_equal(out[number], simplejpeg.decode_jpeg(files[number]))
