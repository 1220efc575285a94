"""An installation works without the C extensions, so only a test can notice a failed compile."""

from shardwright.media.audio import codec
from shardwright.media.image import jpeg


def test_both_c_extensions_are_built():
    built = {"jpeg_blocks": bool(jpeg.fast_path), "flac_frames": bool(codec.fast_path)}
    assert all(built.values()), f"{built}: run `pip install -v -e .` to see the compiler's errors"
