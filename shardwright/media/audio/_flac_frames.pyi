"""Built from native/. Each function declines an unusual or a damaged file."""

import numpy as np

def check(data: bytes, /) -> bool:
    """True if every frame of the FLAC file parses, and has the right checksums."""

def decode(data: bytes, start: int, out: np.ndarray, /) -> bool:
    """Fills `out`, which is contiguous float32, with the interleaved samples from `start` on."""
