"""TFDS's metadata files of a dataset, as plain data that a worker can write without TFDS."""

import abc
import dataclasses
import json
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from shardwright import storage
from shardwright.formats.manifest import TFDS_FILES, TFDS_INFO, Manifest
from shardwright.formats.tfrecord.framing import FRAMING_SIZE
from shardwright.schema.field import Field
from shardwright.storage.base import list_all

BLOCKED = (
    "TFDS reads only uncompressed TFRecord of Examples that lack no feature. Open this dataset "
    "with shardwright.open(path), whose to_tf() gives a tf.data.Dataset."
)
# The files that describe a dataset or its features, such as class names and vocabularies.
DESCRIBING = (
    r"(dataset_info|features|metadata)\.json|LICENSE|[^/]+\.(labels\.txt|text\.\w+|metadata\.json)"
)
# The endings of the files in which TFDS keeps more of a feature, by its key in features.json.
_FEATURE_FILES = {
    "classLabel": ("labels.txt",),
    "audio": ("metadata.json",),
    "text": ("text.bytes", "text.subwords", "text.tokens"),
}
_FILE_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseDescription(abc.ABC):
    """Names a dataset, and gives TFDS's files for it once its shards are known."""

    name: str
    folder: str  # The version folder.
    default_config: str | None

    @abc.abstractmethod
    def files_for(self, dataset: Manifest) -> dict[str, bytes]:
        """Returns the files by name, with those that mark the dataset as complete last."""

    def with_features(self, fields: Sequence[Field], declared: Mapping[str, Any]) -> Self:
        """Returns the description of a build that stores these fields and declared features."""
        return self

    def metadata(self, dataset: Manifest) -> dict[str, bytes]:
        """Also records the default config, so that `tfds.load(name)` works without one."""
        if self.default_config:
            self._record_default_config()
        return self.files_for(dataset)

    def refresh(self, dataset: Manifest) -> list[str]:
        """Rewrites the outdated TFDS files of a finished dataset, and returns their names."""
        files = storage.get_filesystem(self.folder)
        present = files.names(self.folder)
        changed = []
        for name, data in self.files_for(dataset).items():
            path = storage.join(self.folder, name)
            if name.partition("/")[0] not in present or storage.read(path) != data:
                storage.write(path, data)
                files.flush(path)
                changed.append(name)
        return changed

    def _record_default_config(self) -> None:
        path = storage.join(self.folder.rsplit("/", 2)[0], ".config", "metadata.json")
        data = json.dumps({"default_config_name": self.default_config}).encode()
        if storage.get_filesystem(path).remote:
            storage.write(path, data)
        elif not (file := pathlib.Path(path)).is_file() or file.read_bytes() != data:
            # It uses no temporary file, which a kill would leave outside the workspace forever.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            storage.get_filesystem(path).flush(str(file.parent))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CopiedDescription(BaseDescription):
    """Keeps the files that TFDS wrote, and changes only what they say about the shards.

    Attributes:
      changes: other keys of dataset_info.json to set.
    """

    files: Mapping[str, bytes]
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def files_for(self, dataset: Manifest) -> dict[str, bytes]:
        info = {**json.loads(self.files[TFDS_INFO]), **self.changes}
        for key in ("isBlocked", "alternativeFileFormats"):
            info.pop(key, None)
        info["fileFormat"] = dataset.settings["format"]
        info["splits"] = [_split_info(dataset, split) for split in dataset.splits]
        has_optional_features = b'"optional": true' in self.files["features.json"]
        if not is_readable_by_tfds(dataset, has_optional_features):
            info["isBlocked"] = BLOCKED
        text = json.dumps(info, indent=2, sort_keys=True)
        return markers_last({**self.files, TFDS_INFO: text.encode()})


def is_readable_by_tfds(dataset: Manifest, has_optional_features: bool = False) -> bool:
    stored = dataset.settings["format"], dataset.settings["compression"]
    lacks_features = not has_optional_features and any(f.omits_null for f in dataset.fields)
    is_regular = not lacks_features and not any(f.packing == "steps" for f in dataset.fields)
    return stored in (("tfrecord", "none"), ("array_record", "none")) and is_regular


def read_files(folder: str, pattern: str = ".*") -> dict[str, bytes]:
    """Returns the files under a folder whose paths match a regular expression."""
    files = storage.get_filesystem(folder)
    names = list_all(files, folder) if files.has_files(folder) else {}
    wanted = (name for name in names if not name.endswith("/") and re.fullmatch(pattern, name))
    return markers_last({name: storage.read(storage.join(folder, name)) for name in wanted})


def feature_files(folder: str) -> set[str]:
    """Returns the names of the files that the features of a stored dataset may have."""

    def walk(node: object, path: tuple[str, ...]) -> Iterator[str]:
        if not isinstance(node, dict):
            return
        for key, value in node.items():
            if key == "features" and isinstance(value, dict):
                for name, feature in value.items():
                    yield from walk(feature, (*path, name.replace("/", ".")))
            else:
                yield from (f"{'-'.join(path)}.{end}" for end in _FEATURE_FILES.get(key, ()))
                yield from walk(value, path)

    try:
        return set(walk(json.loads(storage.read(storage.join(folder, "features.json"))), ()))
    except (FileNotFoundError, ValueError, RecursionError):  # An overwrite replaces such damage.
        return set()


def files_of(info: Any) -> dict[str, bytes]:
    """Returns the files that TFDS writes for a DatasetInfo."""
    with tempfile.TemporaryDirectory() as folder:
        info.write_to_directory(folder)
        return read_files(folder)


def markers_last(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return dict(sorted(files.items(), key=lambda file: (file[0] in TFDS_FILES, file[0])))


def _split_info(dataset: Manifest, split: str) -> dict[str, Any]:
    shards = dataset.splits[split]
    is_framed = (dataset.settings["format"], dataset.settings["compression"]) == (
        "tfrecord",
        "none",
    )
    size = sum(
        shard.payload or shard.size - is_framed * FRAMING_SIZE * shard.examples for shard in shards
    )
    return {
        "filepathTemplate": _FILE_NAMES,
        "name": split,
        "numBytes": str(size),
        "shardLengths": [str(shard.examples) for shard in shards],
    }
