"""Built from native/antialias.c."""

import numpy as np

def resize(
    pixels: np.ndarray,
    shape: tuple[int, ...],
    edges: tuple[float, float, float, float],
    flip: bool,
    out: np.ndarray,
    out_shape: tuple[int, ...],
    /,
) -> bool:
    """Fills `out` as Pillow's bilinear resize would, or declines on a processor without AVX2.

    Both arrays are contiguous RGB, and each shape is (height, width).
    """
