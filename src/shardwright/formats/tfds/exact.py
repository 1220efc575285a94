"""Makes TFDS's features store the values that they are given, or raise.

TFDS rounds a float64 to 32 bits, and casts other numbers without a check. A TFDS builder keeps
that behaviour, since its records must equal TFDS's. `WriteDataset` does not.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector
from tensorflow_datasets.core.utils import py_utils

from shardwright.formats.tfds.capture import VALUE_BYTES, Capture, Capturer
from shardwright.formats.tfds.features import Audio
from shardwright.formats.tfds.serialized import is_stock
from shardwright.media import MediaOptions
from shardwright.schema.encoding import named_values
from shardwright.schema.field import Field, walk

_DOUBLE = struct.Struct("<d")
_MAX_EXACT_INTEGER = 2**53  # In a float64.
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_HEADERS_ONLY = MediaOptions(check="header")


def exact_features(features: FeatureConnector) -> FeatureConnector:
    """Returns a copy in which each float64 is stored as its bytes, which TFDS reads exactly."""
    exact = _with_packed_doubles(features)
    for key, info in py_utils.flatten_nest_dict({"": exact.get_serialized_info()}).items():
        if np.dtype(info.np_dtype) == np.float64:
            raise ValueError(
                f"TFDS would round the feature {key.lstrip('/')!r} to float32, since only a plain "
                "Tensor or Scalar that is not optional can hold a float64. Declare it as one of "
                "those, with NaN for a missing value, or as float32"
            )
    return exact


def _with_packed_doubles(feature: FeatureConnector) -> FeatureConnector:
    if type(feature) in (tfds_features.Tensor, tfds_features.Scalar):
        info = feature.get_tensor_info()
        if info.np_dtype != np.float64 or info.optional or feature._encoded_to_bytes:
            return feature
        return tfds_features.Tensor(
            shape=info.shape,
            dtype=np.float64,
            encoding="bytes",
            doc=feature.doc,
            minimum=info.minimum,
            maximum=info.maximum,
        )
    if type(feature) is tfds_features.FeaturesDict:
        children = {name: _with_packed_doubles(child) for name, child in feature.items()}
        return tfds_features.FeaturesDict(children, doc=feature.doc)
    if type(feature) in (tfds_features.Sequence, tfds_features.Dataset):
        element = _with_packed_doubles(feature.feature)
        return type(feature)(element, length=feature._length, doc=feature.doc)
    return feature


def with_doubles(fields: Sequence[Field], stored: Sequence[Field] = ()) -> tuple[Field, ...]:
    """Describes each packed float64 of no shape as a number, which has the same bytes.

    Args:
      fields: those of TFDS's features.
      stored: those of the dataset that is compared or added to, which may hold them as tensors.
    """
    if any(map(_is_packed_double, walk(stored))):
        return tuple(fields)
    return tuple(
        Field(field.name, "double")
        if _is_packed_double(field)
        else field.replace(children=with_doubles(field.children))
        for field in fields
    )


def _is_packed_double(field: Field) -> bool:
    is_packed = field.kind == "tensor" and field.packing == "bytes"
    return is_packed and field.dtype == "float64" and not field.shape


class ExactCapturer(Capturer):
    """Raises for a value that TFDS would change, and for audio that is none."""

    def _record(self, feature: Any, general: Capture) -> Capture:
        def capture_other(record: Any) -> list[Any]:
            values = None if type(record) is dict else named_values(record)
            return general(record) if values is None else capture(dict(values))

        capture = super()._record(feature, capture_other)
        return capture

    def _sequence(self, feature: Any, general: Capture) -> Capture:
        capture, element = super()._sequence(feature, general), feature.feature
        is_tensor = is_stock(element, "encode_example", tfds_features.Tensor)
        if not is_tensor or element.shape or element._optional:
            return capture
        dtype = np.dtype(element._serialized_dtype)
        if dtype.kind not in "iuf":
            return capture
        is_packed = element._encoding.value == "bytes"

        def capture_numbers(value: Any) -> list[Any]:
            if not isinstance(value, list | tuple | np.ndarray):
                return capture(value)
            numbers = exactly(value, dtype)
            fits = numbers.ndim == 1 and len(numbers) and feature._length in (None, len(numbers))
            if not (is_packed and fits):
                return capture(numbers)
            self.size += numbers.nbytes
            return [np.ascontiguousarray(numbers).view(f"V{dtype.itemsize}").tolist()]

        return capture_numbers

    def _label(self, feature: Any, general: Capture) -> Capture:
        def checked(value: Any) -> list[Any]:
            is_name = isinstance(value, str | bytes)
            return general(value if is_name else exactly(value, np.dtype(np.int64)).item())

        return super()._label(feature, checked)

    def _audio(self, feature: Any, general: Capture) -> Capture:
        capture, dtype = super()._audio(feature, general), np.dtype(feature.np_dtype)
        return lambda value: capture(
            exactly(value, dtype) if isinstance(value, list | np.ndarray) else value
        )

    def _tensor(self, feature: Any, general: Capture) -> Capture:
        if isinstance(feature, Audio):
            return self._audio_file(feature)
        dtype = np.dtype(feature._serialized_dtype)
        if dtype.kind not in "biuf":
            return super()._tensor(feature, general)
        shape, is_packed = tuple(feature.shape), feature._encoding.value == "bytes"

        def checked(value: Any) -> list[Any]:
            if value is None and feature._optional:
                return general(value)
            numbers = exactly(value, dtype)
            if not (is_packed and numbers.shape == shape):
                return general(numbers)
            self.size += numbers.nbytes
            return [numbers.tobytes()]

        def capture_double(value: Any) -> list[Any]:
            if type(value) is not float:
                return checked(value)
            self.size += VALUE_BYTES
            return [_DOUBLE.pack(value)]

        def capture_float(value: Any) -> list[Any]:
            is_large = type(value) is float and _MAX_FLOAT32 < abs(value) < math.inf
            return checked(value) if is_large else capture(value)

        if is_packed and not shape and dtype == np.float64:
            return capture_double
        capture = super()._tensor(feature, checked)
        return capture_float if not shape and dtype == np.float32 else capture

    def _audio_file(self, feature: Audio) -> Capture:
        codec = Field("audio", "audio", sample_rate=feature.sample_rate).codec()

        def capture(value: Any) -> list[Any]:
            if not isinstance(value, bytes | bytearray | memoryview | np.ndarray):
                raise TypeError(f"audio is a file's bytes, or samples, not {type(value).__name__}")
            data, _ = codec.prepare(codec.encode(value), _HEADERS_ONLY)
            self.size += len(data)
            return [data]

        return capture


def exactly(value: Any, dtype: np.dtype) -> np.ndarray:
    """Returns the value as an array of `dtype`, or raises. Only a float may be rounded."""
    if type(value) is int and dtype.kind in "iu":
        return np.array(value, dtype)  # NumPy checks the range of Python's own integers.
    given = np.asarray(value)
    if given.dtype == dtype and (dtype != np.float64 or isinstance(value, np.ndarray)):
        return given
    if given.dtype.kind in "US" and dtype.kind != "b":
        return np.array(value, dtype)  # It raises unless the text is a number of this type.
    if given.dtype.kind not in "biufO":
        raise TypeError(f"{value!r} cannot be stored as {dtype}")
    # NumPy holds and compares mixed numbers as floats, where Python compares them exactly.
    may_round = given.dtype != object and (dtype.kind != "f" or dtype == np.float64)
    if may_round and (np.abs(given, dtype=np.float64) >= _MAX_EXACT_INTEGER).any():
        given = np.array(value, object)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = given.astype(dtype)
    if given.dtype == object:
        pairs = zip(given.flat, cast.ravel().tolist(), strict=True)
        is_kept = np.array([_is_kept(old, new, dtype) for old, new in pairs], bool)
    elif dtype.kind == "f":
        is_kept = np.isinf(cast) == np.isinf(given)
    else:
        is_kept = cast == given
    if not is_kept.all():
        raise ValueError(f"{given.flat[np.argmin(is_kept)]} does not fit in {dtype}")
    return cast


def _is_kept(given: Any, stored: float, dtype: np.dtype) -> bool:
    if given is None:
        return False
    if isinstance(given, np.generic):
        given = given.item()
    if dtype.kind != "f" or (dtype == np.float64 and isinstance(given, int)):
        return bool(given == stored)
    return math.isinf(stored) == math.isinf(given)
