"""Finds the lists that TFDS reads as nested datasets. Only features.json tells them from others."""

import json
from collections.abc import Iterator
from typing import Any

from shardwright import storage
from shardwright.errors import DatasetError

Path = tuple[str, ...]

_DATASET = "tensorflow_datasets.core.features.dataset_feature.Dataset"


def dataset_paths(folder: str) -> list[Path]:
    """Returns the path of each `tfds.features.Dataset`. It imports no class that the file names."""
    path = storage.join(folder, "features.json")
    try:
        return list(_search(json.loads(storage.read(path)), ()))
    except (FileNotFoundError, NotADirectoryError):  # External files need not have one.
        return []
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DatasetError(f"{path} is damaged: {error}") from error


def _search(feature: Any, path: Path) -> Iterator[Path]:
    # `type` and `content` are the keys that older releases of TFDS wrote.
    class_name = feature.get("pythonClassName") or feature.get("type", "")
    content = feature.get("featuresDict") or feature.get("content", {})
    if class_name == _DATASET:
        yield path
    elif class_name.endswith(".FeaturesDict"):
        content = json.loads(content) if isinstance(content, str) else content
        is_oldest = "type" in feature and not feature.get("proto_cls")
        for name, child in (content if is_oldest else content.get("features", {})).items():
            yield from _search(child, (*path, name))
