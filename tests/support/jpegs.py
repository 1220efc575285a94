"""Generates JPEGs, and decodes parts of them with the native code."""

import numpy as np
from hypothesis import strategies as st

from shardwright.media.image.jpeg import fast_path
from tests.support import samples

JPEGS = st.builds(
    lambda seed, size, noise, mode, **options: samples.encoded(
        samples.picture(seed, size, noise).convert(mode), **options
    ),
    st.integers(0, 99),
    st.tuples(st.integers(5, 130), st.integers(1, 90)),
    st.sampled_from([0, 20, 240]),
    st.sampled_from(["RGB", "RGB", "RGB", "L"]),
    quality=st.sampled_from([5, 75, 100]),
    subsampling=st.integers(0, 2),
    optimize=st.booleans(),
    restart_marker_blocks=st.sampled_from([0, 0, 1, 7]),
)


def decoded_box(data, left, top, right, bottom, shrink=1, portable=False):
    out = np.empty((bottom - top, right - left, 3), np.uint8)
    valid = fast_path.decode(data, (left, top, right, bottom), out, shrink, portable)
    return out if valid else None
