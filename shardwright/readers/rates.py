"""Times the reading of a dataset: its bytes, its parsed examples, and its decoded batches."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardwright import concurrency
from shardwright.formats.tfrecord import example
from shardwright.readers.dataset import Dataset, view_of
from shardwright.readers.image_loader import ImageLoader, image_field
from shardwright.schema.field import MEDIA, walk

_DECODED_SAMPLE = 256
_DECODED_CLIPS = 16

# One pass over some examples. It yields how many it has just read.
Pass = Callable[[Dataset], Iterator[float]]


class Rate(NamedTuple):
    examples: float
    stored_bytes: float
    seconds: float

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds

    @property
    def mb_per_second(self) -> float:
        return self.stored_bytes / 1e6 / self.seconds

    def to_dict(self) -> dict[str, float]:
        return {
            "examples": round(self.examples),
            "seconds": round(self.seconds, 4),
            "examples_per_second": significant(self.examples_per_second),
            "mb_per_second": significant(self.mb_per_second),
        }


class Media(NamedTuple):
    kind: str  # "image", "video", "audio", or "table" for anything else.
    feature: str


def significant(figure: float) -> float:
    """Rounds to five digits, so that a slow rate does not become zero."""
    return float(f"{figure:.5g}")


def media_of(dataset: Dataset) -> Media:
    """What the dataset mainly holds, which decides how it is read."""
    if (image := image_field(dataset)) and not image.nullable:
        return Media("image", image.name)
    for field in view_of(dataset).fields:
        if field.kind == "list" and field.element.kind == "image" and not field.nullable:
            return Media("video", field.name)
        if field.kind == "audio" and not field.nullable:
            return Media("audio", field.name)
    return Media("table", "")


def measure_stages(
    dataset: Dataset, decoded: Dataset, seconds: float, workers: int, batch_size: int, size: int
) -> dict[str, Rate]:
    """Runs each stage for about `seconds`, over as many passes as that takes.

    `decoded` is the same examples, opened with `decode=True`.
    """
    has_images = media_of(dataset).kind == "image"
    loader = ImageLoader(dataset, batch_size, size, 0, workers) if has_images else None
    timings = {
        "raw": _on_threads(_read_bytes, dataset, seconds, workers),
        "parse": _on_threads(_read_examples, dataset, seconds, workers),
    }
    if loader:
        timings["decode"] = _timed(lambda: _read_batches(loader), seconds)
    elif _has_media(dataset):
        timings["decode"] = _on_threads(_read_examples, decoded, seconds, workers)
    return _with_bytes(dataset, timings)


def raw_read_once(dataset: Dataset, seconds: float, workers: int) -> Rate:
    """Reads no byte twice, so that a cold cache stays cold."""
    started = time.perf_counter()

    def read(part: Dataset) -> float:
        examples = 0.0
        for count in _read_bytes(part):
            examples += count
            if time.perf_counter() - started >= seconds:
                break
        return examples

    parts = (dataset[start:stop] for start, stop in itertools.pairwise(_bounds(dataset, workers)))
    examples = sum(concurrency.ordered_map(read, parts, workers))
    return _with_bytes(dataset, {"raw": (examples, time.perf_counter() - started)})["raw"]


def measure_once(dataset: Dataset, decoded: Dataset, batch_size: int, size: int) -> dict[str, Rate]:
    """One pass on one thread. Decoding, which costs the most and varies least, is sampled."""
    example.load_parser()  # No part of the rate.
    passes = {"raw": _read_bytes(dataset), "parse": _read_examples(dataset)}
    if media_of(dataset).kind == "image":
        loader = ImageLoader(dataset[:_DECODED_SAMPLE], batch_size, size, workers=1)
        passes["decode"] = _read_batches(loader)
    elif _has_media(dataset):
        passes["decode"] = _read_examples(decoded[:_DECODED_CLIPS])
    timings = {}
    for name, counts in passes.items():
        started = time.perf_counter()
        timings[name] = sum(counts), time.perf_counter() - started
    return _with_bytes(dataset, timings)


def shard_parts(dataset: Dataset) -> list[tuple[str, int, int]]:
    """Each shard's name, with the positions in `dataset` where its examples start and stop."""
    parts, position = [], 0
    for shard, start, stop in view_of(dataset).spans() or ():
        parts.append((shard.name, position, position := position + stop - start))
    return parts


def shard_paths(dataset: Dataset) -> list[str]:
    readers = (
        view_of(dataset).selection.reader(span.shard) for span in view_of(dataset).spans() or ()
    )
    return [reader.path for reader in readers]


def stored_bytes(dataset: Dataset) -> float:
    """Where it takes a part of a shard, that part's share."""
    spans = view_of(dataset).spans() or []
    return sum(shard.size * (stop - start) / shard.examples for shard, start, stop in spans)


def one_after_another(rates: Sequence[Rate]) -> Rate:
    return Rate(*map(sum, zip(*rates, strict=True)))


def side_by_side(rates: Sequence[Rate]) -> Rate:
    """The sum of the workers' rates."""
    examples, stored, _ = one_after_another(rates)
    return Rate(examples, stored, examples / sum(r.examples_per_second for r in rates))


def _with_bytes(dataset: Dataset, timings: dict[str, tuple[float, float]]) -> dict[str, Rate]:
    stored = stored_bytes(dataset)
    return {
        name: Rate(examples, examples * stored / len(dataset), elapsed)
        for name, (examples, elapsed) in timings.items()
    }


def _read_bytes(dataset: Dataset) -> Iterator[float]:
    for shard, start, stop in view_of(dataset).spans() or ():
        yield from view_of(dataset).selection.reader(shard).read_bytes(start, stop)


def _read_examples(dataset: Dataset) -> Iterator[float]:
    return (1 for _ in dataset)


def _read_batches(loader: ImageLoader) -> Iterator[float]:
    with contextlib.closing(iter(loader)) as batches:
        for batch in batches:
            yield len(next(iter(batch.values())))


def _has_media(dataset: Dataset) -> bool:
    return any(field.kind in MEDIA for field in walk(view_of(dataset).fields))


def _bounds(dataset: Dataset, workers: int) -> list[int]:
    workers = min(workers, len(dataset))
    return [len(dataset) * number // workers for number in range(workers + 1)]


def _on_threads(read: Pass, dataset: Dataset, seconds: float, workers: int) -> tuple[float, float]:
    """Each thread goes round the whole dataset, from a place of its own.

    If each repeated a part, the part with the cheapest examples would make up most of the count.
    """

    def timed_from(start: int) -> float:
        parts = dataset[start:], dataset[:start]
        return _timed(lambda: itertools.chain.from_iterable(map(read, parts)), seconds)[0]

    starts = _bounds(dataset, workers)[:-1]
    for start in starts:
        next(read(dataset[start:]))  # Opens a shard and loads the parser: no part of the rate.
    started = time.perf_counter()
    return sum(concurrency.ordered_map(timed_from, starts, workers)), time.perf_counter() - started


def _timed(one_pass: Callable[[], Iterator[float]], seconds: float) -> tuple[float, float]:
    started, examples = time.perf_counter(), 0.0
    while True:
        for count in one_pass():
            examples += count
            if (elapsed := time.perf_counter() - started) >= seconds:
                return examples, elapsed
