"""Reads and writes manifest.json, which lists a dataset's contents. docs/format.md describes it."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import formats, storage
from shardwright.errors import BadInputError, BuildError, DatasetError
from shardwright.formats.base import ShardParser
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.storage.input_file import FileRange, InputFile, describe
from shardwright.storage.objects import RemoteFile

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
TFDS_INFO = "dataset_info.json"
TFDS_FILES = (TFDS_INFO, "features.json")
# TFDS and our readers know from these files that a dataset is complete. They are written in order.
MARKERS = (*reversed(TFDS_FILES), FILE_NAME)

ADOPTED = "adopted-"  # The plan digest of a dataset that stock TFDS built starts with this.

SKIPPED_FILE = "skipped.json"
# Every reader parses the manifest, so it lists only the start of a longer list of skipped inputs.
_MAX_SKIPPED, _SKIPPED_SAMPLE = 1000, 10

# These attributes of shards stand beside them, since earlier releases refuse a new key in a shard.
LATER_DETAILS = ("steps", "payload")

_STORED_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_LENGTHS = re.compile(r"[0-9]{1,10}(?: [0-9]{1,10})*+")


class Skipped(NamedTuple):
    """An input that was skipped, and the reason."""

    source: str
    reason: str


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """A shard or an index. `name` is relative to the dataset's folder."""

    name: str
    size: int
    crc32c: str

    def __post_init__(self) -> None:
        # An untrusted manifest must not point a reader outside its folder.
        if not _STORED_NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} is not the name of a shard or an index")
        _check_count(self.size)


