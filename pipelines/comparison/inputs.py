"""Makes each loader's input from one dataset, so that all read the same examples."""

import collections
import functools
import hashlib
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import NamedTuple

import shardwright
from shardwright import storage
from shardwright.media.image import kinds
from shardwright.readers import rates
from shardwright.readers.dataset import view_of
from shardwright.schema.field import NO_LABEL
from shardwright.terminal import tell

# Small enough that a loader which works by the file has several to share out.
_EXPORTED_FILE_SIZE = 32 << 20


class Input(NamedTuple):
    path: str
    split: str | None
    files: list[str]  # Empty if they are not on this machine.
    stored_bytes: float
    feature: str
    label: str | None


class Census(NamedTuple):
    class_sizes: list[int]  # Sorted, since loaders may number the classes in their own way.
    all_jpeg: bool
    largest_image: int


class Inputs:
    """What is made stays under `scratch`, where a later run on the same examples finds it."""

    def __init__(self, path: str, split: str | None, scratch: pathlib.Path) -> None:
        self.dataset = shardwright.open(path, split)
        self.media, self.feature = rates.media_of(self.dataset)
        self.folder = scratch / _identity(self.dataset)
        self._split = split
        labels = [f for f in view_of(self.dataset).fields if f.kind == "label" and not f.nullable]
        self._label = labels[0].name if labels and self.media != "table" else None
        self._classes = len(labels[0].class_names) if labels else 0
        self._made: dict[str, Input] = {}

    @functools.cached_property
    def census(self) -> Census:
        sizes: collections.Counter[int | None] = collections.Counter()
        all_jpeg, largest = self.media == "image", 0
        for example in self.dataset if self.media != "table" else ():
            sizes[example[self._label] if self._label else None] += 1
            if self.media == "image":
                all_jpeg = all_jpeg and kinds.sniff(example[self.feature]) == "JPEG"
                largest = max(largest, len(example[self.feature]))
        return Census(sorted(sizes.values()), all_jpeg, largest)

    def get(self, kind: str) -> Input:
        """`kind` is "folder", "parquet", "mds", "tfrecord", "avro", or "plain".

        The last is the TFRecords that other libraries take: whole, local and uncompressed, with
        indexes and TFDS's metadata, and with the features "image" and "label".
        """
        makers: dict[str, Callable[[], Input]] = {
            "folder": self._image_folder,
            "plain": self._plain,
            "parquet": lambda: self._exported("parquet"),
            "mds": lambda: self._exported("mds"),
        }
        if kind not in self._made:
            self._made[kind] = makers[kind]() if kind in makers else self._in_format(kind)
        return self._made[kind]

    @property
    def _is_remote(self) -> bool:
        return storage.get_filesystem(self.dataset.path).remote

    @property
    def reads_remotely(self) -> bool:
        """The peers read local copies of remote images, so ours must too."""
        return self._is_remote and self.media != "image"

    def _in_format(self, name: str) -> Input:
        same = view_of(self.dataset).manifest.settings["format"] == name
        if same and (self.reads_remotely or not self._is_remote):
            return _shards(self.dataset.path, self._split, self.feature, self._label)
        if self.media == "image":
            return self._rebuilt(name)
        path = _converted(self.dataset.path, name, self.folder / "converted")
        return _shards(path, self._split, self.feature, self._label)

    def _plain(self) -> Input:
        is_plain = (
            not self._is_remote
            and (self.feature, self._label) == ("image", "label")
            and os.path.exists(storage.join(self.dataset.path, "dataset_info.json"))
            and view_of(self.dataset).manifest.settings["compression"] == "none"
            and all(
                shard.index and stop - start == shard.examples
                for shard, start, stop in view_of(self.dataset).spans() or ()
            )
        )
        return self.get("tfrecord") if is_plain else self._rebuilt("tfrecord")

    def _image_folder(self) -> Input:
        """Folders and files are numbered, since a class's name may be no name for a folder."""
        folder = self.folder / "images"
        if not folder.exists():
            tell("Writing the images to a folder")
            draft = self.folder / "images.unfinished"
            shutil.rmtree(draft, ignore_errors=True)
            for number, example in enumerate(self.dataset):
                label = example[self._label] if self._label else NO_LABEL
                if label == NO_LABEL:
                    label = self._classes
                data = example[self.feature]
                extension = "jpg" if kinds.sniff(data) == "JPEG" else "png"
                path = draft / f"{label:06}" / f"{number:09}.{extension}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            draft.rename(folder)
        return _files(folder, "*/*")

    def _rebuilt(self, name: str) -> Input:
        """From the image folder, with the same bytes: a slice need not cost the whole dataset."""
        from ..find_builder import find_builder  # Late: this imports TFDS and Beam.

        builder = find_builder("image_folder")(
            data_dir=self.folder,
            config=name,
            num_shards=len(view_of(self.dataset).spans() or ()),
            check="header",
            keep_orientation=True,
        )
        path = builder.build(self.get("folder").path, overwrite=True, progress=False).path
        return _shards(path, "train", "image", "label")

    def _exported(self, name: str) -> Input:
        from shardwright.runners.runner import Runner  # Late: this imports Beam.

        from ..export import export

        plain = self.get("plain")
        tell(f"Exporting the images as {name}")
        report = export(
            plain.path,
            name,
            str(self.folder),
            Runner(),
            name="exported",
            file_size=max(_EXPORTED_FILE_SIZE, 2 * self.census.largest_image),
            overwrite=True,
            splits={"train": plain.split},
        )
        return _files(pathlib.Path(report.data["path"], "train"), f"*.{name}")


def _converted(path: str, name: str, data_dir: pathlib.Path) -> str:
    from ..convert import convert  # Late: this imports Beam.

    return convert(path, name, str(data_dir))


def _files(folder: pathlib.Path, pattern: str) -> Input:
    files = sorted(map(str, folder.glob(pattern)))
    return Input(str(folder), None, files, sum(map(os.path.getsize, files)), "image", "label")


def _shards(path: str, split: str | None, feature: str, label: str | None) -> Input:
    dataset = shardwright.open(path, split)
    files = [] if storage.get_filesystem(path).remote else rates.shard_paths(dataset)
    return Input(dataset.path, split, files, rates.stored_bytes(dataset), feature, label)


def _identity(dataset: shardwright.Dataset) -> str:
    """Changes with the examples, so that no run reads another dataset's copies."""
    local = [] if storage.get_filesystem(dataset.path).remote else rates.shard_paths(dataset)
    facts = (dataset.path, view_of(dataset).spans(), [os.stat(path).st_mtime_ns for path in local])
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
