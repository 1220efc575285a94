"""Runs a list of calls side by side on Beam, and brings back what each returns."""

import dataclasses
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from shardwright import concurrency, storage
from shardwright.errors import BuildError, DatasetError, ShardwrightError, UsageError
from shardwright.runners import preflight
from shardwright.runners.payload import WorkerPayload
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode


@dataclasses.dataclass(frozen=True)
class _Job:
    calls: Sequence[Callable[[], Any]]
    results: str

    def result_path(self, number: int) -> str:
        return storage.join(self.results, str(number))


def run(
    runner: Runner,
    name: str,
    calls: Sequence[Callable[[], Any]],
    reads: str,
    writes: str | None = None,
) -> list[Any]:
    """Each call must be harmless to repeat, and return what JSON can hold.

    Args:
      reads, writes: the folders that the calls use.
    """
    if runner.makes_template or runner.dry_run:
        raise UsageError(f"`{name}` has no template and no dry run")
    if not runner.is_local:
        preflight.require_none(preflight.problems(runner, None, UserCode(), reads, writes))
    # Remote workers may share nothing with us but the dataset's own storage.
    home = writes or (tempfile.gettempdir() if runner.is_local else runner.option("temp_location"))
    scratch = storage.join(home or reads.rpartition("/")[0], f".shardwright-{uuid.uuid4().hex}")
    job = _Job(calls, storage.join(scratch, "results"))
    try:
        transform = (
            "Start" >> beam.Impulse()
            | "List" >> beam.FlatMap(_numbers, len(calls))
            | "Spread" >> beam.GroupByKey()
            | name.title() >> beam.Map(_call, runner.ship(job, UserCode(), scratch))
        )
        try:
            runner.run(transform, len(calls), name)
        except ShardwrightError:
            raise
        except Exception as error:
            raise BuildError(f"The Beam job failed: {error}") from error
        paths = map(job.result_path, range(len(calls)))
        texts = concurrency.prefetched(
            storage.read, paths, storage.get_filesystem(scratch).parallel_requests
        )
        outcomes = list(map(json.loads, texts))
    finally:
        storage.get_filesystem(scratch).remove_tree(scratch)
    for outcome in outcomes:
        if "damage" in outcome:
            raise DatasetError(outcome["damage"])
    return [outcome["result"] for outcome in outcomes]


def _numbers(_: bytes, count: int) -> Iterator[tuple[int, None]]:
    return ((number, None) for number in range(count))


def _call(numbered: tuple[int, Iterable[None]], parcel: WorkerPayload) -> None:
    job, number = parcel.open(), numbered[0]
    try:
        outcome = {"result": job.calls[number]()}
    except DatasetError as error:  # A retry would find the same, and blur the message.
        outcome = {"damage": str(error)}
    storage.write(job.result_path(number), json.dumps(outcome).encode())
    Metrics.counter("shardwright", "shards").inc()
