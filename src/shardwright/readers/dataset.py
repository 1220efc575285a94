"""`shardwright.open`, which opens one of our datasets or external files as a sequence."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.readers.joined import JoinedSelection
from shardwright.readers.view import DatasetView, Selection, Span
from shardwright.schema.field import Example, Field, walk

if TYPE_CHECKING:
    import tensorflow as tf

    from shardwright.readers.batches import Batches
    from shardwright.readers.torch_stream import TorchStream

_INFERENCE_BUDGET = 64 << 20


def open(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    split: Any = None,
    *,
    decode: bool = False,
    features: Sequence[str] | None = None,
) -> Dataset:
    """Opens a dataset's version folder, a stock TFDS dataset, or TFRecord or Avro files.

    Args:
      path: one path, or a list of datasets with the same features. Each gives its `split` in turn.
      split: a name, or any of TFDS's expressions, such as "train[:10%]" or "train+test". By
        default "train", or the only split.
      decode: whether to return images, audio and tensors as NumPy arrays.
      features: the names of the only features to read.
    """
    if isinstance(path, str | os.PathLike):
        return ResolvedPath(path, _INFERENCE_BUDGET).open(split, decode=decode, features=features)
    parts = []
    for each in path:
        try:
            parts.append(view_of(open(each, split, features=features)).selection)
        except UsageError as error:
            raise UsageError(f"{each}: {error}") from error
    if not parts:
        raise UsageError("The list of datasets to open is empty")
    joined = JoinedSelection(parts)
    return Dataset(DatasetView(joined, range(len(joined)), decode))


class ResolvedPath:
    """Decides whether a path holds one of our datasets or external files, and opens its splits.

    External files are scanned once, when `manifest` is first used. The schema of TFRecords is
    inferred from about `budget` bytes of them, or from all if that is None.
    """

    def __init__(self, path: str | os.PathLike[str], budget: int | None = None) -> None:
        self.path = manifest.locate(storage.absolute(path))
        self._manifest, self._budget = manifest.find(self.path), budget
        self.is_external = self._manifest is None
        self.notes: list[str] = []  # The scan adds what the user should know about the files.

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            from shardwright.readers import external  # Late: our own datasets do not need it.

            self._manifest, notes = external.scan(self.path, self._budget)
            self.notes += notes
        return self._manifest

    def open(
        self, split: Any = None, *, decode: bool = False, features: Sequence[str] | None = None
    ) -> Dataset:
        from shardwright.formats.tfds import slices  # Late: TFDS is slow to import.

        if split is None and (split := self.manifest.default_split) is None:
            raise UsageError(f"Choose a split of {self.path}: {', '.join(self.manifest.splits)}")
        spans = [Span(*span) for span in slices.resolve(self.manifest, split)]
        fields = _chosen(self.manifest.fields, features)
        selection = Selection(self.path, self.manifest, spans, fields)
        return Dataset(DatasetView(selection, range(len(selection)), decode))


def _chosen(fields: tuple[Field, ...], names: Sequence[str] | None) -> tuple[Field, ...]:
    if names is None:
        return fields
    known = [field.name for field in fields]
    if isinstance(names, str) or not names or not set(names) <= set(known):
        raise UsageError(f"features must be a list of some of {known}; got {names!r}")
    return tuple(field for field in fields if field.name in names)


class Dataset:
    """A sequence of examples, each a dict. `shardwright.open` creates it.

    Every read is verified against a checksum. It is safe to share between threads, to pickle, and
    to use after a fork.
    """

    def __init__(self, view: DatasetView) -> None:
        self._view = view

    @property
    def path(self) -> str:
        return self._view.path

    @property
    def class_names(self) -> list[str]:
        """The name of each number in the first label feature; empty if there is none."""
        return next((list(f.class_names) for f in walk(self._view.fields) if f.kind == "label"), [])

    def __len__(self) -> int:
        return len(self._view)

    @overload
    def __getitem__(self, key: slice) -> Dataset: ...
    @overload
    def __getitem__(self, key: SupportsIndex) -> Example: ...
    def __getitem__(self, key: slice | SupportsIndex) -> Dataset | Example:
        if isinstance(key, slice):
            return Dataset(self._view[key])
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"There is no example {key} among {len(self)}")
        return self._view.decode(self._view.read(operator.index(key)), operator.index(key))

    def __iter__(self) -> Iterator[Example]:
        return iter(self._view)

    def __repr__(self) -> str:
        # Grain compares this to check that a checkpoint belongs to the same examples.
        fingerprint = self._view.fingerprint()
        return f"<shardwright.Dataset of {len(self)} examples in {self.path}, {fingerprint}>"

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int | None = None,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: Literal["pad", "drop"] | None = None,
    ) -> Batches:
        """Returns an iterable of dicts of NumPy arrays. Each iteration over it is one epoch.

        A batch has TFDS's structure, so a null is a filler and an `_is_null` flag. Lists of equal
        length are a dimension of the array. Other lists, and strings, are Python objects.

        Args:
          shuffle_buffer: the examples to shuffle at a time; by default up to 64 MB.
          drop_remainder: drop a last, smaller batch.
          rank, world_size, even_ranks: as in `to_torch`.
        """
        from shardwright.readers.batches import Batches  # Late: this imports pyarrow.

        return Batches(
            self._view,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            shuffle_buffer=shuffle_buffer,
            drop_remainder=drop_remainder,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
        )

    def to_torch(
        self,
        *,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_buffer: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: Literal["pad", "drop"] | None = None,
        loader_batch_size: int = 1,
    ) -> TorchStream:
        """Returns an IterableDataset. An epoch has each example once, over workers and ranks.

        Args:
          shuffle_buffer: the examples that a worker shuffles at a time; by default up to 64 MB.
          rank, world_size: which share of each epoch to read; by default torch.distributed's.
          even_ranks: give every rank the same count, by repeating or dropping a few examples.
          loader_batch_size: the DataLoader's, so that an epoch has at most one short batch.
        """
        from shardwright.readers.torch_stream import TorchStream  # Late: this imports PyTorch.

        return TorchStream(
            self._view,
            seed=seed,
            shuffle=shuffle,
            shuffle_buffer=shuffle_buffer,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
            loader_batch_size=loader_batch_size,
        )

    def to_tf(self, batch_size: int | None = None) -> tf.data.Dataset:
        """Returns the same examples in the same order, as dicts of tensors.

        With `batch_size` each element is a batch, in which a length that can vary is ragged.
        """
        from shardwright.readers import tf_data  # Late: this imports TensorFlow.

        return tf_data.to_tf(self._view, batch_size)

    def close(self) -> None:
        """Closes the shards. A later read opens them again."""
        self._view.close()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def view_of(dataset: Dataset) -> DatasetView:
    """Returns the internal interface of a dataset that a user has passed in."""
    if not isinstance(dataset, Dataset):
        raise UsageError(f"Give a dataset that shardwright.open returned, not {dataset!r}")
    return dataset._view  # noqa: SLF001
