"""The first half of encoding an example with TFDS's features: what `encode_example` does.

It runs as soon as an example is yielded, since a generator may then change its arrays or delete its
files. The result has one value for each key of the record, and shares nothing with the example.
Common features take a shortcut when the value is of a usual type. Everything else goes through the
feature's own code, so the result is always what TFDS would store.

Only TFDS's own features run on other threads. A user's subclass may keep state, such as a
vocabulary, so it runs in the order of the examples unless the user declares it stateless.
"""

import copy
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import image_feature, sequence_feature
from tensorflow_datasets.core.utils import py_utils

from shardwright import storage
from shardwright.formats.tfds.serialized import is_stock

# Takes the value of a feature, and returns a value for each of its keys.
Capture = Callable[[Any], list[Any]]
# Starts a call that releases the GIL, given the bytes that it holds. Returns a future or a result.
Submit = Callable[[int, Callable[..., Any], tuple[Any, ...]], Any]

_INT64 = range(-(2**63), 2**63)
VALUE_BYTES = 16  # About what a small value adds to a record.


class Postponed(NamedTuple):
    """A call of a user's feature, which may be made in another process."""

    feature: int
    value: Any


class Capturer:
    """Captures the examples of one FeaturesDict, on one thread.

    Args:
      is_stateless: whether the user's own features may be called in any order and any process.

    Attributes:
      infos: TFDS's description of each key of the record, in the order of the captured values.
      size: about how many bytes the captured values hold. The caller resets it.
      users_features: the features that `Postponed` calls refer to.
    """

    def __init__(self, features: Any, submit: Submit, is_stateless: bool = False) -> None:
        self.infos: dict[str, Any] = py_utils.flatten_nest_dict(features.get_serialized_info())
        self.size = 0
        self.users_features: list[Any] = []
        self._submit, self._is_stateless = submit, is_stateless
        self.capture = self._compile(features)

    def _compile(self, feature: Any) -> Capture:
        general = self._general(feature)
        shortcuts: dict[type, Callable[[Any, Capture], Capture]] = {
            tfds_features.FeaturesDict: self._record,
            tfds_features.Sequence: self._sequence,
            tfds_features.Dataset: self._sequence,
            tfds_features.Video: self._video,
            tfds_features.Audio: self._audio,
            tfds_features.Image: self._image,
            tfds_features.Text: self._text,
            tfds_features.ClassLabel: self._label,
            tfds_features.Tensor: self._tensor,
        }
        for kind, make in shortcuts.items():
            if is_stock(feature, "encode_example", kind) and _has_stock_layout(feature):
                return make(feature, general)
        is_stock_code = type(feature).encode_example.__module__.startswith(tfds_features.__name__)
        return general if is_stock_code else self._users_feature(feature, general)

    def _general(self, feature: Any) -> Capture:
        keys = list(py_utils.flatten_nest_dict({"": feature.get_serialized_info()}))

        def capture(value: Any) -> list[Any]:
            encoded = py_utils.flatten_nest_dict({"": feature.encode_example(value)})
            return [self._copy(encoded[key]) for key in keys]

        return capture

    def _copy(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._copy, value))
        if isinstance(value, bytes | str):
            self.size += len(value)
            return value
        self.size += getattr(value, "nbytes", VALUE_BYTES)
        return copy.deepcopy(value)

    def _record(self, feature: Any, general: Capture) -> Capture:
        parts = [(name, self._compile(child)) for name, child in feature.items()]
        names = {name for name, _ in parts}

        def capture(record: Any) -> list[Any]:
            if type(record) is not dict or record.keys() != names:
                return general(record)
            values = []
            for name, capture_part in parts:
                try:
                    values += capture_part(record[name])
                except Exception as error:
                    error.add_note(f"In the feature {name!r}.")
                    raise
            return values

        return capture

    def _sequence(self, feature: Any, general: Capture) -> Capture:
        element, length = feature.feature, feature._length
        capture_element, is_dataset = (
            self._compile(element),
            isinstance(feature, tfds_features.Dataset),
        )
        dtype = (
            _plain_dtype(element)
            if not is_dataset and not getattr(element, "shape", True)
            else None
        )

        def capture(value: Any) -> list[Any]:
            if dtype and dtype.kind in "iuf" and type(value) in (list, np.ndarray):
                numbers = np.asarray(value)
                is_exact = numbers.dtype.kind in "iuf" and np.can_cast(
                    numbers.dtype, dtype, "same_kind"
                )
                if is_exact and numbers.ndim == 1 and length in (None, len(numbers)):
                    self.size += numbers.nbytes
                    return [np.array(value, dtype)]
            is_listed = is_dataset and not isinstance(value, dict)
            elements = value if is_listed else sequence_feature.transpose_dict_list(value)
            rows = list(map(capture_element, elements))
            if not rows:
                return general([])
            if not is_dataset and length not in (None, len(rows)):
                raise ValueError(f"the sequence has {len(rows)} elements, not {length}")
            return list(map(list, zip(*rows, strict=True)))

        return capture

    def _video(self, feature: Any, general: Capture) -> Capture:
        frames, file = self._sequence(feature, general), self._media_file(feature, general)
        return lambda value: (frames if type(value) in (list, np.ndarray) else file)(value)

    def _audio(self, feature: Any, general: Capture) -> Capture:
        return self._media_file(feature, general)

    def _media_file(self, feature: Any, general: Capture) -> Capture:
        """TFDS decodes audio and video files with ffmpeg, so several can be decoded at once."""
        submit = self._submitter(feature)

        def capture(value: Any) -> list[Any]:
            if not isinstance(value, str | os.PathLike) or not os.path.isfile(value):
                return general(value)
            data = pathlib.Path(value).read_bytes()
            self.size += 10 * len(data)  # It is larger once it is decoded.
            return [submit(len(data), _encode_copy, (feature, os.fspath(value), data))]

        return capture

    def _image(self, feature: Any, general: Capture) -> Capture:
        encoder, submit = feature._image_encoder, self._submitter(feature)
        is_float = type(encoder) is not image_feature._ImageEncoder

        def capture(value: Any) -> list[Any]:
            if type(value) is np.ndarray:
                pixels = value.copy()
                self.size += pixels.nbytes
                return [submit(pixels.nbytes, _encode_pixels, (feature, pixels))]
            if not is_float and isinstance(value, str | os.PathLike) and _can_read(value):
                value = storage.read(storage.absolute(value))
            if is_float or type(value) is not bytes:
                return general(value)
            self.size += len(value)
            return [value]

        return capture

    def _text(self, feature: Any, general: Capture) -> Capture:
        if feature.encoder:
            return self._users_feature(feature, general)

        def capture(value: Any) -> list[Any]:
            if type(value) is str:
                value = value.encode()
            elif type(value) is not bytes:
                return general(value)
            self.size += len(value)
            return [value]

        return capture

    def _label(self, feature: Any, general: Capture) -> Capture:
        encode = feature.encode_example
        return lambda value: [encode(value)] if type(value) in (str, int) else general(value)

    def _tensor(self, feature: Any, general: Capture) -> Capture:
        dtype, shape = _plain_dtype(feature), tuple(feature.shape)
        if dtype is None:
            return general
        # A Python number of this type needs no conversion.
        exact = None if shape else {"int64": int, "float32": float, "bool": bool}.get(dtype.name)

        def capture(value: Any) -> list[Any]:
            if type(value) is exact and (exact is not int or value in _INT64):
                self.size += VALUE_BYTES
                return [value]
            if (
                type(value) is np.ndarray
                and value.dtype == dtype
                and not dtype.hasobject
                and value.shape == shape
            ):
                self.size += value.nbytes
                return [value.copy()]
            return general(value)

        return capture

    def _submitter(self, feature: Any) -> Submit:
        """A subclass that inherits `encode_example` may still override a method that it calls."""
        is_stock_class = type(feature).__module__.startswith(tfds_features.__name__)
        return self._submit if is_stock_class or self._is_stateless else _call_now

    def _users_feature(self, feature: Any, general: Capture) -> Capture:
        if not self._is_stateless or isinstance(feature.get_serialized_info(), dict):
            return general
        number = len(self.users_features)
        self.users_features.append(feature)

        def capture(value: Any) -> list[Any]:
            if _is_self_contained(value):
                return [Postponed(number, self._copy(value))]
            return general(value)

        return capture


