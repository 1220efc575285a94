"""`shardwright.ImageLoader`: shuffled, augmented batches of images, decoded on threads."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from shardwright.errors import BadInputError
from shardwright.loaders import coordinates
from shardwright.loaders.annotations import Annotations, Placement
from shardwright.loaders.epochs import Batch, EpochOptions
from shardwright.loaders.media import (
    MediaLoader,
    StoredBatch,
    StoredMedia,
    Transform,
    choose_field,
)
from shardwright.loaders.pixels import Cropping, PixelOutput, default_crop
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.source import Readable, source_of
from shardwright.media.image import crops
from shardwright.media.image.decode import checked_size
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example, Field


class ImageLoader(MediaLoader):
    """Each iteration is one epoch, which has each example once, with a new order and new crops.

    A batch is a dict of the dataset's features. The image is a uint8 array of [batch, height,
    width, 3], a non-nullable number is an array of [batch], and anything else is a list. Using the
    loader turns off OpenCV's threads for the whole process.

    Boxes and masks move with the image. A box is clipped to the crop, and an object that leaves it
    is dropped. A mask is an array of [batch, height, width, channels], with its stored values.

    Args:
      dataset: what `shardwright.open` or `shardwright.mix` returned.
      batch_size: the examples in a batch.
      size: the side of the output images, or their (height, width).
      seed: with the epoch it decides the order and the augmentation, whatever the ranks.
      workers: decoding threads; by default one for each core.
      feature: the name of the image feature, or a list of several that get the same crop.
      boxes: the format of each feature of boxes that is no `BBoxFeature`, by a path such as
        "objects/bbox". It is "REL_YXYX" or "REL_XYXY" for fractions, and "YXYX", "XYXY" or "XYWH"
        for pixels.
      masks: the images to move as masks, besides those that are declared so.
      unchanged: the features to give as they are stored, although they may be coordinates.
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
        feature: str | Sequence[str] | None = None,
        boxes: Mapping[str, str] | None = None,
        masks: Sequence[str] | None = None,
        unchanged: Sequence[str] | None = None,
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
        declared = coordinates.find_declared(source)
        unchanged = coordinates.as_names("unchanged", unchanged)
        names = coordinates.as_names("feature", feature)
        # Depth can be named beside its picture, and is no more to be blended than a mask is.
        deep = [each.name for each in view.fields if each.name in names and _is_deep(each)]
        masks = [*coordinates.as_names("masks", masks), *declared.masks, *deep]
        field, *more = _choose_images(view, names, masks)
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
        self._also_encoded, self._is_mask = more, field.name in masks
        cropped = [each.name for each in (field, *more)]
        others = [each for each in view.fields if each.name not in cropped]
        boxes = {**declared.boxes, **coordinates.as_formats(boxes)}
        self._annotations = Annotations(
            others,
            {path: boxes[path] for path in boxes if not coordinates.is_among(path, unchanged)},
            [
                path
                for path in masks
                if path not in cropped and not coordinates.is_among(path, unchanged)
            ],
        )
        coordinates.reject_left_behind(
            source, others, self._annotations.paths, unchanged, self._cropping.keeps_fractions
        )

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **self._cropping.settings()}

    def _decode(self, batch: StoredBatch) -> Batch:
        crops.turn_off_opencv_threads()
        name = self._field.name
        if not (self._also_encoded or self._annotations.fields or self._is_mask):
            return {name: self._cropped(batch, batch.media, self._cropping.draw(batch))}
        files = list(batch.media)
        places = self._cropping.place(batch, batch.map(checked_size, files))
        chosen = list(map(self._cropping.crop_at, places))
        if self._is_mask:
            masks = batch.map(self._field.codec().decode, files)
            decoded: Batch = {name: np.stack(list(map(Placement.move_mask, places, masks)))}
        else:
            decoded = {name: self._cropped(batch, files, chosen)}
        for field in self._also_encoded:
            files = batch.map(functools.partial(_present, field.name), batch.examples)
            decoded[field.name] = self._cropped(batch, files, chosen)
        moved = batch.map(self._annotations.move, batch.examples, places)
        for field in self._annotations.fields:
            values = [example[field.name] for example in moved]
            is_array = field.kind == "image" and not field.nullable
            decoded[field.name] = np.stack(values) if is_array else values
        return decoded

    def _cropped(
        self, batch: StoredBatch, files: Iterable[StoredMedia], chosen: Sequence[crops.Crop]
    ) -> np.ndarray:
        pixels = batch.memory.empty((len(batch), *self._cropping.shape), "uint8")
        tasks = batch.map(crops.plan, pixels, files, chosen)
        left = crops.run_natively(tasks)
        if any(left):
            batch.map(crops.finish, left)
        return self._output.convert(batch, pixels)


def _choose_images(view: DatasetView, names: Sequence[str], masks: Sequence[str]) -> list[Field]:
    """A mask among the names moves with the others, and decides the crop only if there are none."""
    needs = "ImageLoader needs an image feature of 8 bits"
    pictures = [field.name for field in view.fields if is_image(field) and field.name not in masks]
    if not names:
        return [choose_field(view, pictures[0] if len(pictures) == 1 else None, is_image, needs)]
    chosen = [name for name in names if name not in masks] or names[:1]
    return [choose_field(view, name, is_image, needs) for name in chosen]


def _present(name: str, example: Example) -> bytes:
    if example[name] is None:
        raise BadInputError(f"the {name} is null")
    return example[name]


def _is_deep(field: Field) -> bool:
    return field.kind == "image" and not is_image(field)


def is_image(field: Field) -> bool:
    """Whether it holds an image of 8 bits."""
    return field.kind == "image" and not field.dtype
