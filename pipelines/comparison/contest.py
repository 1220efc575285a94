"""Runs loaders in turns, on the same cores, and checks what each gives."""

import contextlib
import dataclasses
import os
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.errors import BuildError
from shardwright.terminal import tell

from . import page_cache
from .catalog import IMAGE_WORKLOADS
from .loaders.job import Job
from .process import LoaderError, LoaderProcess
from .results import Entry, Epoch


@dataclasses.dataclass(frozen=True)
class Rules:
    batch_size: int
    size: int
    workers: int
    time_limit: float  # In seconds, for starting and for each epoch.

    @property
    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[: self.workers]


def run(entries: Sequence[Entry], rules: Rules, logs: pathlib.Path) -> None:
    """Fills in each entry. A loader that fails is ended, and the others go on."""
    logs.mkdir(parents=True, exist_ok=True)
    contest = _Contest(entries, rules, logs)
    try:
        for heat in dict.fromkeys((entry.workload, entry.cache) for entry in entries):
            contest.heat([entry for entry in entries if (entry.workload, entry.cache) == heat])
        contest.end(gently=True)
    finally:
        contest.end(gently=False)


class _Contest:
    def __init__(self, entries: Sequence[Entry], rules: Rules, logs: pathlib.Path) -> None:
        self._entries, self._rules, self._logs = entries, rules, logs
        self._processes: dict[str, LoaderProcess] = {}

    def heat(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if not entry.error:
                with self._failure_noted(entry):
                    self._warm_up(entry)
        for number in range(max(entry.wanted_epochs for entry in entries)):
            tell(f"Timing {entries[0].workload}, {entries[0].cache}, epoch {number + 1}")
            # Back and forth, so that a machine that drifts favours no place in the order.
            for entry in reversed(entries) if number % 2 else entries:
                if not entry.error and number < entry.wanted_epochs:
                    with self._failure_noted(entry):
                        entry.epochs.append(self._epoch(entry))
        for entry in entries:
            if entry.loader.name in self._processes:
                with self._failure_noted(entry):  # Frees the memory, for the next heat's figure.
                    self._processes[entry.loader.name].ask("close")

    def end(self, gently: bool) -> None:
        while self._processes:
            self._processes.popitem()[1].end(gently)

    @contextlib.contextmanager
    def _failure_noted(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except LoaderError as error:
            tell(f"{entry.label}: {error.status}: {error}")
            if process := self._processes.pop(entry.loader.name, None):
                process.end(gently=error.status != "timed out")
            # Its next entry would only wait or fail again.
            for each in self._entries:
                if each.loader == entry.loader and len(each.epochs) < each.wanted_epochs:
                    each.error = error

    def _warm_up(self, entry: Entry) -> None:
        tell(f"Warming up {entry.label}")
        name, rules = entry.loader.name, self._rules
        if name not in self._processes:
            started = time.perf_counter()
            log = self._logs / f"{name}.log"
            self._processes[name] = LoaderProcess(entry.loader, rules.cores, rules.time_limit, log)
            version = self._processes[name].ask("start")["version"]
            for each in self._entries:
                if each.loader == entry.loader:
                    each.version, each.startup_seconds = version, time.perf_counter() - started
        job = self._job(entry)  # After the start, so that no input is made for a missing loader.
        started = time.perf_counter()
        self._processes[name].ask("open", job=job._asdict())
        entry.startup_seconds += time.perf_counter() - started
        entry.warm_up = self._epoch(entry)

    def _job(self, entry: Entry) -> Job:
        inputs = entry.inputs
        try:
            source = inputs.get(entry.loader.input)
        except (BuildError, OSError) as error:
            raise LoaderError("no input", str(error)) from error
        entry.stored_bytes = source.stored_bytes
        scratch = inputs.folder / "loaders" / entry.loader.name
        scratch.mkdir(parents=True, exist_ok=True)
        return Job(
            loader=entry.loader.name,
            workload=entry.workload,
            batch_size=self._rules.batch_size,
            size=self._rules.size,
            workers=self._rules.workers,
            examples=len(inputs.dataset),
            feature=source.feature,
            label=source.label,
            all_jpeg=inputs.census.all_jpeg,
            path=source.path,
            split=source.split,
            files=source.files,
            scratch=str(scratch),
        )

    def _epoch(self, entry: Entry) -> Epoch:
        process, job = self._processes[entry.loader.name], self._job(entry)
        if entry.cache == "cold":
            process.ask("close")  # Pages that it has mapped cannot be dropped.
            process.ask("open", job=job._asdict())
        share = None
        if job.files:
            # Some loaders read a copy of their own making.
            own = (str(path) for path in pathlib.Path(job.scratch).rglob("*") if path.is_file())
            prepare = page_cache.evict if entry.cache == "cold" else page_cache.fill
            share = prepare([*job.files, *own])
        reply = process.ask("epoch", job=job._asdict())
        _check(reply, job, entry.inputs.census.class_sizes)
        entry.output = {"dtype": reply["dtype"], "shape": reply["shape"]}
        timing = reply["seconds"], reply["first_batch_seconds"], reply["cpu_seconds"]
        return Epoch(*timing, reply["peak_bytes"], share)


def _check(reply: dict[str, Any], job: Job, class_sizes: list[int]) -> None:
    if reply["examples"] != job.examples:
        problem = f"an epoch had {reply['examples']:,} examples, not {job.examples:,}"
    elif job.label and reply["class_sizes"] != class_sizes:
        problem = "an epoch did not have the dataset's number of examples in each class"
    elif reply["largest_batch"] > job.batch_size:
        problem = f"a batch had {reply['largest_batch']} examples, not {job.batch_size}"
    elif job.workload in IMAGE_WORKLOADS and sorted(reply["shape"]) != sorted([3, *[job.size] * 2]):
        problem = f"its images have the shape {reply['shape']}"
    else:
        return
    raise LoaderError("wrong output", problem)
