"""`shardwright.AudioLoader`: padded batches of recordings or of windows, decoded on threads."""

import functools
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from shardwright.errors import BadInputError, UsageError
from shardwright.loaders.epochs import Batch, EpochOptions
from shardwright.loaders.media import (
    Encoded,
    MediaLoader,
    StoredBatch,
    choose_field,
    reject_taken_names,
)
from shardwright.loaders.order import EpochOrder, GroupedOrder
from shardwright.loaders.ranks import EvenRanks
from shardwright.loaders.source import Readable, source_of
from shardwright.loaders.state import Position
from shardwright.media.audio.codec import AudioInfo
from shardwright.media.audio.spans import Recording, Samples, read_natively
from shardwright.schema.field import Example, Field
from shardwright.util.options import check_choice, check_int, check_positive

_MEASURED_BYTES = 32 << 20  # `group_by_length` reads this much at a time.
_MAX_SAMPLE_RATE = 768_000


class _Read(NamedTuple):
    recording: Recording
    out: np.ndarray  # The part of the batch that its samples fill.
    start: int


class AudioLoader(MediaLoader):
    """Each iteration is one epoch, which has each example once, with a new order and new windows.

    A batch is a dict of the dataset's features, as in `ImageLoader`. The feature "audio" is float32
    of [batch, samples] or, with several channels, [batch, samples, channels], padded with zeros.
    "audio_length" counts each example's real samples and, with `seconds`, "audio_start" gives the
    first sample of each window. Unless they are resampled or mixed, the samples equal soundfile's.

    Args:
      dataset: what `shardwright.open` or `shardwright.mix` returned.
      batch_size: the examples in a batch.
      seed: with the epoch it decides the order and the augmentation, whatever the ranks.
      workers: decoding threads; by default one for each core.
      feature: the name of the audio feature, if there are several.
      shuffle: give each epoch an order of its own, and not the stored order.
      seconds: take a window of this length from each recording.
      start: where in its recording a window lies: at "random", in the "center", or from the "first"
        sample. By default "random" if there is a shuffle, and otherwise "center".
      sample_rate: resample to this rate, with soxr.
      mono: take the mean of the channels.
      sample_bits: the depth of the integer samples that TFDS's Audio stores, if it is not 16.
      group_by_length: batch recordings of similar length together, so that there is less padding.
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
        batch_size: int = 32,
        seed: int = 0,
        workers: int | None = None,
        *,
        feature: str | None = None,
        shuffle: bool = True,
        seconds: float | None = None,
        start: Literal["random", "center", "first"] | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        sample_bits: int = 16,
        group_by_length: bool = False,
        shuffle_buffer: int | None = None,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: EvenRanks | None = None,
    ) -> None:
        source = source_of(dataset)
        view = source.view
        needs = "AudioLoader needs exactly one feature of audio"
        field = choose_field(view, feature, is_audio, needs)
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
        if seconds is not None:
            if not isinstance(seconds, int | float):
                raise UsageError(f"seconds must be a number; got {seconds!r}")
            check_positive("seconds", seconds)
        elif start is not None:
            raise UsageError("start is for windows, so it needs seconds")
        self._start = start or ("random" if shuffle else "center")
        check_choice("start", self._start, ("random", "center", "first"))
        if sample_rate is not None:
            check_int("sample_rate", sample_rate, most=_MAX_SAMPLE_RATE)
        check_int("sample_bits", sample_bits, most=64)
        if field.is_sound and not field.sample_rate and (seconds or sample_rate):
            raise UsageError(
                f"{view.path} does not record the sample rate of {field.name!r}, so it can give "
                "only whole recordings as they are: pass neither seconds nor sample_rate"
            )
        self._sample_bits = sample_bits
        if group_by_length and seconds:
            raise UsageError("group_by_length is for whole recordings, and not for seconds")
        added = [f"{field.name}_length"]
        if seconds:
            added.append(f"{field.name}_start")
        reject_taken_names(view, field, added)
        self._seconds, self._sample_rate, self._mono = seconds, sample_rate, bool(mono)
        # The length of each recording that `group_by_length` has met, and -1 for the others.
        self._lengths = np.full(len(view), -1) if group_by_length else None
        # These features describe the recording, so they follow a conversion.
        self._described = [
            each.name
            for each in self._dataset.fields
            if (sample_rate or mono) and each.name in AudioInfo._fields and each.kind == "int"
        ]

    def _settings(self) -> dict[str, Any]:
        own = {"seconds": self._seconds, "sample_rate": self._sample_rate}
        return {**super()._settings(), **own, "group_by_length": self._lengths is not None}

    def _decode(self, batch: StoredBatch) -> Batch:
        recordings = batch.map(self._recording, batch.media)
        infos = [recording.info for recording in recordings]
        batch.map(functools.partial(self._check_alike, infos[0]), infos)
        name, channels = self._field.name, infos[0].channels
        lengths = np.array([info.num_samples for info in infos], np.int64)
        starts, width = np.zeros_like(lengths), int(lengths.max())
        if self._seconds:
            width = max(1, round(self._seconds * infos[0].sample_rate))
            spare = np.maximum(lengths - width, 0)
            if self._start == "random":
                starts = (batch.uniform(1)[:, 0] * (spare + 1)).astype(np.int64)
            elif self._start == "center":
                starts = spare // 2
            lengths = np.minimum(lengths, width)
        audio = batch.memory.empty((len(batch), width, channels), np.float32)
        parts = [row[:length] for row, length in zip(audio, lengths.tolist(), strict=True)]
        reads = list(map(_Read, recordings, parts, starts.tolist()))
        batch.map(_finish, audio, reads, read_natively(reads))
        arrays = {
            name: audio if channels > 1 else audio.reshape(len(batch), width),
            f"{name}_length": lengths,
        }
        if self._seconds:
            arrays[f"{name}_start"] = starts
        for key in self._described:
            arrays[key] = np.array([getattr(info, key) for info in infos])
        return arrays

    def _recording(self, data: Encoded | np.ndarray) -> Recording:
        if isinstance(data, np.ndarray):
            stored_rate = self._field.sample_rate or 0
            return Samples(data, stored_rate, self._sample_bits, self._sample_rate, self._mono)
        return Recording(data, self._sample_rate, self._mono)

    def _check_alike(self, first: AudioInfo, info: AudioInfo) -> None:
        if info.channels != first.channels:
            raise BadInputError(
                f"the recordings of a batch have {first.channels} and {info.channels} channels; "
                "pass mono=True"
            )
        if self._seconds and info.sample_rate != first.sample_rate:
            raise BadInputError(
                f"the windows of a batch are at {first.sample_rate} and {info.sample_rate} Hz, so "
                "they differ in length; pass sample_rate"
            )

    def _order(self, position: Position) -> EpochOrder:
        order = super()._order(position)
        if self._lengths is None:
            return order
        measure = functools.partial(self._measure, self._lengths)
        return GroupedOrder(order, position.first_step_size, measure, self._options.shuffle)

    def _measure(self, lengths: np.ndarray, indexes: np.ndarray) -> np.ndarray:
        """It first reads the lengths that are still unknown into `lengths`."""
        unknown = np.unique(indexes[lengths[indexes] < 0])
        count = max(1, _MEASURED_BYTES // self._dataset.mean_example_size())
        for start in range(0, len(unknown), count):
            some = unknown[start : start + count]
            lengths[some] = list(map(self._length, some.tolist(), self._dataset.read_many(some)))
        return lengths[indexes]

    def _length(self, index: int, example: Example) -> int:
        data = self._media_of(index, example)
        try:
            return self._recording(cast(Encoded, data)).info.num_samples
        except BadInputError as error:
            raise self._dataset.error_at(index, error) from error


def is_audio(field: Field) -> bool:
    return field.kind == "audio" or field.is_sound


def _finish(row: np.ndarray, read: _Read, is_done: bool) -> None:
    """Reads the samples if the C extension has not, and pads the rest of the example's row."""
    if not is_done:
        read.recording.read_into(read.out, read.start)
    row[len(read.out) :] = 0
