"""Reads features.json without running code that it names.

TFDS itself imports whatever class the file names, so nothing reaches TFDS before it is checked.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf import json_format
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector
from tensorflow_datasets.core.features.feature import (
    dtype_from_str,
    from_shape_proto,
    to_shape_proto,
)
from tensorflow_datasets.core.proto import feature_pb2

from shardwright import storage
from shardwright.errors import DatasetError

FILE_NAME = "features.json"

Feature: TypeAlias = feature_pb2.Feature

# The names that lead from the top of the features to one of them.
FeaturePath = tuple[str, ...]

_PACKAGE = "tensorflow_datasets.core.features."
# The name of each kind of content in a `Feature`, by the full name of its message.
_CONTENTS = {
    field.message_type.full_name: field.name
    for field in Feature.DESCRIPTOR.oneofs_by_name["content"].fields
}


class KnownFeatures(NamedTuple):
    """The features of a dataset, as far as TFDS's own classes describe them."""

    features: FeatureConnector | None  # It lacks the unknown ones, and is None if all are.
    unknown: list[FeaturePath]


def read(folder: str) -> Feature | None:
    """Returns the content of a folder's features.json, or None if it has none."""
    try:
        text = storage.read(storage.join(folder, FILE_NAME))
    except (FileNotFoundError, NotADirectoryError):
        return None
    with _reporting_damage(folder):
        return _parse(json.loads(text))


def from_json(described: Mapping[str, Any]) -> FeatureConnector:
    """Returns the features, or raises ValueError if one has a class from outside TFDS."""
    parsed = _parse(described)
    for _, part in _walk(parsed):
        if not _class_of(part):
            raise ValueError(
                f"{FILE_NAME} names {part.python_class_name!r}, which is not a TFDS feature"
            )
    return FeatureConnector.from_proto(parsed)


def has_only_tfds_classes(feature: Feature) -> bool:
    return all(_class_of(part) for _, part in _walk(feature))


def known_features(folder: str) -> KnownFeatures:
    """Returns features that describe the folder's records, without importing TensorFlow.

    They are only for `serialized_fields`, since those of audio and video cannot encode or decode.
    """
    described = read(folder)
    if described is None:
        return KnownFeatures(None, [()])
    unknown: list[FeaturePath] = []
    with _reporting_damage(folder):
        features = _known_part(described, (), unknown)
    return KnownFeatures(features, unknown)


def dataset_paths(folder: str) -> list[FeaturePath]:
    """Returns the path of each list that TFDS reads as a nested dataset."""
    described = read(folder)
    parts = _walk(described, into_lists=False) if described else ()
    return [path for path, part in parts if path and _class_of(part) is tfds_features.Dataset]


@contextlib.contextmanager
def _reporting_damage(folder: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        NotImplementedError,
        RecursionError,
        json_format.Error,
    ) as error:
        path = storage.join(folder, FILE_NAME)
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _class_of(feature: Feature) -> type | None:
    """Returns the class of a feature if it is one of TFDS's own. It imports nothing."""
    name = feature.python_class_name
    registered = FeatureConnector._registered_features  # noqa: SLF001
    return registered.get(name) if name.startswith(_PACKAGE) else None


def _walk(
    feature: Feature, path: FeaturePath = (), into_lists: bool = True
) -> Iterator[tuple[FeaturePath, Feature]]:
    """Yields a feature and then its parts. A part that the caller changes is walked as changed."""
    yield path, feature
    for name, child in feature.features_dict.features.items():
        yield from _walk(child, (*path, name), into_lists)
    if into_lists and feature.HasField("sequence"):
        yield from _walk(feature.sequence.feature, path, into_lists)


