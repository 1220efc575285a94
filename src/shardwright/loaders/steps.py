"""`shardwright.StepLoader`: batches of windows of steps from RLDS episodes, decoded on threads."""

import functools
import numbers
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats.tfrecord.steps import steps_field
from shardwright.loaders.annotations import Placement
from shardwright.loaders.epochs import Batch, BatchedEpochs, EpochOptions
from shardwright.loaders.media import BatchMemory, thread_count
from shardwright.loaders.pixels import Cropping
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.reading import Draws, Reading
from shardwright.loaders.source import OpenMixture, Readable, source_of
from shardwright.media.image import crops
from shardwright.media.image.decode import checked_size, decode_natively
from shardwright.readers.steps import StepIndexes, Values, WindowReader, clipped
from shardwright.readers.view import DatasetView
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import TEMPORAL, Field
from shardwright.util import concurrency
from shardwright.util.options import check_int

# A policy needs to see nearly all of the scene.
_SCALE, _RATIO = (0.8, 1.0), (0.9, 1.1)
_MAX_OFFSET = 1 << 31


class _Feature(NamedTuple):
    field: Field  # Its name is its path inside the steps.
    offsets: np.ndarray
    shape: tuple[int, ...]  # That of the offsets as they were given: () or (count,).


class StepLoader(BatchedEpochs):
    """Each iteration is one epoch, which has a window at each step of each episode once.

    A batch has each name of `offsets`. Numbers, tensors of a fixed shape and images are arrays of
    [batch, offsets, ...], and anything else is lists. `<name>_is_pad` is bool of [batch, offsets].
    "episode_index" and "step_index" are int64 of [batch]. For a mixture, "dataset_index" says in
    which of its datasets the episode is.

    Args:
      dataset: what `shardwright.open` or `shardwright.mix` returned, with a feature "steps".
      offsets: for each path inside the steps, the steps to give, which count from the window's own.
        One outside the episode repeats its first or last step, and is true in `<name>_is_pad`. A
        single integer adds no axis. The path of a dict stands for all that it holds.
      batch_size: the windows in a batch.
      seed: with the epoch it decides the order and the crops.
      workers: decoding threads; by default one for each core.
      shuffle: give each epoch an order of its own, and not the stored order.
      size: the side of the output images, or their (height, width). All images of a window then
        share one crop, and those that are not 8-bit RGB are resized by nearest neighbor. Without
        it, images keep their size.
      crop: with `size`, "random" crops at random; "center" takes the output's shape from the
        middle; "none" resizes the whole image. By default "random" if there is a shuffle, a `scale`
        or a `ratio`, and otherwise "center".
      scale: the bounds of a random crop's fraction of the area; by default (0.8, 1).
      ratio: the bounds of a random crop's width / height; by default (0.9, 1.1).
      flip: whether to mirror the images of half the windows. Actions are not mirrored.
      center_fraction: how much of the short side "center" takes.
      antialias: when shrinking, average over all the pixels that an output pixel covers.
      shuffle_buffer: shuffle the steps of a few episodes at a time, at least this many of them.
      drop_remainder: drop a last, smaller step.
      rank: the number of this process, from 0; by default torch.distributed's.
      world_size: the number of processes that share each epoch. Give it with `rank`.
      even_ranks: as in `ImageLoader`.
    """

    def __init__(
        self,
        dataset: Readable,
        offsets: Mapping[str, int | Iterable[int]],
        batch_size: int = 32,
        seed: int = 0,
        workers: int | None = None,
        *,
        shuffle: bool = True,
        size: int | Sequence[int] | None = None,
        crop: Literal["random", "center", "none"] | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        flip: bool = False,
        center_fraction: float = 0.95,
        antialias: bool = False,
        shuffle_buffer: int | None = None,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: EvenRanks | None = None,
    ) -> None:
        source = source_of(dataset)
        options = EpochOptions(
            seed=seed,
            shuffle=shuffle,
            rank=rank,
            world_size=world_size,
            even_ranks=even_ranks,
            shuffle_buffer=shuffle_buffer,
        )
        super().__init__(source, options, batch_size=batch_size, drop_remainder=drop_remainder)
        if workers is not None:
            check_int("workers", workers)
        self._workers = workers
        self._features = _choose_features(source.view, offsets)
        self._is_mixture = isinstance(dataset, OpenMixture)
        self._indexes = StepIndexes()
        self._cropping = None
        if size is not None:
            crop = crop or ("random" if shuffle or scale or ratio else "center")
            usual = (_SCALE, _RATIO) if crop == "random" else (crops.AREA, crops.ASPECT_RATIO)
            scale, ratio = scale or usual[0], ratio or usual[1]
            self._cropping = Cropping(size, crop, scale, ratio, flip, center_fraction, antialias)
        elif crop or scale or ratio or flip or antialias:
            raise UsageError("crop, scale, ratio, flip and antialias need a size")

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), **(self._cropping.settings() if self._cropping else {})}

    def _count_units(self, records: DatasetView) -> np.ndarray:
        return self._indexes.count_steps(records)

    def _reads_whole_records(self, records: DatasetView) -> bool:
        is_remote = storage.get_filesystem(records.path).remote
        return is_remote or not self._indexes.can_read_parts(records, list(self._features))

    def _read(self, reading: Reading) -> Generator[Batch, None, None]:
        offsets = {name: feature.offsets for name, feature in self._features.items()}
        reader = WindowReader(
            reading.dataset, self._indexes, offsets, reading.requests, reading.in_use
        )
        load = functools.partial(self._load, reader, BatchMemory())
        return concurrency.ordered_map(load, reading.batches(), thread_count(self._workers))

    def _load(self, reader: WindowReader, memory: BatchMemory, draws: Draws) -> Batch:
        lengths, stored = reader.read(draws.indexes, draws.offsets)
        decoder = _WindowDecoder(self._dataset, draws, lengths, memory, self._cropping)
        batch: Batch = {}
        for name, feature in self._features.items():
            batch[name] = decoder.decode(feature, stored.pop(name))
            steps = draws.offsets[:, None] + feature.offsets
            is_pad = (steps < 0) | (steps >= lengths[:, None])
            batch[f"{name}_is_pad"] = is_pad.reshape(len(draws), *feature.shape)
        parts, episodes = self._source.locate(draws.indexes)
        batch.update(episode_index=episodes, step_index=draws.offsets.copy())
        if self._is_mixture:
            batch["dataset_index"] = parts
        return batch


