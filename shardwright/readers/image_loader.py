"""`shardwright.ImageLoader`: shuffled, augmented batches of images, decoded on threads."""

import functools
from collections.abc import Callable, Generator
from typing import Any, Literal

import numpy as np

from shardwright import parallel, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.images import crops
from shardwright.readers.dataset import Dataset
from shardwright.schema import Field
from shardwright.settings import require_whole, worker_count

Batch = dict[str, Any]

_ARRAY_TYPES = {"label": np.int64, "int": np.int64, "float": np.float32, "bool": np.bool_}


class ImageLoader:
    """Each pass over it is one epoch, with each example once and a new order and new crops.

    A batch is a dict of the dataset's features: the image as a uint8 array of
    [batch, size, size, 3], numbers as arrays of [batch], and anything else as a list.
    Using it turns off OpenCV's own threads, for the whole process.

    Args:
      size: the side of the output images.
      seed: with the epoch and the batch size it decides every batch, whatever the `workers`.
      workers: decoding threads; by default one for each core.
      crop: "random" crops at random and flips half the images; "center" takes a square from the
        middle; "none" resizes the whole image.
      center_fraction: how much of the short side "center" takes; by default 224 of 256.
      drop_remainder: leave out a last, smaller batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 32,
        size: int = 224,
        seed: int = 0,
        workers: int | None = None,
        *,
        shuffle: bool = True,
        crop: Literal["random", "center", "none"] = "random",
        center_fraction: float = 0.875,
        drop_remainder: bool = False,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"ImageLoader takes what shardwright.open returns, not {dataset!r}")
        self._workers = worker_count(workers)
        require_whole("batch_size", batch_size)
        require_whole("size", size)
        require_whole("seed", seed, least=0)
        if crop not in ("random", "center", "none"):
            raise UsageError(f'crop must be "random", "center" or "none", not {crop!r}')
        if not (isinstance(center_fraction, int | float) and 0 < center_fraction <= 1):
            raise UsageError(f"center_fraction must be over 0 and at most 1: {center_fraction!r}")
        image = image_field(dataset)
        if image is None:
            raise UsageError(f"ImageLoader needs exactly one image feature; {dataset.path} has not")
        self._image = image
        self._dataset = dataset
        self._batch_size = batch_size
        self._size = size
        self._seed = seed
        self._shuffle = shuffle
        self._crop = crop
        self._center_fraction = center_fraction
        self._drop_remainder = drop_remainder
        self._requests = storage.of(dataset.path).parallel_requests
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Sets which epoch the next pass is. They count from 0."""
        require_whole("epoch", epoch, least=0)
        self._epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(len(self._dataset), self._batch_size)
        return whole + bool(rest and not self._drop_remainder)

    def __iter__(self) -> Generator[Batch, None, None]:
        crops.turn_off_opencv_threads()
        epoch = self._epoch
        self._epoch += 1
        order = np.arange(len(self._dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch, 0]).shuffle(order)
        load = functools.partial(self._load_batch, order, epoch)
        return parallel.ordered_map(load, range(len(self)), self._workers)

    def _load_batch(self, order: np.ndarray, epoch: int, number: int) -> Batch:
        indexes = order[number * self._batch_size : (number + 1) * self._batch_size].tolist()
        random = np.random.default_rng([self._seed, epoch, number + 1])
        all_draws = random.random((len(indexes), crops.DRAWS + 1)).tolist()
        images = np.empty((len(indexes), self._size, self._size, 3), np.uint8)
        examples = list(parallel.prefetched(self._dataset._stored, indexes, self._requests))
        for index, example, out, draws in zip(indexes, examples, images, all_draws, strict=True):
            choose: Callable[[int, int], crops.Box] = {
                "random": functools.partial(crops.random_box, draws),
                "center": functools.partial(crops.center_box, fraction=self._center_fraction),
                "none": crops.whole_box,
            }[self._crop]
            try:
                flip = self._crop == "random" and draws[-1] < 0.5
                crops.decode_into(out, example[self._image.name], choose, flip)
            except BadInputError as error:
                raise self._dataset._undecodable(index, error) from error
        return {
            field.name: images if field == self._image else _column(field, examples)
            for field in self._dataset._fields
        }


def image_field(dataset: Dataset) -> Field | None:
    """The dataset's one image feature; None if it has none, or several."""
    images = [field for field in dataset._fields if field.kind == "image"]
    return images[0] if len(images) == 1 else None


def _column(field: Field, examples: list[dict[str, Any]]) -> Any:
    values = [example[field.name] for example in examples]
    if field.nullable or field.kind not in _ARRAY_TYPES:
        return values
    return np.array(values, dtype=_ARRAY_TYPES[field.kind])
