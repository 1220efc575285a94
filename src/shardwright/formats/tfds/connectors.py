"""Makes TFDS's feature objects from a stored features.json.

TFDS itself imports whatever class the file names, so a user's class is replaced first.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf import json_format
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector
from tensorflow_datasets.core.proto import feature_pb2

from shardwright import storage
from shardwright.formats import manifest
from shardwright.formats.tfds import attached, features_json, mapping
from shardwright.formats.tfds.declaration import FeaturePath
from shardwright.formats.tfds.features import stored_features
from shardwright.formats.tfds.features_json import Json
from shardwright.formats.tfrecord.columns import Columns
from shardwright.schema.field import Field, walk

# The class that stands in for a user's subclass, by the key of its content.
_CLASSES = {
    "featuresDict": tfds_features.FeaturesDict,
    "sequence": tfds_features.Sequence,
    "tensor": tfds_features.Tensor,
    "classLabel": tfds_features.ClassLabel,
    "image": tfds_features.Image,
    "video": tfds_features.Video,
    "audio": tfds_features.Audio,
    "boundingBox": tfds_features.BBoxFeature,
    "text": tfds_features.Text,
    "translation": tfds_features.Translation,
}


def features_of(folder: str, fields: Sequence[Field]) -> tfds_features.FeaturesDict:
    """Returns the features of the dataset in `folder`, as far as they describe `fields`.

    What features.json does not say, as for external files, comes from the fields.
    """
    described = features_json.read_json(folder)
    with features_json.reporting_damage(folder):
        features = from_json(_completed(described, fields))
    keys = {column.key for column in Columns(fields).all if not column.is_null_mark}
    features = _narrowed(features, (), keys) or tfds_features.FeaturesDict({})
    name_classes(features, fields)
    files = storage.get_filesystem(folder).names(folder) if described else []
    for path, leaf in _leaves(features, ()):
        file_name = manifest.labels_name(path)
        if isinstance(leaf, tfds_features.LabeledImage) and file_name in files:
            _set_names(leaf._class_label, features_json.read_class_names(folder, file_name))
    attached.attach(features, fields)
    return features


def features_to_store(fields: Sequence[Field], given: Any) -> FeatureConnector:
    """Describes the records of `fields`. It keeps those `given` features that are a dataset's."""
    has_marks = any(column.is_null_mark for column in Columns(fields).all)
    if attached.is_attached(given) and not has_marks:
        return given
    # A dataset's own features lack the keys that mark nulls.
    marked = {f.name for f in fields if any(part.nullable for part in walk(f.children))}
    kept = {n: f for n, f in given.items() if attached.is_attached(f) and n not in marked}
    others = {name: feature for name, feature in given.items() if name not in kept}
    made = from_json(stored_features(fields, others))
    name_classes(made, fields)
    members = {name: each for name, each in made.items() if not _is_within(name, kept)}
    return tfds_features.FeaturesDict(members | kept, doc=getattr(given, "doc", None))


def from_json(described: Mapping[str, Any]) -> FeatureConnector:
    """Raises ValueError if only the code of a user's class could say what a feature is."""
    own = _with_tfds_classes(features_json.modernized(described))
    try:
        parsed = json_format.ParseDict(own, feature_pb2.Feature(), ignore_unknown_fields=True)
    except json_format.Error as error:
        raise ValueError(str(error)) from error
    return FeatureConnector.from_proto(parsed)


def name_classes(features: FeatureConnector, fields: Sequence[Field]) -> None:
    """Gives each label the class names of its field, which features.json omits."""
    names = {column.key: column.field.class_names for column in Columns(fields).all}
    for path, leaf in _leaves(features, ()):
        its_names = names.get("/".join(path))
        if its_names and isinstance(leaf, tfds_features.ClassLabel):
            _set_names(leaf, its_names)


def _set_names(label: tfds_features.ClassLabel, names: Sequence[str]) -> None:
    label._num_classes = None  # An update keeps classes that have gone.
    label.names = list(names)


def _completed(described: Json | None, fields: Sequence[Field]) -> Json:
    """Describes each top-level feature that has an unknown part by its fields."""
    if described and _is_known(described):
        return described
    members = (described or {}).get("featuresDict", {}).get("features", {})
    known = {name: member for name, member in members.items() if _is_known(member)}
    others = [field for field in fields if not _is_within(field.name, known)]
    made = stored_features(others, {})
    return {**made, "featuresDict": {"features": known | made["featuresDict"].get("features", {})}}


def _is_within(key: str, names: Collection[str]) -> bool:
    return any(key == name or key.startswith(f"{name}/") for name in names)


def _is_known(described: Json) -> bool:
    return mapping.is_known(features_json.declaration_of(described))


def _with_tfds_classes(feature: Json) -> Json:
    name = feature["pythonClassName"]
    key, content = features_json.content_of(feature)
    if key not in _CLASSES:
        raise ValueError(f"{features_json.FILE_NAME} names {name!r}, which is not a TFDS feature")
    if not (
        name.startswith(features_json.PACKAGE) and name in FeatureConnector._registered_features
    ):
        kind = _CLASSES[key]
        if content.get("variableLanguagesPerExample"):
            kind = tfds_features.TranslationVariableLanguages
        name = f"{kind.__module__}.{kind.__name__}"
    if key == "featuresDict":
        members = content["features"].items()
        content = {"features": {each: _with_tfds_classes(member) for each, member in members}}
    elif key == "sequence":
        content = {**content, "feature": _with_tfds_classes(content["feature"])}
    return {**feature, "pythonClassName": name, key: content}


def _narrowed(
    feature: FeatureConnector, path: FeaturePath, keys: Collection[str]
) -> FeatureConnector | None:
    """Returns the parts of a feature that have some of these keys in a record."""
    if isinstance(feature, tfds_features.FeaturesDict):
        found = {name: _narrowed(each, (*path, name), keys) for name, each in feature.items()}
        if found and all(found[name] is each for name, each in feature.items()):
            return feature
        kept = {name: each for name, each in found.items() if each is not None}
        return tfds_features.FeaturesDict(kept, doc=feature.doc) if kept else None
    if isinstance(feature, tfds_features.Sequence):
        element = _narrowed(feature.feature, path, keys)
        if element is None or element is feature.feature:
            return None if element is None else feature
        is_dataset = isinstance(feature, tfds_features.Dataset)
        kind = tfds_features.Dataset if is_dataset else tfds_features.Sequence
        return kind(element, length=feature._length, doc=feature.doc)
    key = "/".join(path)
    return feature if key in keys or any(each.startswith(f"{key}/") for each in keys) else None


def _leaves(
    feature: FeatureConnector, path: FeaturePath
) -> Iterator[tuple[FeaturePath, FeatureConnector]]:
    if isinstance(feature, tfds_features.FeaturesDict):
        for name, member in feature.items():
            yield from _leaves(member, (*path, name))
    elif isinstance(feature, tfds_features.Sequence):
        yield from _leaves(feature.feature, path)
    else:
        yield path, feature
