"""Makes each loader's input from one dataset, so that all read the same examples."""

import collections
import functools
import hashlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Callable
from typing import NamedTuple

from shardwright import storage
from shardwright.engine.options import BuildOptions
from shardwright.media.image import kinds
from shardwright.readers.opening import open_view
from shardwright.readers.view import DatasetView
from shardwright.schema.field import NO_LABEL
from shardwright.util.terminal import tell

from .. import datasets

# At this size, a loader that assigns whole files to its workers has several files to assign.
_OVERWRITE = BuildOptions(overwrite=True, progress=False)
_EXPORTED_FILE_SIZE = 32 << 20


class Input(NamedTuple):
    path: str
    split: str | None
    files: list[str]
    stored_bytes: float
    feature: str
    label: str | None


class Summary(NamedTuple):
    class_sizes: list[int]  # These are sorted, since each loader may number classes differently.
    all_jpeg: bool
    largest_image: int


class Inputs:
    """The copies are kept under `scratch`, where a later run on the same examples reuses them."""

    def __init__(self, path: str, split: str | None, scratch: pathlib.Path) -> None:
        self.dataset = open_view(path, split)
        self.media, self.feature = datasets.main_media(self.dataset)
        self.folder = scratch / _fingerprint(self.dataset)
        self._split, self._is_remote = split, datasets.is_remote(self.dataset)
        labels = [f for f in self.dataset.fields if f.kind == "label" and not f.nullable]
        self._label = labels[0].name if labels and self.media != "table" else None
        self._classes = len(labels[0].class_names) if labels else 0
        self._inputs: dict[str, Input] = {}

    @functools.cached_property
    def summary(self) -> Summary:
        sizes: collections.Counter[int | None] = collections.Counter()
        all_jpeg, largest = self.media == "image", 0
        for example in self.dataset if self.media != "table" else ():
            sizes[example[self._label] if self._label else None] += 1
            if self.media == "image":
                all_jpeg = all_jpeg and kinds.sniff(example[self.feature]) == "JPEG"
                largest = max(largest, len(example[self.feature]))
        return Summary(sorted(sizes.values()), all_jpeg, largest)

    def get(self, kind: str) -> Input:
        """`kind` is "folder", "parquet", "mds", "tfrecord", "avro", or "plain".

        "plain" means the TFRecords that other libraries can read: whole, local, uncompressed shards
        with indexes and TFDS's metadata, and with the features "image" and "label".
        """
        return self._made(kind)

    def _made(self, kind: str) -> Input:
        makers: dict[str, Callable[[], Input]] = {
            "folder": self._image_folder,
            "plain": self._plain,
            "parquet": lambda: self._exported("parquet"),
            "mds": lambda: self._exported("mds"),
        }
        if kind not in self._inputs:
            self._inputs[kind] = makers[kind]() if kind in makers else self._in_format(kind)
        return self._inputs[kind]

    @property
    def reads_remotely(self) -> bool:
        """Other libraries read local copies of remote images, so our loaders must too."""
        return self._is_remote and self.media != "image"

    def _in_format(self, name: str) -> Input:
        same = self.dataset.manifest.settings["format"] == name
        if same and (self.reads_remotely or not self._is_remote):
            return _shards(self.dataset.path, self._split, self.feature, self._label)
        return self._copied(name)

    def _copied(self, name: str) -> Input:
        if self.media == "image":
            return self._rebuilt(name)
        path = _converted(self.dataset.path, name, self.folder / "converted")
        return _shards(path, self._split, self.feature, self._label)

    def _plain(self) -> Input:
        is_plain = (
            not self._is_remote
            and (self.feature, self._label) == ("image", "label")
            and os.path.exists(storage.join(self.dataset.path, "dataset_info.json"))
            and self.dataset.manifest.settings["compression"] == "none"
            and all(
                shard.index and stop - start == shard.examples
                for shard, start, stop in self.dataset.spans() or ()
            )
        )
        return self._made("tfrecord") if is_plain else self._rebuilt("tfrecord")

    def _image_folder(self) -> Input:
        """Folders and files are numbered, since a class name may not be a valid folder name."""
        folder = self.folder / "images"
        if not folder.exists():
            tell("Writing the images to a folder")
            unfinished = self.folder / "images.unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            for number, example in enumerate(self.dataset):
                label = example[self._label] if self._label else NO_LABEL
                if label == NO_LABEL:
                    label = self._classes
                data = example[self.feature]
                extension = "jpg" if kinds.sniff(data) == "JPEG" else "png"
                path = unfinished / f"{label:06}" / f"{number:09}.{extension}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            unfinished.rename(folder)
        return _files(folder, "*/*")

    def _rebuilt(self, name: str) -> Input:
        """Builds the same bytes from the image folder, so that only the chosen split is copied."""
        from shardwright.builders.image_folder import ImageFolder  # This imports TFDS.

        builder = ImageFolder(
            data_dir=self.folder,
            config=name,
            num_shards=len(self.dataset.spans() or ()),
            check="header",
            keep_orientation=True,
            layout="classes",
        )
        path = builder.build(self._made("folder").path, overwrite=True, progress=False).path
        return _shards(path, "train", "image", "label")

    def _exported(self, name: str) -> Input:
        from ..convert import export  # This imports Beam.

        plain = self._made("plain")
        tell(f"Exporting the images as {name}")
        result = export(
            plain.path,
            name,
            str(self.folder),
            _OVERWRITE,
            name="exported",
            file_size=max(_EXPORTED_FILE_SIZE, 2 * self.summary.largest_image),
            splits={"train": plain.split},
        )
        return _files(pathlib.Path(result.path, "train"), f"*.{name}")


