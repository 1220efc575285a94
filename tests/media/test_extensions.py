"""An installation works without the C extensions, so only a test can notice a failed compile."""

from shardwright.media.audio import codec
from shardwright.media.image import jpeg


def test_the_c_extensions_are_built():
    built = {module.__name__: bool(module.fast_path) for module in (jpeg, codec)}
    assert all(built.values()), f"{built}: run `pip install -v -e .` to see the compiler's errors"