class _WindowDecoder:
    """Turns the stored values of one batch of windows into what users get."""

    def __init__(
        self,
        dataset: DatasetView,
        draws: Draws,
        lengths: np.ndarray,
        memory: BatchMemory,
        cropping: Cropping | None,
    ) -> None:
        self._dataset, self._draws, self._lengths = dataset, draws, lengths
        self._memory, self._cropping = memory, cropping
        self._places: list[Placement] = []  # The first image of each window decides its crop.

    def decode(self, feature: _Feature, values: Values) -> np.ndarray | list[Any]:
        field, count = feature.field, len(feature.offsets)
        if field.kind == "image" and not field.nullable:
            decode_images = self._cropped if self._cropping else self._whole
            array = decode_images(feature, list(values))
        elif _is_array(field):
            array = np.asarray(values, field.numpy_dtype)
        else:
            convert = make_decoder([field], decode=True)
            if convert:
                values = self._map(feature, lambda v: convert({field.name: v})[field.name], values)
            windows = [list(values[at : at + count]) for at in range(0, len(values), count)]
            return windows if feature.shape else list(values)
        return array.reshape(len(self._draws), *feature.shape, *array.shape[1:])

    def _whole(self, feature: _Feature, files: list[Any]) -> np.ndarray:
        field = feature.field
        decode = field.codec().decode
        shape = field.shape
        if not shape or None in shape:
            (first,) = self._map(feature, lambda file: decode(bytes(file)), files[:1])
            shape = first.shape
        out = self._memory.empty((len(files), *shape), field.dtype or np.uint8)
        # TFDS stores the four bytes of a float as the channels of a PNG.
        are_done = decode_natively(files, out.view(np.uint8) if out.dtype == np.float32 else out)

        def finish(file: bytes, pixels: np.ndarray, is_done: bool) -> None:
            if not is_done:
                decoded = decode(bytes(file))
                if decoded.shape != pixels.shape:
                    raise BadInputError(
                        f"it has the shape {list(decoded.shape)}, and the images of its batch have "
                        f"{list(pixels.shape)}; pass size"
                    )
                pixels[:] = decoded

        if not all(are_done):
            self._map(feature, finish, files, out, are_done)
        return out

    def _cropped(self, feature: _Feature, views: list[Any]) -> np.ndarray:
        assert self._cropping
        field, count, files = feature.field, len(feature.offsets), list(map(bytes, views))
        if not self._places:
            sizes = self._map(feature, checked_size, files)[::count]
            self._places = self._cropping.place(self._draws, sizes)
        places = [place for place in self._places for _ in range(count)]
        if field.dtype or field.is_mask or (field.shape or (3,))[-1] != 3:
            decode = field.codec().decode
            moved = self._map(feature, lambda file, at: at.move_mask(decode(file)), files, places)
            return np.stack(moved)
        crops.turn_off_opencv_threads()
        out = self._memory.empty((len(files), *self._cropping.shape), np.uint8)
        tasks = self._map(feature, crops.plan, out, files, map(self._cropping.crop_at, places))
        self._map(feature, crops.finish, crops.run_natively(tasks))
        return out

    def _map(
        self, feature: _Feature, function: Callable[..., Any], *columns: Iterable
    ) -> list[Any]:
        """Calls `function` for each value of a feature. An error names the episode and the step."""
        results: list[Any] = []
        try:
            results.extend(map(function, *columns))
        except BadInputError as error:
            window, offset = divmod(len(results), len(feature.offsets))
            step = clipped(self._draws.offsets, feature.offsets, self._lengths)[window, offset]
            named = BadInputError(f"the {feature.field.name} of step {step}: {error}")
            raise self._dataset.error_at(int(self._draws.indexes[window]), named) from error
        return results