def has_only_plain_values(features: Any) -> bool:
    """Whether they are a dict of TFDS's own classes that store numbers and text as they are."""

    def is_plain(feature: Any) -> bool:
        kind = type(feature)
        if kind is tfds_features.FeaturesDict:
            return bool(len(feature)) and all(map(is_plain, feature.values()))
        if kind is tfds_features.Sequence:
            return is_plain(feature.feature)
        if kind is tfds_features.Text:
            return not feature.encoder
        if kind not in (tfds_features.Tensor, tfds_features.Scalar, tfds_features.ClassLabel):
            return False
        is_double = feature._encoding.value == "bytes" and feature.np_dtype == np.float64
        is_as_given = is_double or not feature._encoded_to_bytes
        return is_as_given and not (feature.shape or feature._optional)

    return type(features) is tfds_features.FeaturesDict and is_plain(features)


def _call_now(size: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _has_stock_layout(feature: Any) -> bool:
    return type(feature).get_serialized_info.__module__.startswith(tfds_features.__name__)


def _plain_dtype(feature: Any) -> np.dtype | None:
    """Returns the type of a Tensor that is stored as it is given."""
    is_plain = is_stock(feature, "encode_example", tfds_features.Tensor) and _has_stock_layout(
        feature
    )
    if not is_plain or feature._encoded_to_bytes or feature._dynamic_shape:
        return None
    return np.dtype(feature._serialized_dtype)


def _can_read(path: Any) -> bool:
    """Whether our storage can, which needs no TensorFlow for a bucket."""
    path = os.fspath(path)
    return storage.is_absolute(path) or "://" not in path


def _encode_pixels(feature: Any, pixels: np.ndarray) -> bytes:
    from shardwright.media.image import png_encoder  # Late: it loads OpenCV.

    if feature.encoding_format in (None, "png") and pixels.ndim == 3:
        image_feature._validate_np_array(pixels, shape=feature.shape, dtype=feature.np_dtype)
        # TFDS stores the four bytes of a float as the channels of an RGBA image.
        stored = pixels.view(np.uint8) if pixels.dtype == np.float32 else pixels
        if png_encoder.can_encode(stored):
            return png_encoder.encode_png(stored)
    return feature.encode_example(pixels)


def _encode_copy(feature: Any, path: str, data: bytes) -> Any:
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        (copied := pathlib.Path(folder, os.path.basename(path))).write_bytes(data)
        try:
            return feature.encode_example(os.fspath(copied))
        except Exception as error:
            error.add_note(f"The file is a copy of {path}.")
            raise


def _is_self_contained(value: Any) -> bool:
    """Whether a value is plain data, and names no file that may be gone by the time it is used."""
    if type(value) in (str, bytes):
        return not os.path.exists(value)
    if type(value) is list:
        return all(map(_is_self_contained, value))
    return type(value) in (int, float, bool) or (
        type(value) is np.ndarray and value.dtype != object
    )
