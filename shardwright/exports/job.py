"""The Beam pipeline of an export: a worker turns one source shard into one or more files."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.metrics import Metrics

from shardwright import exports, parallel, storage
from shardwright.errors import BadInputError, BuildError, DatasetError, ShardwrightError
from shardwright.exports.base import ExampleError, ExportedFile, Layout
from shardwright.readers.dataset import Dataset
from shardwright.running.runner import Runner
from shardwright.running.shipping import Parcel
from shardwright.running.user_code import UserCode


class Part(NamedTuple):
    split: str
    number: int  # Within its split.
    shard: str
    examples: Dataset


@dataclasses.dataclass(frozen=True)
class Job:
    format: str
    layout: Layout
    parts: Sequence[Part]
    output: str
    scratch: str  # A folder that both the workers and the launcher reach.

    def receipt(self, number: int) -> str:
        return storage.join(self.scratch, "receipts", str(number))


def run(job: Job, runner: Runner) -> dict[str, list[ExportedFile]]:
    """Returns each split's files, in the order of its examples."""
    transform = (
        "Start" >> beam.Impulse()
        | "ListShards" >> beam.FlatMap(_numbers, len(job.parts))
        | "Spread" >> beam.GroupByKey()
        | "Export" >> beam.Map(_export, runner.ship(job, UserCode(), job.scratch))
    )
    try:
        runner.run(transform, len(job.parts), "export")
    except ShardwrightError:
        raise
    except Exception as error:
        raise BuildError(f"The Beam job failed: {error}") from error
    requests = storage.of(job.scratch).parallel_requests
    receipts = parallel.prefetched(storage.read, map(job.receipt, range(len(job.parts))), requests)
    splits: dict[str, list[ExportedFile]] = {}
    for part, text in zip(job.parts, receipts, strict=True):
        receipt = json.loads(text)
        if "error" in receipt:
            raise BuildError(receipt["error"])
        files = [ExportedFile(*file) for file in receipt["files"]]
        if (written := sum(file.examples for file in files)) != len(part.examples):
            raise BuildError(f"{part.shard} gave {written} examples, not {len(part.examples)}")
        splits.setdefault(part.split, []).extend(files)
    return splits


def _numbers(_: bytes, count: int) -> Iterator[tuple[int, None]]:
    return ((number, None) for number in range(count))


def _export(numbered: tuple[int, Iterable[None]], parcel: Parcel) -> None:
    """Harmless to repeat: each file appears whole, with the same name and bytes."""
    job: Job = parcel.open()
    part = job.parts[numbered[0]]

    def path_of(piece: int) -> str:
        return storage.join(job.output, part.split, f"{part.number:05}-{piece:05}.{job.format}")

    receipt: dict[str, Any]
    try:  # A retry would find the same fault, and blur the message.
        files = exports.exporter(job.format).write(job.layout, part.examples._all_stored(), path_of)
        receipt = {"files": list(files)}
        Metrics.counter("shardwright", "examples").inc(len(part.examples))
    except ExampleError as error:
        receipt = {"error": str(part.examples._undecodable(error.position, BadInputError(error)))}
    except DatasetError as error:
        receipt = {"error": str(error)}
    storage.write(job.receipt(numbered[0]), json.dumps(receipt).encode())
