"""`shardwright.open`, `shardwright.mix` and `Dataset`: the public face of reading."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import numpy as np

from shardwright.errors import naming_missing_packages
from shardwright.loaders.epochs import EpochOptions
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.source import DataSource, OpenMixture, mixed, source_of
from shardwright.readers import step_statistics
from shardwright.readers.opening import Path, Split, open_view
from shardwright.readers.step_statistics import StepStatistics
from shardwright.readers.view import OpenDataset
from shardwright.schema.field import Example, walk
from shardwright.storage.cache import open_cache

if TYPE_CHECKING:
    import tensorflow as tf
    from tensorflow_datasets.core.features import FeaturesDict

    from shardwright.loaders.batches import Batches
    from shardwright.loaders.torch_stream import TorchStream


def open(
    path: Path | Sequence[Path],
    split: Split | None = None,
    *,
    decode: bool = False,
    features: Sequence[str] | None = None,
    cache_dir: Path | None = None,
    cache_size: str | int | None = None,
) -> Dataset:
    """Opens a dataset's version folder, a stock TFDS dataset, or TFRecord or Avro files.

    Args:
      path: one path, or a list of datasets with the same features. Each gives its `split` in turn.
      split: a name, or any of TFDS's expressions, such as "train[:10%]" or "train+test". By
        default "train", or the only split.
      decode: whether to return images, audio and tensors as NumPy arrays.
      features: the names of the only features to read. "steps/action" names a part of one.
      cache_dir: a local folder in which to keep what is read from a bucket. Processes can share it.
      cache_size: the most that it may hold, in bytes or as text such as "200GB". It never takes
        more than nine tenths of the disk's free space.

    Raises:
      DatasetError: the path holds no finished dataset, or a damaged one.
      UsageError: the dataset has no such split or feature, or the datasets cannot be joined.
    """
    cache = open_cache(cache_dir, cache_size)
    return Dataset(open_view(path, split, decode=decode, features=features, cache=cache))


def mix(
    datasets: Sequence[Dataset], weights: Sequence[float] | None = None, *, size: int | None = None
) -> Mixture:
    """Returns a mixture of datasets with the same features, which every loader takes.

    An epoch has the datasets in exactly their shares, evenly interleaved. No example repeats until
    all the others of its dataset have been given, also across epochs.

    Args:
      datasets: what `shardwright.open` returned, or slices of that.
      weights: each dataset's share is its weight over their sum. By default they are the lengths.
      size: the examples in an epoch; by default the sum of the lengths.

    Raises:
      UsageError: the features that are read differ, or a dataset with a share is empty.
    """
    return Mixture(mixed(datasets, weights, size))


class _Loadable:
    """What a dataset and a mixture have in common."""

    _source: DataSource

    @property
    def class_names(self) -> list[str]:
        """The classes of the first label feature, or else of the first label inside a feature."""
        fields = self._source.view.fields
        for field in (*fields, *walk(fields)):
            if field.kind == "label":
                return list(field.class_names)
        return []

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        shuffle_buffer: int | None = None,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: EvenRanks | None = None,
    ) -> Batches:
        """Returns an iterable of dicts of NumPy arrays. Each iteration over it is one epoch.

        A batch has TFDS's structure, so a null is a filler and an `_is_null` flag. Lists of equal
        length are a dimension of the array. Other lists, and strings, are Python objects.

        Args:
          batch_size: the examples in a batch.
          shuffle: give each epoch an order of its own, and not the stored order.
          seed: with the epoch, it decides the shuffled order. By default it is 0 at the first call,
            and one more at each later call for the same examples.
          shuffle_buffer: the examples to shuffle at a time; by default up to 64 MB.
          drop_remainder: drop a last, smaller step.
          rank: the number of this process, from 0; by default torch.distributed's.
          world_size: the number of processes that share each epoch. Give it with `rank`.
          even_ranks: by default all ranks take the same number of steps, and each example is seen
            once. "pad" repeats and "drop" omits a few, so that all batches of a step have one size.
            "uneven" lets some ranks lack the last step, where nothing else is exact.
        """
        from shardwright.loaders.batches import Batches  # Late: this imports pyarrow.

        options = EpochOptions(
            seed=seed,
            shuffle=shuffle,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
            shuffle_buffer=shuffle_buffer,
        )
        return Batches(self._source, options, batch_size, drop_remainder)

    def to_torch(
        self,
        *,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_buffer: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: EvenRanks | None = None,
        loader_batch_size: int = 1,
    ) -> TorchStream:
        """Returns an IterableDataset. An epoch has each example once, over workers and ranks.

        Args:
          seed: with the epoch, it decides the shuffled order.
          shuffle: give each epoch an order of its own, and not the stored order.
          shuffle_buffer: the examples to shuffle at a time; by default up to 64 MB.
          rank: the number of this process, from 0; by default torch.distributed's.
          world_size: the number of processes that share each epoch. Give it with `rank`.
          even_ranks: by default all ranks take the same number of steps, and each example is seen
            once. "pad" repeats and "drop" omits a few, so that all batches of a step have one size.
            "uneven" lets some ranks lack the last step, where nothing else is exact.
          loader_batch_size: the DataLoader's, so that its batches are the epoch's steps.
        """
        from shardwright.loaders.torch_stream import TorchStream  # Late: this imports PyTorch.

        options = EpochOptions(
            seed=seed,
            shuffle=shuffle,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
            shuffle_buffer=shuffle_buffer,
        )
        return TorchStream(self._source, options, loader_batch_size)

    def close(self) -> None:
        """Closes the shards. A later read opens them again."""
        self._source.view.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Dataset(OpenDataset, _Loadable):
    """A sequence of examples, each a dict. `shardwright.open` creates it.

    Every read is verified against a checksum. It is safe to share between threads, to pickle, and
    to use after a fork.
    """

    @property
    def path(self) -> str:
        """The folder or the file that was opened, as an absolute path or a URL."""
        return self._view.path

    @property
    def features(self) -> FeaturesDict:
        """The features that are read, as TFDS's objects. Each use makes new ones."""
        with naming_missing_packages("`features`"):
            from shardwright.formats.tfds import connectors  # Late: this imports TFDS.

        return connectors.features_of(self._view.path, self._view.fields)

    def __len__(self) -> int:
        return len(self._view)

    @overload
    def __getitem__(self, key: slice) -> Dataset: ...
    @overload
    def __getitem__(self, key: SupportsIndex) -> Example: ...
    @overload
    def __getitem__(self, key: Sequence[SupportsIndex]) -> list[Example]: ...
    def __getitem__(self, key: Any) -> Dataset | Example | list[Example]:
        """Reads one example or a list of them, or selects some without reading them.

        Args:
          key: a position, which counts from the end if it is negative, a list or an array of
            positions, or a slice.
        """
        if isinstance(key, slice):
            return Dataset(self._view[key])
        if isinstance(key, list | range) or getattr(key, "ndim", 0) == 1:
            return self.__getitems__(key)
        index = self._checked(key)
        return self._view.decode(self._view.read(index), index)

    def __getitems__(self, keys: Iterable[SupportsIndex]) -> list[Example]:
        """PyTorch's DataLoader reads a batch with this."""
        given = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        if any(isinstance(key, bool) for key in given):
            raise TypeError("Give the positions of examples, and not a mask")
        indexes = [self._checked(key) for key in given]
        return self._view.take(np.array(indexes, np.int64)) if indexes else []

    def _checked(self, key: SupportsIndex) -> int:
        index, size = operator.index(key), len(self._view)
        if not -size <= index < size:
            raise IndexError(f"There is no example {key} among {size}")
        return index % size

    def __iter__(self) -> Iterator[Example]:
        return iter(self._view)

    def __repr__(self) -> str:
        # Grain compares this to check that a checkpoint belongs to the same examples. It has no
        # path, so that the checkpoint also fits a copy of the dataset.
        return f"<shardwright.Dataset of {len(self)} examples, {self._view.fingerprint()}>"

    def step_statistics(self, features: Sequence[str] | None = None) -> StepStatistics:
        """Returns the lengths of RLDS episodes, and exact statistics of the numbers in their steps.

        The first call reads every episode, and later ones use the cache.

        Args:
          features: paths inside `steps`, such as "action". By default, every small numeric one.
        """
        return step_statistics.of_view(self._view, features)

    def to_tf(self, batch_size: int | None = None) -> tf.data.Dataset:
        """Returns the same examples in the same order, as dicts of tensors.

        Args:
          batch_size: make each element a batch of this many examples, in which a length that can
            vary is ragged. By default each element is one example.
        """
        with naming_missing_packages("to_tf"):
            from shardwright.readers import tf_data  # Late: this imports TensorFlow.

        return tf_data.to_tf(self._view, batch_size)

    @property
    def _source(self) -> DataSource:  # type: ignore[override]
        return source_of(self)


class Mixture(OpenMixture, _Loadable):
    """Datasets in fixed shares. `shardwright.mix` creates it, and a loader reads it."""

    def __len__(self) -> int:
        return sum(self._source.shares([len(part.view) for part in self._source.parts]))

    def __repr__(self) -> str:
        return (
            f"<shardwright.Mixture of {len(self)} examples of {len(self._source.parts)} datasets>"
        )
