"""Reads features.json, in whichever form a release of TFDS wrote it. It imports no TFDS.

A feature's content says how it is stored, so a user's subclass counts as the class of TFDS's whose
content it has. No class that the file names is imported.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import manifest
from shardwright.formats.tfds.declaration import Declaration, FeaturePath

FILE_NAME = "features.json"
PACKAGE = "tensorflow_datasets.core.features."

# One feature in today's form: its class, and its content under a key that names its kind.
Json = dict[str, Any]

# The key of each content, by the name of its message.
_CONTENTS = {
    "JsonFeature": "jsonFeature",
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "TensorFeature": "tensor",
    "ClassLabel": "classLabel",
    "ImageFeature": "image",
    "VideoFeature": "video",
    "AudioFeature": "audio",
    "BoundingBoxFeature": "boundingBox",
    "TextFeature": "text",
    "TranslationFeature": "translation",
}
# The key that replaces the oldest content of each of TFDS's classes.
_CONTENTS_OF_CLASSES = {
    "FeaturesDict": "featuresDict",
    **dict.fromkeys(("Sequence", "Dataset"), "sequence"),
    **dict.fromkeys(("Tensor", "Scalar"), "tensor"),
    "ClassLabel": "classLabel",
    **dict.fromkeys(("Image", "LabeledImage"), "image"),
    "Video": "video",
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
    "Text": "text",
    **dict.fromkeys(("Translation", "TranslationVariableLanguages"), "translation"),
}


def read(folder: str) -> Declaration | None:
    """Returns a dataset's features with their class names, or None if it has no features.json."""
    described = read_json(folder)
    if described is None:
        return None
    with reporting_damage(folder):
        features = declaration_of(described)
    files = set(storage.get_filesystem(folder).names(folder))
    return _with_class_names(features, (), folder, files)


def read_json(folder: str) -> Json | None:
    """Returns the content of a folder's features.json in today's form, or None if it has none."""
    try:
        text = storage.read(storage.join(folder, FILE_NAME))
    except (FileNotFoundError, NotADirectoryError):
        return None
    with reporting_damage(folder):
        return modernized(json.loads(text))


def dataset_paths(folder: str) -> list[FeaturePath]:
    """Returns the path of each list that TFDS reads as a nested dataset."""
    described = read_json(folder)
    with reporting_damage(folder):
        return list(_dataset_paths(declaration_of(described), ())) if described else []


def read_class_names(folder: str, file_name: str) -> tuple[str, ...]:
    """TFDS keeps the names of a feature's classes in a file of its own, one on each line."""
    lines = storage.read(storage.join(folder, file_name)).splitlines()
    return tuple(line.decode() for line in lines)


