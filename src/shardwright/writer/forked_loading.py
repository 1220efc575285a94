"""Runs a user's `examples` in forked processes if it is Python that the GIL keeps on one core.

A table of many tiny blocks is such Python too.

The launcher forks the processes before any worker thread starts, so that they inherit no held lock.
They stay idle unless the first items prove slow. Each then takes a chunk of a shard's items at a
time, and leaves the serialized records in a temporary file. The shard's bytes are the same.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import tempfile
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

from shardwright import formats
from shardwright.formats.base import Record, group_by_size
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.sources.base import BatchLoader, Item
from shardwright.sources.functions import FunctionSource
from shardwright.util import concurrency, forking
from shardwright.writer import crash_log, plan
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.recipe import Recipe
from shardwright.writer.workspace import Workspace

_PROBE_SECONDS = 0.4
_MAX_PROBED_BYTES = 4 << 20  # A larger item would take too long to find out from.
# Checking a JPEG takes a fifth of this, and tokenizing text in Python several times as much.
_SLOW_SECONDS_PER_BYTE = 20e-9
_CHUNK_SECONDS, _MAX_CHUNK_BYTES = 0.1, 4 << 20
_MANY_BLOCKS, _TINY_BLOCK = 200, 256 << 10
_PIECE_SIZE = 1 << 20
_POLL_SECONDS = 0.1


class _Chunk(NamedTuple):
    items: Sequence[Item]
    task: str
    workspace: Workspace
    folder: str


class _Loaded(NamedTuple):
    path: str
    seconds_per_item: float
    done: int
    outcomes: tuple[Any, ...]  # See `ShardLoader.outcomes`.
    fingerprints: bytes
    statistics: Any


class ForkedLoading:
    """The tasks of a local build share one of these. `unused` is as in `forking.can_fork`."""

    def __init__(self, recipe: Recipe, size: int, unused: Collection[str]) -> None:
        self._recipe, self._size, self._unused = recipe, size, unused
        self._pool = forking.ForkPool(size, functools.partial(_load_chunk, recipe))
        self._is_slow: bool | None = None

    def close(self) -> None:
        self._pool.close()

    def load(
        self,
        items: Iterator[Item],
        task: str,
        workspace: Workspace,
        activity: Activity,
        loader: ShardLoader,
        collector: StatisticsCollector,
    ) -> Generator[Record, None, None]:
        """Yields the records of a shard. `loader` and `collector` get what they would have seen."""
        _set_up(self._recipe)
        started, cpu_started, probed = time.monotonic(), time.process_time(), 0
        while self._is_slow is None and (item := next(items, None)):
            if plan.weight(item) > _MAX_PROBED_BYTES:
                items = itertools.chain([item], items)
                self._decide(True)
                break
            yield from map(collector.add, loader.load([item]))
            probed += plan.weight(item)
            if time.monotonic() - started > _PROBE_SECONDS:
                busy = time.process_time() - cpu_started
                self._decide(busy > max(_PROBE_SECONDS / 4, _SLOW_SECONDS_PER_BYTE * probed))
        if not self._is_slow:
            yield from map(collector.add, loader.load(items))
            return
        home = None if workspace.files.remote else workspace.path("run")
        with tempfile.TemporaryDirectory(
            prefix="shardwright-", dir=home, ignore_cleanup_errors=True
        ) as folder:
            for loaded in self._load_in_processes(
                items, _Chunk((), task, workspace, folder), activity
            ):
                yield from _read_and_remove(loaded.path)
                activity.status.done += loaded.done
                loader.include(*loaded.outcomes)
                collector.include(loaded.fingerprints, loaded.statistics)

    def _decide(self, is_slow: bool) -> None:
        # If the code has since loaded a model, each process would load a copy of it.
        self._is_slow = is_slow and forking.can_fork(True, self._unused)

    def _load_in_processes(
        self, items: Iterator[Item], empty: _Chunk, activity: Activity
    ) -> Iterator[_Loaded]:
        length = 1

        def chunks() -> Iterator[_Chunk]:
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

        def load(chunk: _Chunk) -> _Loaded:
            future = self._pool.submit(chunk)
            while not wait([future], _POLL_SECONDS).done:
                activity.steps += 1  # The other process has its own watchdog.
                if activity.abandoned:
                    raise StoppedError
            activity.steps += 1
            if future.exception():
                crash_log.check_workers(chunk.workspace)
            return future.result()

        def in_flight() -> int:
            return 2 * activity.threads()

        results = concurrency.ordered_map(load, chunks(), 2 * self._size, in_flight)
        with contextlib.closing(results):
            for loaded in results:
                length = max(1, min(2 * length, int(_CHUNK_SECONDS / loaded.seconds_per_item)))
                yield loaded


def has_tiny_blocks(recipe: Recipe, shards: Sequence[plan.PlannedShard]) -> bool:
    """Returns whether a table has so many small files or row groups that Python takes the time."""
    weights = (plan.weight(item) for shard in shards for item in shard.items)
    is_many = sum(len(shard.items) for shard in shards) >= _MANY_BLOCKS
    return isinstance(recipe.loader, BatchLoader) and is_many and max(weights) < _TINY_BLOCK


def _load_chunk(recipe: Recipe, chunk: _Chunk) -> _Loaded:
    from shardwright.sources.batching import BatchingLoader  # Late: it needs pyarrow.

    activity, settings = Activity(chunk.workspace, chunk.task), recipe.settings
    batching = BatchingLoader(recipe.loader, recipe.fields)
    is_batched = batching.has_batches and not recipe.processing.finalize
    loader = ShardLoader(
        dataclasses.replace(recipe, loader=batching) if is_batched else recipe, activity
    )
    collector = StatisticsCollector(recipe.fields, recipe.processing.incidental)
    shard_format = formats.create(settings.format, settings.compression, recipe.fields)
    _set_up(recipe)
    started = time.perf_counter()

    def write() -> str:
        records = shard_format.serialize(map(collector.add, loader.load(chunk.items)))
        with tempfile.NamedTemporaryFile(dir=chunk.folder, delete=False) as file:
            for piece in group_by_size(records, _PIECE_SIZE):
                pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)
        return file.name

    path = activity.supervise(write, settings.item_timeout, on_cluster=False)
    seconds = (time.perf_counter() - started) / len(chunk.items)
    found = bytes(collector.fingerprints), collector.statistics()
    return _Loaded(path, seconds, activity.status.done, loader.outcomes(), *found)


def _set_up(recipe: Recipe) -> None:
    """Runs a builder's `setup` now, so that its time does not count as that of an item."""
    if isinstance(recipe.loader, FunctionSource):
        recipe.loader.set_up()


def _read_and_remove(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        os.unlink(path)
        while file.peek(1):
            yield from pickle.load(file)
