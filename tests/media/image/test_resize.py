import numpy as np
import pytest
from PIL import Image

from shardwright.media import MediaOptions
from shardwright.media.image import crops, jpeg, prepare, resize
from tests.support import samples


def task(pixels, edges, flip, antialias, out, shape=None):
    height, width = shape or pixels.shape[:2]
    return crops.Task(pixels, (0, 0, width, height), 0, edges, flip, antialias, out, out.shape[:2])


@pytest.mark.parametrize("antialias", [False, True])
def test_the_extension_gives_the_pixels_of_pillow_and_opencv(antialias):
    random = np.random.default_rng(0)
    for number in range(600):
        height, width, *shape = np.exp(random.uniform(0, 5.5, 4)).astype(int).tolist()
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        pixels[: height // 3] = 255
        left, top, right, bottom = (random.integers(0, 4, 4) / 8 * (number % 2)).tolist()
        how = (left, top, width - right, height - bottom), number % 3 == 0, antialias
        found, wanted = np.empty((2, *shape, 3), np.uint8)
        if crops.run_natively([task(pixels, *how, found)]) != [None]:
            pytest.skip("this processor has no AVX2")
        resize.resize_into(wanted, pixels, *how)
        assert np.array_equal(found, wanted), (pixels.shape, shape, np.mean(found != wanted))


@pytest.mark.parametrize(
    ("shape", "edges"), [((4, 5), (0, 0, 4, 4)), ((4, 4), (0, 0, 5, 4)), ((4, 4), (2, 0, 2, 4))]
)
def test_the_extension_refuses_to_read_outside_its_input(shape, edges):
    pixels, out = np.zeros((4, 4, 3), np.uint8), np.zeros((2, 2, 3), np.uint8)
    with pytest.raises(ValueError, match="not of its size, or the edges"):
        jpeg.fast_path.decode_crops([task(pixels, edges, False, False, out, shape)])


def test_a_shrunk_jpeg_has_the_bytes_that_pillow_gives():
    random = np.random.default_rng(0)
    for number in range(150):
        size = np.exp(random.uniform(1, 6, 2)).astype(int).tolist()
        data = samples.encoded(samples.picture(number, size, noise=240), quality=95)
        short_side = int(random.integers(max(1, min(size) // 4 + 1), min(size)))
        options = MediaOptions(short_side=short_side, quality=[None, 1, 60, 100][number % 4])
        wanted = Image.fromarray(samples.pixels(data))
        wanted = wanted.resize(prepare.target_size(wanted.size, options), Image.Resampling.BICUBIC)
        stored, _ = prepare.prepare_image(data, options)
        assert stored == samples.encoded(wanted, quality=options.quality or 90), (size, short_side)
