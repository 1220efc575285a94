import numpy as np
import pytest
from PIL import Image

from shardwright.media.image import resize


@pytest.mark.parametrize("native", [True, False])
def test_antialiasing_gives_exactly_pillows_pixels_for_any_shapes(native, monkeypatch):
    if not native:
        monkeypatch.setattr(resize, "fast_path", None)
    random = np.random.default_rng(0)
    for number in range(600):
        height, width, new_height, new_width = (
            np.exp(random.uniform(0, 5.5, 4)).astype(int).tolist()
        )
        if height <= new_height and width <= new_width:
            continue
        pixels = random.integers(0, 256, (height, width + 1, 3), np.uint8)[:, 1:]
        pixels[: height // 3] = 255
        left, top, right, bottom = (random.integers(0, 4, 4) / 8 * (number % 2)).tolist()
        edges, flip = (left, top, width - right, height - bottom), number % 3 == 0
        out = np.empty((new_height, new_width, 3), np.uint8)
        resize.resize_into(out, pixels, edges, flip, antialias=True)
        wanted = Image.fromarray(pixels).resize((new_width, new_height), Image.BILINEAR, edges)
        assert np.array_equal(out[:, ::-1] if flip else out, wanted), (pixels.shape, out.shape)


@pytest.mark.parametrize(
    ("shape", "edges"), [((4, 5), (0, 0, 4, 4)), ((4, 4), (0, 0, 5, 4)), ((4, 4), (2, 0, 2, 4))]
)
def test_the_extension_refuses_to_read_outside_its_input(shape, edges):
    pixels, out = np.zeros((4, 4, 3), np.uint8), np.zeros((2, 2, 3), np.uint8)
    with pytest.raises(ValueError, match="not of its size, or the edges"):
        resize.fast_path.resize(pixels, shape, edges, False, out, (2, 2))
