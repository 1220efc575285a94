"""`shardwright.open`: a stored dataset as a sequence of examples."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats import manifest as manifests
from shardwright.readers.view import DatasetView, Selection, Span
from shardwright.schema.field import Example, Field, walk

if TYPE_CHECKING:
    import tensorflow as tf

    from shardwright.readers.torch_stream import TorchStream


def open(
    path: str | os.PathLike[str],
    split: Any = None,
    *,
    decode: bool = False,
    features: Sequence[str] | None = None,
) -> Dataset:
    """Opens a dataset's version folder, a stock TFDS one, or plain TFRecord or Avro files.

    Args:
      split: a name, or any of TFDS's expressions, such as "train[:10%]" or "train+test". By
        default "train", or the only split.
      decode: give images, audio and tensors as NumPy arrays.
      features: the names of the only features to read.
    """
    folder = manifests.locate(storage.absolute(path))
    manifest, selecting = manifests.find(folder), Selection
    if manifest is None:
        from shardwright.readers import external  # Late: our own datasets need none of it.

        manifest, selecting = external.survey(folder), external.ExternalSelection
    return select(selecting, folder, manifest, split, decode, features)


def select(
    selecting: type[Selection],
    folder: str,
    manifest: manifests.Manifest,
    split: Any,
    decode: bool = False,
    features: Sequence[str] | None = None,
) -> Dataset:
    if split is None:
        if "train" not in manifest.splits and len(manifest.splits) != 1:
            raise UsageError(f"Choose a split of {folder}: {', '.join(manifest.splits)}")
        split = "train" if "train" in manifest.splits else next(iter(manifest.splits))
    from shardwright.formats.tfds import slices  # Late: TFDS takes a moment to import.

    spans = [Span(*span) for span in slices.resolve(manifest, split)]
    selection = selecting(folder, manifest, spans, _chosen(manifest.fields, features))
    return Dataset(DatasetView(selection, range(len(selection)), decode))


def _chosen(fields: tuple[Field, ...], names: Sequence[str] | None) -> tuple[Field, ...]:
    if names is None:
        return fields
    known = [field.name for field in fields]
    if isinstance(names, str) or not names or not set(names) <= set(known):
        raise UsageError(f"features must be a list of some of {known}; got {names!r}")
    return tuple(field for field in fields if field.name in names)


class Dataset:
    """Examples by position or in order, each a dict. Every read is checked against a checksum.

    Safe to share between threads, to pickle, and to use after a fork. Made by `shardwright.open`.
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
        # Grain tells by this whether a checkpoint is of the same examples.
        return f"<shardwright.Dataset of {len(self)} examples in {self.path}, {self._view.fingerprint()}>"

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
        """A PyTorch IterableDataset. A pass over it has each example once, over workers and ranks.

        Args:
          shuffle_buffer: the examples that a worker shuffles at a time; by default up to 64 MB.
          rank, world_size: which share of each epoch to read; by default torch.distributed's.
          even_ranks: give every rank as many examples, by repeating or by leaving out a few.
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

    def to_tf(self) -> tf.data.Dataset:
        """The same examples in the same order, as dicts of tensors."""
        from shardwright.readers import tf_data  # Late: this imports TensorFlow.

        return tf_data.to_tf(self._view)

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
