"""`shardwright.ImageLoader`: shuffled, augmented batches of images, decoded on threads."""

from collections.abc import Sequence
from typing import Any, Literal

from shardwright.loaders.epochs import Batch, EpochOptions
from shardwright.loaders.media import (
    MediaLoader,
    StoredBatch,
    Transform,
    choose_field,
)
from shardwright.loaders.pixels import Cropping, PixelOutput, default_crop
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.source import Readable, source_of
from shardwright.media.image import crops
from shardwright.schema.field import Field


class ImageLoader(MediaLoader):
    """Each iteration is one epoch, which has each example once, with a new order and new crops.

    A batch is a dict of the dataset's features. The image is a uint8 array of [batch, height,
    width, 3], a non-nullable number is an array of [batch], and anything else is a list. Using the
    loader turns off OpenCV's threads for the whole process.

    Args:
      dataset: what `shardwright.open` or `shardwright.mix` returned.
      batch_size: the examples in a batch.
      size: the side of the output images, or their (height, width).
      seed: with the epoch it decides the order and the augmentation, whatever the ranks.
      workers: decoding threads; by default one for each core.
      feature: the name of the image feature, if there are several.
      shuffle: give each epoch an order of its own, and not the stored order.
      crop: "random" crops at random; "center" takes the output's shape from the middle; "none"
        resizes the whole image. By default "random" if there is a shuffle, a `scale` or a `ratio`,
        and otherwise "center".
      scale: the bounds of a random crop's fraction of the area.
      ratio: the bounds of a random crop's width / height.
      flip: whether to mirror half the images; by default only with crop="random".
      center_fraction: how much of the short side "center" takes; by default 224 of 256.
      antialias: when shrinking, average over all the pixels that an output pixel covers.
      transform: a function of (image, rng) that returns the augmented image. It runs on the
        threads, after the crop and before `mean` and `std`. `rng` is a NumPy generator that is
        seeded by the seed, the epoch and the example.
      mean: give float32 images of (pixel / 255 - mean) / std. It is one number or three.
      std: the divisor in that formula, likewise. Either may be given alone.
      channels_first: give images of [batch, 3, height, width].
      shuffle_buffer: shuffle at least this many examples together; by default about 200 MB.
      drop_remainder: drop a last, smaller step.
      rank: the number of this process, from 0; by default torch.distributed's.
      world_size: the number of processes that share each epoch. Give it with `rank`.
      even_ranks: by default all ranks take the same number of steps, and each example is seen
        once. "pad" repeats and "drop" omits a few, so that all batches of a step have one size.
        "uneven" lets some ranks lack the last step, where nothing else is exact.
    """

    def __init__(
        self,
        dataset: Readable,
        batch_size: int = 32,
        size: int | Sequence[int] = 224,
        seed: int = 0,
        workers: int | None = None,
        *,
        feature: str | None = None,
        shuffle: bool = True,
        crop: Literal["random", "center", "none"] | None = None,
        scale: Sequence[float] = crops.AREA,
        ratio: Sequence[float] = crops.ASPECT_RATIO,
        flip: bool | None = None,
        center_fraction: float = 0.875,
        antialias: bool = False,
        transform: Transform | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
        shuffle_buffer: int | None = None,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: EvenRanks | None = None,
    ) -> None:
        source = source_of(dataset)
        view = source.view
        needs = "ImageLoader needs exactly one image feature of 8 bits"
        field = choose_field(view, feature, is_image, needs)
        options = EpochOptions(
            seed=seed,
            shuffle=shuffle,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
            shuffle_buffer=shuffle_buffer,
        )
        super().__init__(
            source,
            field,
            options,
            batch_size=batch_size,
            drop_remainder=drop_remainder,
            workers=workers,
        )
        crop = default_crop(shuffle, scale, ratio) if crop is None else crop
        self._cropping = Cropping(size, crop, scale, ratio, flip, center_fraction, antialias)
        self._output = PixelOutput(transform, mean, std, channels_first)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self._cropping.settings()}

    def _decode(self, batch: StoredBatch) -> Batch:
        crops.turn_off_opencv_threads()
        chosen = self._cropping.draw(batch)
        pixels = batch.memory.empty((len(batch), *self._cropping.shape), "uint8")
        tasks = batch.map(crops.plan, pixels, batch.media, chosen)
        batch.map(crops.finish, crops.run_natively(tasks))
        return {self._field.name: self._output.convert(batch, pixels)}


def is_image(field: Field) -> bool:
    """Whether it holds an image of 8 bits."""
    return field.kind == "image" and not field.dtype
