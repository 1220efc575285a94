"""Writes a split that is a plain generator, on every core of the launcher and without Beam."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from shardwright import storage
from shardwright.engine import launcher
from shardwright.errors import ShardwrightError, blame
from shardwright.util import concurrency
from shardwright.writer import progress
from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder
from shardwright.writer.keyed.job import KeyedJob, Split, SplitSummary, runs_folder
from shardwright.writer.keyed.runs import RunWriter
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class GeneratorWriter:
    job: KeyedJob
    worker: Worker
    workspace: Workspace
    threads: int
    show_progress: bool

    def write(self, split: Split, encoding: Encoding, examples: Iterable[Any]) -> None:
        workspace = self.workspace
        folder = runs_folder(workspace, is_local=True)
        try:
            summary = self._sort(split.name, encoding, examples, folder)
            tasks = self.job.plan(summary, split, workspace)
            with launcher.watched(self.worker, workspace, is_local=True):
                list(concurrency.ordered_map(self.worker.run, tasks, self.threads))
        finally:
            storage.get_filesystem(folder).remove_tree(folder)

    def _sort(
        self, split: str, encoding: Encoding, examples: Iterable[Any], folder: str
    ) -> SplitSummary:
        """Encodes a generator's examples, and sorts them into runs."""
        encoder = KeyedEncoder(encoding, self.threads, may_fork=True)
        runs = RunWriter(folder)
        element: Any = None
        counter = progress.counter(f"Generating {split}", self.show_progress)
        with contextlib.closing(encoder), counter:
            try:
                for element in itertools.islice(examples, self.job.settings.max_examples_per_split):
                    for records in encoder.add(element):
                        runs.add(records)
                        counter.update(len(records.keys))
            except ShardwrightError:
                raise
            except Exception as error:
                is_pair = isinstance(element, tuple) and len(element) == 2
                place = f", after the example with the key {element[0]!r}" if is_pair else ""
                raise blame(f"Split {split}{place}", error) from error
            for records in encoder.flush():
                runs.add(records)
                counter.update(len(records.keys))
        return dataclasses.replace(encoder.take_summary(), runs=runs.finish())
