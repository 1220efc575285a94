"""Loads items in a process for each core, where they are Python that the GIL keeps on one.

That is a user's `examples` that is declared to be stateless, or a table of many tiny blocks. Each
process takes a chunk of a shard's items at a time, and leaves the serialized records in a temporary
file. The shard's bytes are the same as on threads.
"""

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

import numpy as np

from shardwright.formats.base import Record
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.schema.field import Field
from shardwright.sources.base import BatchLoader, Item
from shardwright.sources.functions import setup_of
from shardwright.util import concurrency
from shardwright.util.forking import ForkPool, WorkerDiedError
from shardwright.writer import crash_log, plan
from shardwright.writer.checking import Outcome
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.recipe import Recipe
from shardwright.writer.workspace import Workspace

Result = TypeVar("Result")

_CHUNK_SECONDS, _MAX_CHUNK_BYTES = 0.1, 4 << 20
_MANY_BLOCKS, _TINY_BLOCK = 200, 256 << 10
_POLL_SECONDS = 0.1


class Chunk(NamedTuple):
    """Some items of a task. An update decides its fields only after the processes have started."""

    items: Sequence[Item]
    fields: tuple[Field, ...]
    listed_fields: tuple[Field, ...] | None
    task: str
    workspace: Workspace
    folder: str


class LoadedChunk(NamedTuple):
    path: str  # Of the file that holds the records, one after another.
    sizes: Sequence[np.ndarray]  # Those of the records, in groups that are read at once.
    seconds_per_item: float
    done: int  # In the units of `Task.size`.
    outcome: Outcome
    fingerprints: bytes
    statistics: FeatureStatistics


def has_tiny_blocks(recipe: Recipe, shards: Sequence[plan.PlannedShard]) -> bool:
    """Returns whether a table has so many small files or row groups that Python takes the time."""
    weights = (plan.weight(item) for shard in shards for item in shard.items)
    is_many = sum(len(shard.items) for shard in shards) >= _MANY_BLOCKS
    return isinstance(recipe.loader, BatchLoader) and is_many and max(weights) < _TINY_BLOCK


def load_in(
    pool: ForkPool,
    items: Iterable[Item],
    *,
    recipe: Recipe,
    task: str,
    workspace: Workspace,
    activity: Activity,
    loader: ShardLoader,
) -> Generator[Record, None, None]:
    """Yields the records of a task, and tells `loader` what it would have seen of them.

    The pool's function must be `load_chunk` for each `Chunk`.
    """
    from shardwright.formats import record_arrays  # Late: it needs pyarrow.

    home = None if workspace.files.remote else workspace.path("run")
    with tempfile.TemporaryDirectory(
        prefix="shardwright-", dir=home, ignore_cleanup_errors=True
    ) as folder:
        empty = Chunk((), recipe.fields, recipe.listed_fields, task, workspace, folder)
        for loaded in _load_chunks(pool, items, empty, activity):
            with open(loaded.path, "rb") as file:
                os.unlink(loaded.path)
                for sizes in loaded.sizes:
                    offsets = np.append(0, np.cumsum(sizes))
                    yield record_arrays.in_buffer(file.read(offsets[-1]), offsets)
            activity.status.done += loaded.done
            loader.outcome.extend(loaded.outcome)
            loader.collector.include(loaded.fingerprints, loaded.statistics)


def load_chunk(recipe: Recipe, chunk: Chunk) -> LoadedChunk:
    """Runs in a process of the pool."""
    # Late: they need pyarrow.
    from shardwright.formats import record_arrays, row_writers
    from shardwright.sources.batching import BatchingLoader

    setup = setup_of(recipe.loader)
    if setup:
        setup.result()  # Its time must not count as that of an item.
    recipe = dataclasses.replace(recipe, fields=chunk.fields, listed_fields=chunk.listed_fields)
    if not (isinstance(recipe.loader, BatchLoader) or recipe.processing.finalize):
        batching = BatchingLoader(recipe.loader, recipe.loaded_fields)
        recipe = dataclasses.replace(recipe, loader=batching) if batching.has_batches else recipe
    activity = Activity(chunk.workspace, chunk.task)
    loader, sizes = ShardLoader(recipe, activity), []

    def write() -> str:
        with tempfile.NamedTemporaryFile(dir=chunk.folder, delete=False) as file:
            for records in loader.load_serialized(chunk.items):
                file.write(row_writers.content(records))
                sizes.append(record_arrays.sizes(records))
        return file.name

    started = time.perf_counter()
    path = activity.supervise(write, recipe.settings.item_timeout, on_cluster=False)
    return LoadedChunk(
        path=path,
        sizes=sizes,
        seconds_per_item=(time.perf_counter() - started) / len(chunk.items),
        done=activity.status.done,
        outcome=loader.outcome,
        fingerprints=bytes(loader.collector.fingerprints),
        statistics=loader.collector.statistics(),
    )


def result_of(
    call: Future[Result],
    workspace: Workspace,
    activity: Activity,
    meanwhile: Callable[[], None] = lambda: None,
) -> Result:
    """Waits for another process, which has its own watchdog. If that dies, it names the input."""
    while not wait([call], _POLL_SECONDS).done:
        activity.steps += 1
        meanwhile()
        if activity.abandoned:
            raise StoppedError
    activity.steps += 1
    if isinstance(call.exception(), WorkerDiedError):
        crash_log.check_workers(workspace)
    return call.result()


def _load_chunks(
    pool: ForkPool, items: Iterable[Item], empty: Chunk, activity: Activity
) -> Iterator[LoadedChunk]:
    """The chunks grow until each takes about a tenth of a second."""
    length = 1

    def chunks() -> Iterator[Chunk]:
        chunk: list[Item] = []
        size = 0
        for item in items:
            chunk.append(item)
            size += plan.weight(item)
            if len(chunk) >= length or size >= _MAX_CHUNK_BYTES:
                yield empty._replace(items=chunk)
                chunk, size = [], 0
        if chunk:
            yield empty._replace(items=chunk)

    def load(chunk: Chunk) -> LoadedChunk:
        return result_of(pool.submit(chunk), chunk.workspace, activity)

    def in_flight() -> int:
        return 2 * activity.threads()

    results = concurrency.ordered_map(load, chunks(), 2 * activity.max_threads, in_flight)
    with contextlib.closing(results):
        for loaded in results:
            length = max(1, min(2 * length, int(_CHUNK_SECONDS / loaded.seconds_per_item)))
            yield loaded
