import io

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from shardwright.media.image.png_encoder import encode_png
from shardwright.schema.field import Field
from tests.support import samples

SHAPES = st.tuples(st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 3, 4]))


@hypothesis.given(arrays.arrays(st.sampled_from([np.uint8, np.uint16]), SHAPES))
def test_tensorflow_decodes_the_same_pixels(pixels):
    decoded = tf.io.decode_png(encode_png(pixels), dtype=pixels.dtype).numpy()
    np.testing.assert_array_equal(decoded, pixels)


def flat_scene():
    pixels = np.full((128, 128, 3), 200, np.uint8)
    pixels[30:70, 20:90], pixels[80:, :, 1] = (250, 10, 10), np.arange(128)
    return pixels


@pytest.mark.parametrize(
    "pixels",
    [
        np.asarray(samples.picture(size=(128, 128))),
        flat_scene(),
        np.tile(np.asarray(samples.picture(size=(16, 16), noise=90)), (8, 8, 1)),
    ],
    ids=["photo", "flat", "texture"],
)
def test_it_is_about_as_small_as_tensorflows(pixels):
    assert len(encode_png(pixels)) < 1.12 * len(tf.io.encode_png(pixels).numpy())


@pytest.mark.parametrize(("declared", "stored"), [(None, "PNG"), ("jpeg", "JPEG")])
def test_pixels_are_stored_in_the_declared_format(declared, stored):
    pixels = np.asarray(samples.picture())
    data = Field("image", "image", array_format=declared).codec().encode(pixels)
    assert Image.open(io.BytesIO(data)).format == stored
    assert samples.distance(samples.pixels(data), pixels) < (3 if declared else 1e-9)
