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

def check_pngs(files: list[bytes], /) -> list[bool]:
    """Says for each whether it is a whole PNG of 8-bit gray, RGB or a palette, with no EXIF."""

def add_restarts(data: bytes, spacing: int, /) -> bytes | None:
    """The same coefficients, with a restart marker about every `spacing` bytes."""
