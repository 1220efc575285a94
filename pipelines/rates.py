"""Times the three stages of reading a dataset, each of which includes the one before it.

"raw" reads the stored bytes, "parse" turns them into examples, and "decode" also decodes media.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright.dataset import Dataset
from shardwright.errors import UsageError
from shardwright.formats.tfrecord import example
from shardwright.loaders.audio import AudioLoader
from shardwright.loaders.image import ImageLoader
from shardwright.loaders.media import MediaLoader
from shardwright.loaders.video import ADDED_NAMES, VideoLoader, is_video
from shardwright.readers.view import DatasetView
from shardwright.schema.field import MEDIA, walk
from shardwright.storage import traffic
from shardwright.util import concurrency

from .datasets import file_paths, main_media, stored_bytes
from .formatting import round_significant

_SAMPLED_IMAGES = 256
_SAMPLED_CLIPS = 16
_CLIP_FRAMES = 16
_AUDIO_BATCH_MILLISECONDS = 20 * 60_000  # This bounds the memory of a padded batch.

# Reads each example of a view once. As it goes, it yields the number that it has just read.
_Read = Callable[[DatasetView], Iterator[float]]
# A number of examples, and the seconds that they took.
_Timing = tuple[float, float]


class Rate(NamedTuple):
    examples: float
    stored_bytes: float
    seconds: float
    # These two are 0 unless the dataset is in a bucket. They include what was read ahead.
    requests: int = 0
    downloaded_bytes: int = 0

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds

    @property
    def mb_per_second(self) -> float:
        return self.stored_bytes / 1e6 / self.seconds

    def to_dict(self) -> dict[str, float]:
        downloads = {"requests": self.requests, "downloaded_bytes": self.downloaded_bytes}
        return {
            "examples": round(self.examples),
            "seconds": round(self.seconds, 4),
            "examples_per_second": round_significant(self.examples_per_second),
            "mb_per_second": round_significant(self.mb_per_second),
            **(downloads if self.requests else {}),
        }


def measure_stages(
    view: DatasetView, seconds: float, workers: int, batch_size: int, size: int
) -> dict[str, Rate]:
    """Runs each stage for about `seconds`, over as many passes as that takes."""
    loader = _loader(view, batch_size, size, workers)
    stages = {
        "raw": lambda: _time_on_threads(_read_bytes, view, seconds, workers),
        "parse": lambda: _time_on_threads(_read_examples, view, seconds, workers),
    }
    if loader:
        stages["decode"] = lambda: _repeat_for(lambda: _read_batches(loader), seconds)
    elif _has_media(view):
        decoding = _decoding(view)
        stages["decode"] = lambda: _time_on_threads(_read_examples, decoding, seconds, workers)
    return {name: _measure(view, stage) for name, stage in stages.items()}


def read_raw_once(view: DatasetView, seconds: float, workers: int) -> Rate:
    """Times the raw stage without reading any byte twice, so that a cold cache stays cold."""
    started = time.perf_counter()

    def read(part: DatasetView) -> float:
        examples = 0.0
        for count in _read_bytes(part):
            examples += count
            if time.perf_counter() - started >= seconds:
                break
        return examples

    parts = (view[start:stop] for start, stop in itertools.pairwise(_bounds(view, workers)))
    return _measure(view, lambda: _time_once(concurrency.ordered_map(read, parts, workers)))


def measure_once(view: DatasetView, batch_size: int, size: int) -> dict[str, Rate]:
    """Times one pass on one thread. Decoding costs the most and varies least, so it is sampled."""
    example.load_parser()  # Loading it must not count towards the rate.
    passes = {"raw": _read_bytes(view), "parse": _read_examples(view)}
    sampled = _SAMPLED_IMAGES if main_media(view).kind == "image" else _SAMPLED_CLIPS
    if loader := _loader(view[:sampled], batch_size, size, workers=1):
        passes["decode"] = _read_batches(loader)
    elif _has_media(view):
        passes["decode"] = _read_examples(_decoding(view[:_SAMPLED_CLIPS]))
    return {
        name: _measure(view, functools.partial(_time_once, counts))
        for name, counts in passes.items()
    }


def in_sequence(runs: Sequence[Mapping[str, Rate]]) -> dict[str, Rate]:
    """Combines the stages of runs that followed one another, so their times add up."""
    return {
        name: Rate(*map(sum, zip(*(run[name] for run in runs), strict=True))) for name in runs[0]
    }


def in_parallel(runs: Sequence[Mapping[str, Rate]]) -> dict[str, Rate]:
    """Combines the stages of runs that were simultaneous, so their rates add up."""
    return {
        name: total._replace(
            seconds=total.examples / sum(run[name].examples_per_second for run in runs)
        )
        for name, total in in_sequence(runs).items()
    }


def _measure(view: DatasetView, stage: Callable[[], _Timing]) -> Rate:
    # Other threads of a Beam worker read other shards, so only this view's files count.
    with traffic.counting(file_paths(view)) as meter:
        examples, elapsed = stage()
    stored = examples * stored_bytes(view) / len(view)
    return Rate(examples, stored, elapsed, meter.requests, meter.downloaded)


def _time_once(counts: Iterator[float]) -> _Timing:
    started = time.perf_counter()
    return sum(counts), time.perf_counter() - started


def _read_bytes(view: DatasetView) -> Iterator[float]:
    for shard, start, stop in view.spans() or ():
        yield from view.selection.reader(shard).read_bytes(start, stop)


def _read_examples(view: DatasetView) -> Iterator[float]:
    return (1 for _ in view)


def _loader(view: DatasetView, batch_size: int, size: int, workers: int) -> MediaLoader | None:
    """Returns None for media that no loader reads, such as 16-bit frames or nested images."""
    dataset, (kind, name) = Dataset(view), main_media(view)
    fields = {field.name: field for field in view.fields}
    if kind == "image":
        try:
            return ImageLoader(dataset, batch_size, size, 0, workers)
        except UsageError:  # Other features may be places in the image, which a timing can ignore.
            others = [other for other in fields if other != name]
            return ImageLoader(dataset, batch_size, size, 0, workers, unchanged=others)
    if kind == "audio" and f"{name}_length" not in fields:
        longest = max(_extremes(view, f"{name}: milliseconds"), default=_AUDIO_BATCH_MILLISECONDS)
        count = min(batch_size, _AUDIO_BATCH_MILLISECONDS // max(1, longest))
        return AudioLoader(dataset, max(1, count), workers=workers, feature=name, mono=True)
    if kind == "video" and is_video(fields.pop(name)) and fields.keys().isdisjoint(ADDED_NAMES):
        count = max(1, batch_size // _CLIP_FRAMES)  # It then has as many frames as one of images.
        if 0 not in _extremes(view, f"{name}: frames"):
            load = functools.partial(
                VideoLoader, dataset, count, _CLIP_FRAMES, size, workers=workers, feature=name
            )
            try:
                return load()
            except UsageError:  # It has boxes, which a crop would not move.
                return load(crop="none")
    return None


def _extremes(view: DatasetView, measure: str) -> list[int]:
    """Returns each split's smallest and largest value, if the build recorded them."""
    spreads = (split["spreads"] for split in view.manifest.statistics.get("splits", {}).values())
    return [each[measure][end] for each in spreads if measure in each for end in ("least", "most")]


