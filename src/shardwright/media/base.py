"""The interface of a media codec, and the options of a build that concern media."""

import abc
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, ClassVar

# The bytes to store, and a description of the change if they differ from the input.
Prepared = tuple[bytes, str | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MediaOptions:
    """The build settings that have the same names."""

    check: str = "full"
    short_side: int | None = None
    quality: int | None = None
    keep_orientation: bool = False
    restart_markers: bool = False
    turn_upright: bool = False
    allow_loss: bool = False


@dataclasses.dataclass(frozen=True)
class Codec(abc.ABC):
    """Handles the values of one feature. Its attributes are those of the feature's `Field`."""

    MEASURES: ClassVar[tuple[str, ...]]
    HAS_ENCODINGS: ClassVar[bool] = False  # Whether the statistics count each encoding.

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    sample_rate: int | None = None
    array_format: str | None = None
    is_mask: bool = False

    def encode(self, value: Any) -> bytes:
        """Returns the encoded file for a user's value. A subclass also accepts arrays."""
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if hasattr(value, "read"):
            return value.read()
        if isinstance(value, str | os.PathLike):
            raise TypeError(
                f"feature {self.name!r} got the path {value}. List that file in the item and give "
                "its entry of `files`, so that a rerun notices when it changes"
            )
        raise TypeError(f"feature {self.name!r} takes bytes or a file, not {type(value).__name__}")

    @abc.abstractmethod
    def prepare(self, data: bytes, options: MediaOptions) -> Prepared:
        """Checks an encoded file for a build, and converts it if necessary."""

    def vouch(self, values: Sequence[bytes], options: MediaOptions) -> list[bool]:
        """Checks many files at once. It is True for one only if `prepare` would return it as it is.

        False says nothing about a file, which must then go through `prepare`.
        """
        return [False] * len(values)

    @abc.abstractmethod
    def decode(self, data: bytes) -> Any:
        """Decodes a stored file to a NumPy array."""

    @abc.abstractmethod
    def measure(self, data: bytes) -> tuple[tuple[int, ...], str | None]:
        """Returns a value for each of `MEASURES`, and the encoding if `HAS_ENCODINGS` is set."""
