"""`shardwright.VideoLoader`: batches of clips, from stored frames or video files, on threads."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shardwright.errors import BadInputError, UnsupportedInputError, UsageError
from shardwright.loaders import coordinates
from shardwright.loaders.epochs import Batch, EpochOptions
from shardwright.loaders.image import is_image
from shardwright.loaders.media import (
    Encoded,
    MediaLoader,
    StoredBatch,
    Transform,
    choose_field,
    reject_taken_names,
)
from shardwright.loaders.pixels import Cropping, PixelOutput, default_crop
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.source import Readable, source_of
from shardwright.media.image import crops
from shardwright.media.image.crops import Crop
from shardwright.schema.field import Field
from shardwright.schema.traversal import BadElementError
from shardwright.util.options import check_choice, check_int

_PIXELS = "video"
_NUMBERS = "video_frames"
ADDED_NAMES = (_PIXELS, _NUMBERS)


class VideoLoader(MediaLoader):
    """Each iteration is one epoch, which has one clip of each example, with one crop for the clip.

    A batch is a dict of the dataset's other features, as in `ImageLoader`, and of two arrays.
    "video" is uint8 of [batch, frames, height, width, 3]. "video_frames" is int64 of [batch,
    frames], and gives each frame's position in its example. A short video repeats its last frame.

    Args:
      dataset: what `shardwright.open` or `shardwright.mix` returned.
      batch_size: the examples in a batch.
      frames: the length of a clip.
      size: the side of the output frames, or their (height, width).
      seed: with the epoch it decides the order and the augmentation, whatever the ranks.
      workers: decoding threads; by default one for each core.
      feature: the name of the video feature, if there are several.
      shuffle: give each epoch an order of its own, and not the stored order.
      stride: the step between a clip's frames. 2 takes every other frame.
      start: where in its video a clip lies: at "random", in the "center", or from the "first"
        frame. By default "random" with crop="random", and otherwise "center".
      crop: "random" crops at random; "center" takes the output's shape from the middle; "none"
        resizes the whole frame. By default "random" if there is a shuffle, a `scale` or a `ratio`,
        and otherwise "center".
      scale: the bounds of a random crop's fraction of the area.
      ratio: the bounds of a random crop's width / height.
      flip: whether to mirror half the clips; by default only with crop="random".
      center_fraction: how much of the short side "center" takes; by default 224 of 256.
      antialias: when shrinking, average over all the pixels that an output pixel covers.
      transform: a function of (clip, rng) that returns the augmented clip, as in `ImageLoader`.
      mean: give float32 clips of (pixel / 255 - mean) / std. It is one number or three.
      std: the divisor in that formula, likewise. Either may be given alone.
      channels_first: give clips of [batch, 3, frames, height, width].
      shuffle_buffer: shuffle at least this many examples together; by default about 200 MB.
      drop_remainder: drop a last, smaller step.
      rank: the number of this process, from 0; by default torch.distributed's.
      world_size: the number of processes that share each epoch. Give it with `rank`.
      even_ranks: by default all ranks take the same number of steps, and each example is seen
        once. "pad" repeats and "drop" omits a few, so that all batches of a step have one size.
        "uneven" lets some ranks lack the last step, where nothing else is exact.
    """

    _takes_views = True

    def __init__(
        self,
        dataset: Readable,
        batch_size: int = 8,
        frames: int = 16,
        size: int | Sequence[int] = 112,
        seed: int = 0,
        workers: int | None = None,
        *,
        feature: str | None = None,
        shuffle: bool = True,
        stride: int = 1,
        start: Literal["random", "center", "first"] | None = None,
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
        needs = "VideoLoader needs exactly one feature of 8-bit videos, or of lists of 8-bit frames"
        field = choose_field(view, feature, is_video, needs)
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
        check_int("frames", frames)
        check_int("stride", stride)
        crop = default_crop(shuffle, scale, ratio) if crop is None else crop
        self._start = start or ("random" if crop == "random" else "center")
        check_choice("start", self._start, ("random", "center", "first"))
        reject_taken_names(view, field, ADDED_NAMES)
        declared = coordinates.find_declared(source)
        left_behind = [path for path in (*declared.boxes, *declared.masks) if path != field.name]
        self._frames, self._stride = frames, stride
        self._cropping = Cropping(size, crop, scale, ratio, flip, center_fraction, antialias)
        if left_behind and not self._cropping.keeps_fractions:
            raise UsageError(
                f"VideoLoader cannot move {', '.join(left_behind)} along with a crop or a flip. "
                'Pass crop="none", or leave them out with shardwright.open(path, features=[...])'
            )
        self._output = PixelOutput(transform, mean, std, channels_first)

    def _settings(self) -> dict[str, Any]:
        own = {"frames": self._frames, "stride": self._stride, "start": self._start}
        return {**super()._settings(), **self._cropping.settings(), **own}

    def _decode(self, batch: StoredBatch) -> Batch:
        crops.turn_off_opencv_threads()
        chosen = self._cropping.draw(batch)
        places = batch.uniform(1, stream=1)[:, 0]
        if self._start != "random":
            places[:] = 0.5 if self._start == "center" else 0
        numbers = np.empty((len(batch), self._frames), np.int64)
        decode_into = self._file_into if self._field.kind == "video" else self._frames_into
        pixels = batch.memory.empty((*numbers.shape, *self._cropping.shape), np.uint8)
        batch.map(decode_into, pixels, batch.media, chosen, places, numbers)
        return {_PIXELS: self._output.convert(batch, pixels), _NUMBERS: numbers}

    def _choose(self, place: float, count: int) -> list[int]:
        """Returns a clip of a video with `count` frames. `place` is in [0, 1)."""
        if not count:
            raise BadInputError("the video has no frames")
        span = (self._frames - 1) * self._stride + 1
        first = int(place * max(1, count - span + 1))
        return [min(number, count - 1) for number in range(first, first + span, self._stride)]

    def _frames_into(
        self,
        out: np.ndarray,
        frames: list[Encoded],
        crop: Crop,
        place: float,
        numbers: np.ndarray,
    ) -> None:
        chosen = self._choose(place, len(frames))
        numbers[:] = chosen
        try:
            tasks = []
            for pixels, number in zip(out, chosen, strict=True):
                tasks.append(crops.plan(pixels, bytes(frames[number]), crop))
            for task, number in zip(crops.run_natively(tasks), chosen, strict=True):  # noqa: B007
                crops.finish(task)
        except BadInputError as error:
            raise BadElementError(self._field.name, number, error) from error

    def _file_into(
        self,
        out: np.ndarray,
        data: Encoded,
        crop: Crop,
        place: float,
        numbers: np.ndarray,
    ) -> None:
        from shardwright.media.video import clips  # Late: stored frames do not need PyAV.

        def cropped(frame: np.ndarray) -> np.ndarray:
            if frame.dtype != np.uint8:
                raise UnsupportedInputError("VideoLoader cannot crop depth; use decode=True")
            pixels = np.empty_like(out[0])
            crops.crop_into(pixels, frame, crop)
            return pixels

        choose = functools.partial(self._choose, place)
        numbers[:], frames = clips.read_frames(bytes(data), choose, cropped)
        np.stack(frames, out=out)


def is_video(field: Field) -> bool:
    """Whether it holds a video file or a list of frames, of 8 bits. No frame may be null."""
    if field.kind == "list":
        return is_image(field.element) and not field.element.nullable
    return field.kind == "video" and not field.dtype