def _parse(described: Mapping[str, Any]) -> Feature:
    """Returns today's form of a feature, in whichever form a release of TFDS wrote it."""
    feature = Feature()
    if "type" not in described:
        json_format.ParseDict(described, feature, ignore_unknown_fields=True)
    else:
        feature.python_class_name = described["type"]
        content = described["content"]
        if described.get("proto_cls"):
            content = json.loads(content) if isinstance(content, str) else content
            json_format.ParseDict({_CONTENTS[described["proto_cls"]]: content}, feature)
        else:
            feature.json_feature.json = json.dumps(content)
    for _, part in _walk(feature):
        if part.HasField("json_feature"):
            _replace_json_content(part)
    return feature


def _replace_json_content(feature: Feature) -> None:
    """Gives the classes that this module looks into a message in place of their oldest content."""
    kind = _class_of(feature)
    content = json.loads(feature.json_feature.json)
    if kind is tfds_features.FeaturesDict:
        children = {name: _parse(child) for name, child in content.items()}
        feature.features_dict.CopyFrom(feature_pb2.FeaturesDict(features=children))
    elif kind in (tfds_features.Sequence, tfds_features.Dataset):
        feature.sequence.feature.CopyFrom(_parse(content["feature"]))
        feature.sequence.length = -1 if content["length"] is None else content["length"]
    elif kind is tfds_features.Audio:
        audio = feature_pb2.AudioFeature(
            shape=to_shape_proto(content["shape"]),
            dtype=content["dtype"],
            file_format=content["file_format"],
            sample_rate=content["sample_rate"],
            encoding="none",
            lazy_decode=content.get("lazy_decode"),
        )
        feature.audio.CopyFrom(audio)
    elif kind is tfds_features.Video:
        video = feature_pb2.VideoFeature(
            shape=to_shape_proto(content["shape"]),
            dtype="uint8",
            encoding_format=content["encoding_format"],
            ffmpeg_extra_args=content["ffmpeg_extra_args"],
        )
        feature.video.CopyFrom(video)


def _known_part(
    feature: Feature, path: FeaturePath, unknown: list[FeaturePath]
) -> FeatureConnector | None:
    """Returns a feature without its unknown parts, whose paths it adds to `unknown`."""
    kind = _class_of(feature)
    # TFDS itself cannot load a text that was stored as the numbers of its tokens.
    has_tokens = kind is tfds_features.Text and "use_encoder" in feature.json_feature.json
    if kind is None or has_tokens:
        unknown.append(path)
        return None
    if kind is tfds_features.FeaturesDict:
        children = {}
        for name in sorted(feature.features_dict.features):
            child = _known_part(feature.features_dict.features[name], (*path, name), unknown)
            if child is not None:
                children[name] = child
        return tfds_features.FeaturesDict(children) if children else None
    if kind in (tfds_features.Sequence, tfds_features.Dataset):
        element = _known_part(feature.sequence.feature, path, unknown)
        length = None if feature.sequence.length == -1 else feature.sequence.length
        return None if element is None else kind(element, length=length)
    # The constructors of Audio and Video import TensorFlow.
    if kind is tfds_features.Audio:
        return _AudioLayout(feature.audio)
    if kind is tfds_features.Video:
        length, *frame_shape = from_shape_proto(feature.video.shape)
        frame = tfds_features.Image(shape=frame_shape, dtype=dtype_from_str(feature.video.dtype))
        return tfds_features.Sequence(frame, length=length)
    return FeatureConnector.from_proto(feature)


class _AudioLayout(tfds_features.Audio):
    """TFDS's Audio without its decoder. It says only how the audio is stored."""

    def __init__(self, audio: feature_pb2.AudioFeature) -> None:
        self._sample_rate = audio.sample_rate
        self._lazy_decode = audio.lazy_decode
        tfds_features.Tensor.__init__(
            self,
            shape=from_shape_proto(audio.shape),
            dtype=dtype_from_str(audio.dtype),
            encoding=audio.encoding or "none",
            serialized_dtype=np.object_ if audio.lazy_decode else None,
            serialized_shape=() if audio.lazy_decode else None,
        )