def _choose_features(
    dataset: DatasetView, offsets: Mapping[str, int | Iterable[int]]
) -> dict[str, _Feature]:
    steps = steps_field(dataset.fields)
    if not steps:
        raise UsageError(
            f'StepLoader needs RLDS episodes, whose feature "steps" is a list of dicts, which '
            f"{dataset.path} lacks"
        )
    fields = {field.name: field for field in _parts(steps.element, "")}
    if not isinstance(offsets, Mapping) or not offsets:
        raise UsageError(f"offsets must be a dict with some of {list(fields)}; got {offsets!r}")
    features = {}
    # A longer path comes later, so that it overrides the offsets of its dict.
    for path, given in sorted(offsets.items(), key=lambda item: str(item[0]).count("/")):
        names = [path] if path in fields else [n for n in fields if n.startswith(f"{path}/")]
        if not names:
            raise UsageError(f"The steps of {dataset.path} have no {path!r}, only {list(fields)}")
        array = _checked_offsets(path, given)
        features.update(
            {name: _Feature(fields[name], array.ravel(), array.shape) for name in names}
        )
    added = {"episode_index", "step_index", "dataset_index", *(f"{n}_is_pad" for n in features)}
    for name in added & features.keys():
        raise UsageError(f"A batch needs the name {name!r} for itself; leave it out of offsets")
    return features


def _parts(record: Field, prefix: str) -> Iterator[Field]:
    """Yields the parts that are no records, with their paths as their names."""
    for field in record.children:
        named = field.replace(name=prefix + field.name, nullable=field.nullable or record.nullable)
        yield from _parts(named, f"{named.name}/") if field.kind == "record" else [named]


def _checked_offsets(name: str, given: int | Iterable[int]) -> np.ndarray:
    is_series = isinstance(given, Sequence) or (isinstance(given, np.ndarray) and given.ndim > 0)
    offsets = list(given) if is_series and isinstance(given, Iterable) else [given]
    if not offsets or not all(
        isinstance(each, numbers.Integral)
        and not isinstance(each, bool)
        and abs(int(each)) < _MAX_OFFSET
        for each in offsets
    ):
        raise UsageError(
            f"The offsets of {name!r} must be an integer, or a list or range of them; got {given!r}"
        )
    return np.array(offsets if is_series else offsets[0], np.int64)


def _is_array(field: Field) -> bool:
    """Whether every step has the same number of numbers."""
    is_number = field.numpy_dtype and field.kind not in TEMPORAL
    return bool(is_number) and not field.nullable and None not in (field.shape or ())