@contextlib.contextmanager
def reporting_damage(folder: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        path = storage.join(folder, FILE_NAME)
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def content_of(feature: Json) -> tuple[str, Json]:
    """Returns the key of a feature's content, and the content."""
    for key in _CONTENTS.values():
        if key in feature:
            return key, feature[key]
    return "jsonFeature", {"json": "{}"}  # A later TFDS may have more kinds.


def modernized(feature: Mapping[str, Any]) -> Json:
    """Returns today's form. Older releases wrote a `type` with a message, or with plain JSON."""
    if "type" in feature:
        name, content = feature["type"], feature["content"]
        if feature.get("proto_cls"):
            key = _CONTENTS[feature["proto_cls"].rpartition(".")[2]]
            content = json.loads(content) if isinstance(content, str) else content
        else:
            key, content = "jsonFeature", {"json": json.dumps(content)}
        result = {"pythonClassName": name}
    else:
        result = _in_camel_case(feature)
        name = result["pythonClassName"]
        key, content = content_of(result)
        result.pop(key, None)
    class_name = name.rpartition(".")[2] if name.startswith(PACKAGE) else None
    if key == "jsonFeature" and class_name in _CONTENTS_OF_CLASSES:
        key, content = _as_message(class_name, json.loads(content["json"]))
    content = _in_camel_case(content)
    if key == "featuresDict":
        members = content.get("features", {})
        content["features"] = {each: modernized(members[each]) for each in sorted(members)}
    elif key == "sequence":
        content["feature"] = modernized(content["feature"])
    return {**result, key: content}


def _in_camel_case(content: Mapping[str, Any]) -> Json:
    return {re.sub(r"_(.)", lambda m: m[1].upper(), key): value for key, value in content.items()}


def _as_message(class_name: str, old: Mapping[str, Any]) -> tuple[str, Json]:
    """Returns the key and the content that replace the plain JSON of one of TFDS's classes."""
    key = _CONTENTS_OF_CLASSES[class_name]
    if key == "featuresDict":
        return key, {"features": old}
    if "use_encoder" in old:
        if key == "text":  # It is stored as the numbers of its tokens.
            return "tensor", {"shape": {"dimensions": [-1]}, "dtype": "int64"}
        return "jsonFeature", {"json": json.dumps(old)}
    content = {name: value for name, value in old.items() if value is not None}
    if "shape" in content:
        content["shape"] = {"dimensions": [-1 if n is None else n for n in content["shape"]]}
    if key == "sequence":
        content.setdefault("length", -1)
    elif key == "video":
        content.setdefault("dtype", "uint8")
    elif key == "audio":
        content.setdefault("encoding", "none")
    elif key == "translation":
        content["variableLanguagesPerExample"] = class_name != "Translation"
    elif class_name == "LabeledImage":
        content.update(use_colormap=True, label={"numClasses": content.pop("labels", 0)})
    return key, content


def declaration_of(feature: Json) -> Declaration:
    """Takes today's form."""
    class_name = feature["pythonClassName"].rpartition(".")[2]
    return dataclasses.replace(_declaration(*content_of(feature)), class_name=class_name)


def _declaration(key: str, content: Json) -> Declaration:
    sizes = map(int, content.get("shape", {}).get("dimensions", ()))
    shape = tuple(None if size < 0 else size for size in sizes)
    encoding = content.get("encoding", "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"{encoding!r} is not an encoding")
    packing = None if encoding == "none" else encoding
    match key:
        case "featuresDict":
            members = {name: declaration_of(each) for name, each in content["features"].items()}
            return Declaration("dict", members=members)
        case "sequence":
            length = int(content.get("length", 0))
            element = declaration_of(content["feature"])
            return Declaration("sequence", element=element, length=None if length < 0 else length)
        case "tensor":
            return Declaration(
                "tensor",
                shape=shape,
                dtype=str(content["dtype"]),
                encoding=packing,
                is_optional=bool(content.get("optional")),
            )
        case "boundingBox":
            box_format = str(content.get("bboxFormat") or "REL_YXYX")
            return Declaration("tensor", shape=(4,), dtype="float32", box_format=box_format)
        case "text":
            return Declaration("text")
        case "classLabel":
            count = int(content.get("numClasses", 0))
            return Declaration("label", dtype="int64", num_classes=count)
        case "image":
            return _image(content, shape)
        case "video":
            return Declaration("sequence", element=_image(content, shape[1:]), length=shape[0])
        case "audio":
            return Declaration(
                "audio",
                shape=shape,
                dtype=str(content["dtype"]),
                encoding=packing,
                sample_rate=int(content.get("sampleRate", 0)) or None,
                holds_files=bool(content.get("lazyDecode")) and not packing,
            )
        case "translation" if content.get("variableLanguagesPerExample"):
            return Declaration("sequence", element=_texts(["language", "translation"]))
        case "translation":
            return _texts(content["languages"])
    return Declaration("unknown")


def _image(content: Json, shape: tuple[int | None, ...]) -> Declaration:
    is_mask = bool(content.get("useColormap"))
    return Declaration("image", shape=shape, dtype=str(content["dtype"]), is_mask=is_mask)


def _texts(names: list[str]) -> Declaration:
    return Declaration("dict", members=dict.fromkeys(sorted(names), Declaration("text")))


def _with_class_names(
    feature: Declaration, path: FeaturePath, folder: str, files: Container[str]
) -> Declaration:
    file_name = manifest.labels_name(path)
    if feature.kind == "label" and file_name in files:
        return dataclasses.replace(feature, class_names=read_class_names(folder, file_name))
    members = {
        name: _with_class_names(member, (*path, name), folder, files)
        for name, member in feature.members.items()
    }
    element = feature.element and _with_class_names(feature.element, path, folder, files)
    return dataclasses.replace(feature, members=members, element=element)


def _dataset_paths(feature: Declaration, path: FeaturePath) -> Iterator[FeaturePath]:
    if path and feature.class_name == "Dataset":
        yield path
    for name, member in feature.members.items():
        yield from _dataset_paths(member, (*path, name))