@dataclasses.dataclass(frozen=True)
class Shard(StoredFile):
    examples: int
    index: StoredFile | None
    # The last bytes, in hex. In TFRecord they are a checksum, so one small read identifies the
    # shard.
    tail: str
    # The length of each RLDS episode, with spaces between, if they are known. The shard's bytes
    # determine them, so a shard is the same with or without them.
    steps: str = dataclasses.field(default="", compare=False, repr=False)
    # The bytes of its records alone, in a format whose size does not show them, or else 0.
    payload: int = dataclasses.field(default=0, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count(self.examples)
        _check_count(self.payload)
        if self.steps and not (
            _LENGTHS.fullmatch(self.steps) and self.steps.count(" ") + 1 == self.examples
        ):
            raise ValueError(f"the steps of {self.name} are not a length for each episode")

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return (self, self.index) if self.index else (self,)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Shard":
        index = stored["index"] and StoredFile(**stored["index"])
        return cls(**{**stored, "index": index})

    def path(self, folder: str) -> str:
        return storage.join(folder, self.name)

    def open(self, folder: str) -> storage.OpenFile:
        """Opens the shard, and checks its size and its last bytes."""
        path = self.path(folder)
        try:
            file = storage.get_filesystem(path).open(path)
        except FileNotFoundError as error:
            raise DatasetError(f"{path} is missing") from error
        if file.size != self.size:
            raise DatasetError(f"{path} has {file.size} bytes, not {self.size}")
        if not self.is_proven_by(file) and checksums.read_tail(file) != self.tail:
            raise DatasetError(f"{path} is damaged at its end, or is another shard")
        return file

    def is_proven_by(self, file: storage.OpenFile) -> bool:
        """Whether a bucket states this shard's checksum for `file`, which saves other requests."""
        crc = file.crc32c if isinstance(file, RemoteFile) else None
        return crc is not None and checksums.as_hex(crc) == self.crc32c

    def read_index(self, folder: str) -> bytes | None:
        """Reads the shard's index file, if it has one, and verifies its checksum."""
        if not self.index:
            return None
        path = storage.join(folder, self.index.name)
        try:
            index = storage.read(path)
        except FileNotFoundError as error:
            raise DatasetError(f"{path} is missing") from error
        if checksums.as_hex(checksums.crc32c(index)) != self.index.crc32c:
            raise DatasetError(f"{path} fails its checksum: it is damaged, or another shard's")
        return index


@dataclasses.dataclass(frozen=True)
class ExternalShard(Shard):
    """A file that we did not write. It may have any name, and its checksum is unknown.

    Attributes:
      where: its decompressed content.
      ranges: the byte ranges that its fingerprint covers.
      create_parser: returns a parser of the given fields, which holds the file's index.
    """

    crc32c: str = ""
    examples: int = 0
    index: None = None
    tail: str = ""
    _: dataclasses.KW_ONLY
    where: FileRange
    ranges: Sequence[FileRange] = dataclasses.field(repr=False, compare=False)
    create_parser: Callable[[Sequence[Field]], ShardParser] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        """Skips the checks that guard against an untrusted manifest."""

    def path(self, folder: str) -> str:
        return describe(folder, self.name)

    def open(self, folder: str) -> storage.OpenFile:
        try:
            return InputFile(folder, self.where).random_access()
        except (FileNotFoundError, BadInputError, BuildError) as error:
            raise DatasetError(
                f"{self.path(folder)} was replaced or removed; open it again"
            ) from error


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Describes a dataset. It has no time, path or host, so equal inputs give equal manifests."""

    name: str
    settings: dict[str, Any]
    fields: tuple[Field, ...]
    splits: dict[str, tuple[Shard, ...]]
    # The rest is empty for external files.
    skipped: tuple[Skipped, ...] = ()
    converted: dict[str, int] = dataclasses.field(default_factory=dict)
    plan_digest: str = ""
    content_digest: str = ""
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)  # See formats.statistics.
    skipped_file: StoredFile | None = None  # If it is set, `skipped` is only the start of its list.
    history: tuple[dict[str, Any], ...] = ()  # The latest updates that led to it, oldest first.

    @property
    def default_split(self) -> str | None:
        """The split to read if none is named: "train", or else the only split."""
        if "train" in self.splits:
            return "train"
        return next(iter(self.splits)) if len(self.splits) == 1 else None

    @property
    def is_adopted(self) -> bool:
        return str(self.plan_digest).startswith(ADOPTED)

    @property
    def shards(self) -> Iterator[Shard]:
        for shards in self.splits.values():
            yield from shards

    def shard_format(self, wanted: Sequence[Field] | None = None) -> formats.Format:
        settings = self.settings
        return formats.create(settings["format"], settings["compression"], self.fields, wanted)

    def to_files(self) -> dict[str, bytes]:
        """Returns manifest.json by its name, and the list of skipped inputs if that is long."""
        if len(self.skipped) <= _MAX_SKIPPED:
            return {FILE_NAME: self.to_json()}
        lines = (json.dumps(each._asdict()) for each in self.skipped)
        listed = b"[\n%b\n]\n" % ",\n".join(lines).encode()
        file = StoredFile(SKIPPED_FILE, len(listed), checksums.as_hex(checksums.crc32c(listed)))
        short = dataclasses.replace(self, skipped=self.skipped[:_SKIPPED_SAMPLE], skipped_file=file)
        return {SKIPPED_FILE: listed, FILE_NAME: short.to_json()}

    def with_all_skipped(self, folder: str) -> "Manifest":
        return dataclasses.replace(self, skipped=self.all_skipped(folder))

    def all_skipped(self, folder: str) -> tuple[Skipped, ...]:
        if not self.skipped_file:
            return self.skipped
        path = storage.join(folder, self.skipped_file.name)
        try:
            listed = storage.read(path)
            if checksums.as_hex(checksums.crc32c(listed)) != self.skipped_file.crc32c:
                raise DatasetError(f"{path} fails its checksum")
            return tuple(Skipped(**each) for each in json.loads(listed))
        except FileNotFoundError as error:
            raise DatasetError(f"{path} is missing") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise DatasetError(f"{path} is damaged ({error})") from error

    def to_json(self) -> bytes:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        stored["splits"] = {name: _split(shards) for name, shards in stored["splits"].items()}
        stored["fields"] = [field.to_dict() for field in self.fields]
        stored["fields_crc32c"] = _checksum(stored["fields"])
        stored["skipped"] = [skipped._asdict() for skipped in self.skipped]
        if not self.skipped_file:
            del stored["skipped_file"]
        if not self.history:
            del stored["history"]
        return json.dumps(stored, indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        stored = json.loads(text)
        if stored["format_version"] != FORMAT_VERSION:
            raise _too_new(f"format version {stored['format_version']!r}")
        settings = stored["settings"]
        if settings["format"] not in formats.NAMES:
            raise _too_new(f"the format {settings['format']!r}")
        if not formats.can_read(settings["format"], settings["compression"]):
            raise _too_new(f"the compression {settings['compression']!r}")
        # With damaged fields, valid shards would be misread.
        if _checksum(stored["fields"]) != stored["fields_crc32c"]:
            raise ValueError("its fields fail their checksum")
        try:
            fields = tuple(map(Field.from_dict, stored["fields"]))
        except (ValueError, TypeError) as error:
            raise _too_new(f"a field that this release cannot read ({error})") from error
        return cls(
            name=stored["name"],
            settings=settings,
            fields=fields,
            splits={name: _shards(name, split) for name, split in stored["splits"].items()},
            skipped=tuple(Skipped(**skipped) for skipped in stored["skipped"]),
            converted=dict(stored["converted"]),
            plan_digest=stored["plan_digest"],
            content_digest=stored["content_digest"],
            statistics=dict(stored["statistics"]),
            skipped_file=StoredFile(**stored["skipped_file"]) if "skipped_file" in stored else None,
            history=tuple(map(_update, stored.get("history", ()))),
        )


def skipped_list_name(count: int) -> str:
    """Returns the name of the file that lists this many skipped inputs."""
    return SKIPPED_FILE if count > _MAX_SKIPPED else FILE_NAME


def locate(folder: str) -> str:
    """Returns `folder` or, while an overwrite is copying over it, the complete staged dataset."""
    try:
        storage.get_filesystem(folder).open(storage.join(folder, FILE_NAME))
    except FileNotFoundError:
        files, workspace = storage.get_filesystem(folder), f"{folder}.unfinished"
        is_replacing = "replacing" in files.names(storage.join(workspace, "state"))
        if is_replacing and FILE_NAME in files.names(storage.join(workspace, "dataset")):
            return storage.join(workspace, "dataset")
    except NotADirectoryError:
        pass  # It is a file, which may hold records.
    return folder


def find(folder: str) -> Manifest | None:
    """Returns the manifest in `folder`, or None if no finished dataset is there."""
    path = storage.join(folder, FILE_NAME)
    try:
        text = storage.read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return Manifest.from_json(text)
    except DatasetError as error:
        raise DatasetError(f"Cannot read {path}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def load(folder: str) -> Manifest:
    manifest = find(folder)
    if manifest is None:
        raise missing(folder)
    return manifest


def tfds_info(folder: str) -> dict[str, Any]:
    """Returns the content of the folder's dataset_info.json, or {} if it has none."""
    path = storage.join(folder, TFDS_INFO)
    try:
        return dict(json.loads(storage.read(path)))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError, RecursionError) as error:
        raise DatasetError(f"{path} is damaged: {error}") from error