def _read_batches(loader: MediaLoader) -> Iterator[float]:
    with contextlib.closing(iter(loader)) as batches:
        for batch in batches:
            yield len(next(iter(batch.values())))


def _decoding(view: DatasetView) -> DatasetView:
    return DatasetView(view.selection, view.positions, decodes_media=True)


def _has_media(view: DatasetView) -> bool:
    return any(field.kind in MEDIA for field in walk(view.fields))


def _bounds(view: DatasetView, workers: int) -> list[int]:
    workers = min(workers, len(view))
    return [len(view) * number // workers for number in range(workers + 1)]


def _time_on_threads(read: _Read, view: DatasetView, seconds: float, workers: int) -> _Timing:
    """Each thread cycles through the whole dataset, starting at a different position.

    If each repeated its own part, the part with the cheapest examples would dominate the count.
    """

    def count_from(start: int) -> float:
        parts = view[start:], view[:start]
        return _repeat_for(lambda: itertools.chain.from_iterable(map(read, parts)), seconds)[0]

    starts = _bounds(view, workers)[:-1]
    for start in starts:
        next(read(view[start:]))  # This opens a shard and loads the parser before timing starts.
    started = time.perf_counter()
    return sum(concurrency.ordered_map(count_from, starts, workers)), time.perf_counter() - started


def _repeat_for(one_pass: Callable[[], Iterator[float]], seconds: float) -> _Timing:
    started, examples = time.perf_counter(), 0.0
    while True:
        for count in one_pass():
            examples += count
            if (elapsed := time.perf_counter() - started) >= seconds:
                return examples, elapsed