class BucketInputs(Inputs):
    """Uploads each input to a new folder under `bucket`, from which the loaders stream it."""

    def __init__(self, path: str, split: str | None, scratch: pathlib.Path, bucket: str) -> None:
        super().__init__(path, split, scratch)
        self._bucket_folder = storage.join(bucket, f"shardwright-loaders-{uuid.uuid4().hex}")
        self._uploaded: dict[str, Input] = {}

    def get(self, kind: str) -> Input:
        kind = "tfrecord" if kind == "plain" else kind  # A copy is always plain.
        if kind not in self._uploaded:
            self._uploaded[kind] = self._upload(kind, self._made(kind))
        return self._uploaded[kind]

    def close(self) -> None:
        """Removes the uploads."""
        storage.get_filesystem(self._bucket_folder).remove_tree(self._bucket_folder)

    def _in_format(self, name: str) -> Input:
        return self._copied(name)  # Its folder holds nothing else.

    def _upload(self, kind: str, local: Input) -> Input:
        target = storage.join(self._bucket_folder, kind)
        files = storage.get_filesystem(target)

        def in_bucket(path: str | pathlib.Path) -> str:
            return storage.join(target, os.path.relpath(path, local.path))

        tell(f"Uploading the {kind} files to {target}")
        for path in filter(pathlib.Path.is_file, pathlib.Path(local.path).rglob("*")):
            with path.open("rb") as file, files.create(in_bucket(path)) as write:
                while data := file.read(files.read_size):
                    write(data)
        return local._replace(path=target, files=list(map(in_bucket, local.files)))


def _converted(path: str, name: str, data_dir: pathlib.Path) -> str:
    from .. import convert  # This imports Beam.

    return convert.run(path, name, str(data_dir), options=_OVERWRITE).path


def _files(folder: pathlib.Path, pattern: str) -> Input:
    files = sorted(map(str, folder.glob(pattern)))
    return Input(str(folder), None, files, sum(map(os.path.getsize, files)), "image", "label")


def _shards(path: str, split: str | None, feature: str, label: str | None) -> Input:
    dataset = open_view(path, split)
    files = datasets.shard_paths(dataset)
    return Input(dataset.path, split, files, datasets.stored_bytes(dataset), feature, label)


def _fingerprint(dataset: DatasetView) -> str:
    """The result changes with the examples, so that no run reads another dataset's copies."""
    local = [] if datasets.is_remote(dataset) else datasets.shard_paths(dataset)
    facts = (dataset.path, dataset.spans(), [os.stat(path).st_mtime_ns for path in local])
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