def is_encoded_by_tfds(folder: str) -> bool:
    """Whether TFDS's own features defined the records, as in a stock builder's dataset."""
    info = tfds_info(folder)
    return bool(info) and info.get("moduleName") != "shardwright"  # An old TFDS names no module.


def missing(folder: str) -> DatasetError:
    is_there = storage.get_filesystem(folder).remote or os.path.exists(folder)
    why = f"it has no {FILE_NAME}" if is_there else "it does not exist"
    return DatasetError(
        f"{folder} holds no finished dataset: {why}. Give the version folder that "
        "the build printed, such as DIR/image_folder/tfrecord/1.0.0"
    )


def shard_name(dataset: str, split: str, format_name: str, number: int, count: int) -> str:
    """Returns a shard's name in TFDS's naming scheme."""
    digits = max(5, len(str(count)))
    return f"{dataset}-{split}.{format_name}-{number:0{digits}}-of-{count:0{digits}}"


def labels_name(path: Sequence[str]) -> str:
    """Returns the name of TFDS's file of class names for the feature at `path`."""
    return "-".join(path).replace("/", ".") + ".labels.txt"


def find_labels(folder: str, key: str) -> str | None:
    """Returns that file for a record's key, whose slashes may divide a path or be in a name."""
    present = storage.get_filesystem(folder).names(folder)
    names = labels_name([key]), labels_name(key.split("/"))
    return next((name for name in names if name in present), None)


def _too_new(what: str) -> DatasetError:
    return DatasetError(f"it has {what}, so it needs a newer Shardwright")


def _checksum(fields: Any) -> str:
    return checksums.as_hex(checksums.crc32c(json.dumps(fields, sort_keys=True).encode()))


def _split(shards: Sequence[dict[str, Any]]) -> dict[str, Any]:
    split = {"examples": sum(shard["examples"] for shard in shards), "shards": shards}
    for name in LATER_DETAILS:
        values = [shard.pop(name) for shard in shards]
        if any(values):
            split[name] = values
    return split


def _shards(split: str, stored: Mapping[str, Any]) -> tuple[Shard, ...]:
    listed = list(map(dict, stored["shards"]))
    for name in LATER_DETAILS:
        for shard, value in zip(listed, stored[name], strict=True) if name in stored else ():
            shard[name] = value
    shards = tuple(map(Shard.from_dict, listed))
    if sum(shard.examples for shard in shards) != stored["examples"]:
        raise ValueError(f"the shards of {split} do not add up to its count of examples")
    return shards


def _update(stored: Mapping[str, Any]) -> dict[str, Any]:
    counts = {name: stored[name] for name in ("added", "removed", "changed", "appended")}
    for count in counts.values():
        _check_count(count)
    return {"version": str(stored["version"]), "parent": str(stored["parent"]), **counts}


def _check_count(value: object) -> None:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
