"""Built from native/. Each function declines an unusual or a damaged file."""

import numpy as np

def check(data: bytes, /) -> bool:
    """True if every frame of the FLAC file parses, and has the right checksums."""

def decode_spans(spans: list[tuple[bytes | memoryview, int, np.ndarray]], /) -> list[bool]:
    """Fills each contiguous float32 array with a file's interleaved samples from a start on."""
