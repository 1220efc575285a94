"""`shardwright.ImageLoader`: shuffled, augmented batches of images, decoded on threads."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal

import numpy as np

from shardwright import concurrency, storage
from shardwright.errors import BadInputError, UsageError
from shardwright.media.image import crops
from shardwright.media.image.output import BatchMemory, ImageOutput
from shardwright.options import check_choice, check_int
from shardwright.readers import torch_context
from shardwright.readers.dataset import Dataset, view_of
from shardwright.readers.epoch_order import EpochOrder
from shardwright.readers.epochs import Epochs
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import TEMPORAL, Example, Field

Batch = dict[str, Any]


class ImageLoader(Epochs[Batch]):
    """Each iteration is one epoch, which has each example once, with a new order and new crops.

    A batch is a dict of the dataset's features. The image is a uint8 array of [batch, size, size,
    3], a non-nullable number is an array of [batch], and anything else is a list. Using the loader
    turns off OpenCV's threads for the whole process.

    Args:
      size: the side of the output images.
      seed: with the epoch and the batch size it decides every batch, whatever the `workers`.
      workers: decoding threads; by default one for each core.
      crop: "random" crops at random and flips half the images; "center" takes a square from the
        middle; "none" resizes the whole image.
      center_fraction: how much of the short side "center" takes; by default 224 of 256.
      antialias: when shrinking, average over all the pixels that an output pixel covers.
      mean, std: give float32 images of (pixel / 255 - mean) / std. Each is one number or three.
      channels_first: give images of [batch, 3, size, size].
      drop_remainder: drop a last, smaller batch.
      rank, world_size: which share of each epoch to read; by default torch.distributed's.
      even_ranks: give every rank the same count, by repeating ("pad") or dropping ("drop")
        fewer than `world_size` examples.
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
        antialias: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: Literal["pad", "drop"] | None = None,
    ) -> None:
        super().__init__(view_of(dataset), seed, shuffle, rank, world_size, even_ranks)
        if workers is not None:
            check_int("workers", workers)
        check_int("batch_size", batch_size)
        check_int("size", size)
        check_choice("crop", crop, ("random", "center", "none"))
        if not (isinstance(center_fraction, int | float) and 0 < center_fraction <= 1):
            raise UsageError(f"center_fraction must be over 0 and at most 1: {center_fraction!r}")
        image = image_field(dataset)
        if image is None:
            raise UsageError(
                f"ImageLoader needs exactly one image feature of 8 bits, which {dataset.path} lacks"
            )
        self._image = image
        self._workers = workers
        self._item_size = self._multiple = batch_size
        self._drop_remainder = bool(drop_remainder)
        self._crop = crop
        self._center_fraction = center_fraction
        self._antialias = bool(antialias)
        self._output = ImageOutput(size, mean, std, channels_first)
        self._requests = storage.get_filesystem(dataset.path).parallel_requests
        torch_context.mark_as_iterable_dataset(ImageLoader)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        torch_context.mark_as_iterable_dataset(ImageLoader)  # This may be a spawned rank.

    def _settings(self) -> dict[str, Any]:
        own = {"batch_size": self._item_size, "drop_remainder": self._drop_remainder}
        return {**super()._settings(), **own, "crop": self._crop, "size": self._output.size}

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Batch, None, None]:
        crops.turn_off_opencv_threads()
        worker = torch_context.worker()
        cores = max(1, concurrency.core_count() // (worker.num_workers if worker else 1))
        batches = (
            lane[at : at + self._item_size] for at in range(done, len(lane), self._item_size)
        )
        others = [field for field in self._dataset.fields if field != self._image]
        decode_others = make_decoder(others, self._dataset.decodes_media)
        load = functools.partial(
            self._load_batch, self._order(epoch), epoch, BatchMemory(), decode_others
        )
        return concurrency.ordered_map(load, batches, self._workers or cores)

    def _load_batch(
        self,
        order: EpochOrder,
        epoch: int,
        memory: BatchMemory,
        decode_others: Callable[[Example], Example] | None,
        batch_range: range,
    ) -> Batch:
        indexes = order.positions(batch_range.start, batch_range.stop).tolist()
        random = np.random.default_rng([self._seed, epoch, batch_range.start + 1])
        all_draws = random.random((len(indexes), crops.DRAWS + 1)).tolist()
        images = self._output.new_batch(len(indexes), memory)
        examples = list(concurrency.prefetched(self._dataset.read, indexes, self._requests))
        slots = self._output.slots(images)
        for out, index, example, draws in zip(slots, indexes, examples, all_draws, strict=True):
            data, flip = example[self._image.name], self._crop == "random" and draws[-1] < 0.5
            try:
                if data is None:
                    raise BadInputError("the image is null")
                crops.decode_into(out, data, self._chooser(draws), flip, self._antialias)
                if decode_others:
                    decode_others(example)
            except BadInputError as error:
                raise self._dataset.error_at(index, error) from error
        return {
            field.name: images if field == self._image else _column(field, examples)
            for field in self._dataset.fields
        }

    def _chooser(self, draws: Sequence[float]) -> Callable[[int, int], crops.Box]:
        if self._crop == "random":
            return functools.partial(crops.random_box, draws)
        if self._crop == "center":
            return functools.partial(crops.center_box, fraction=self._center_fraction)
        return crops.whole_box


def image_field(dataset: Dataset) -> Field | None:
    """Returns the dataset's one 8-bit image feature, or None if it has none or several."""
    images = [f for f in view_of(dataset).fields if f.kind == "image" and not f.dtype]
    return images[0] if len(images) == 1 else None


def _column(field: Field, examples: list[Example]) -> Any:
    values = [example[field.name] for example in examples]
    dtype = None if field.nullable or field.kind in TEMPORAL else field.batch_dtype
    return np.array(values, dtype) if dtype else values
