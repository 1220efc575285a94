"""Built from native/. Each function declines an unusual or a damaged file."""

import numpy as np

from shardwright.media.image.crops import Task

def check(data: bytes, /) -> bool:
    """True if every block of the JPEG decodes."""

def decode(
    data: bytes,
    box: tuple[int, int, int, int],
    out: np.ndarray,
    shrink: int = 1,
    portable: bool = False,
    /,
) -> bool:
    """Fills `out`, of height x width x 3, with the pixels in `box`: left, top, right, bottom.

    The box is of the image at 1/`shrink` of its size. `portable` runs the code for other
    processors, so that tests can reach it.
    """

def decode_crops(tasks: list[Task], /) -> list[bool]:
    """Fills each task's `out`, and says for each whether it did. It needs AVX2."""

def decode_images(files: list[bytes] | list[memoryview], out: np.ndarray, /) -> list[bool]:
    """Fills `out`, of [images, height, width, channels], and says for each file whether it did.

    `out` is uint8 or uint16. It declines a JPEG or PNG of another size or type.
    """

def check_images(files: list[bytes], pixels: bool = True, short_side: int = 0, /) -> list[bool]:
    """Says for each whether it is a whole and upright JPEG, or PNG of 8-bit gray, RGB or a palette.

    Without `pixels` it decodes nothing. Given a `short_side`, it declines any larger image.
    """

def resize_bicubic(
    pixels: np.ndarray, size: tuple[int, int], out: np.ndarray, out_size: tuple[int, int], /
) -> bool:
    """Gives `out` the RGB pixels that Pillow would. Sizes are (width, height). It needs AVX2."""

def add_restarts(data: bytes, spacing: int, /) -> bytes | None:
    """The same coefficients, with a restart marker about every `spacing` bytes."""
