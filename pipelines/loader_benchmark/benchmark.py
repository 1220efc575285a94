"""Runs loaders in turns on the same cores, and checks the output of each.

A round compares all loaders on one workload and one state of the page cache.
"""

import contextlib
import pathlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.util.terminal import tell

from . import page_cache
from .catalog import IMAGE_WORKLOADS
from .loaders.job import Job
from .process import LoaderError, LoaderProcess
from .results import BenchmarkConfig, Epoch, LoaderResult


def run(results: Sequence[LoaderResult], config: BenchmarkConfig, logs: pathlib.Path) -> None:
    """Fills in each result. A loader that fails is stopped, and the others continue."""
    logs.mkdir(parents=True, exist_ok=True)
    benchmark = _Benchmark(results, config, logs)
    try:
        for key in dict.fromkeys((result.workload, result.cache) for result in results):
            benchmark.run_round([each for each in results if (each.workload, each.cache) == key])
        benchmark.stop(gracefully=True)
    finally:
        benchmark.stop(gracefully=False)


@contextlib.contextmanager
def clean_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C would, and only then end the process."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # The `timeout` command signals both its child and the group.
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    candidates = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    # A signal that is ignored, as SIGHUP is under `nohup`, stays ignored.
    handled = [each for each in candidates if signal.getsignal(each) == signal.SIG_DFL]
    for each in handled:
        signal.signal(each, interrupt)
    try:
        yield
    finally:
        for each in handled:
            signal.signal(each, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


class _Benchmark:
    def __init__(
        self, results: Sequence[LoaderResult], config: BenchmarkConfig, logs: pathlib.Path
    ) -> None:
        self._results, self._config, self._logs = results, config, logs
        self._processes: dict[str, LoaderProcess] = {}

    def run_round(self, results: Sequence[LoaderResult]) -> None:
        for result in results:
            if not result.error:
                with self._recording_failure(result):
                    self._warm_up(result)
        for number in range(max(result.epoch_count for result in results)):
            tell(f"Timing {results[0].workload}, {results[0].cache}, epoch {number + 1}")
            # The order alternates, so that a drift in the machine's speed favours no loader.
            for result in reversed(results) if number % 2 else results:
                if not result.error and number < result.epoch_count:
                    with self._recording_failure(result):
                        result.epochs.append(self._run_epoch(result))
        for result in results:
            if result.loader.name in self._processes:
                # This frees its memory, which would otherwise count in the next round.
                with self._recording_failure(result):
                    self._processes[result.loader.name].request("close")

    def stop(self, gracefully: bool) -> None:
        while self._processes:
            self._processes.popitem()[1].stop(gracefully)

    @contextlib.contextmanager
    def _recording_failure(self, result: LoaderResult) -> Iterator[None]:
        try:
            yield
        except LoaderError as error:
            tell(f"{result.label}: {error.status}: {error}")
            if process := self._processes.pop(result.loader.name, None):
                process.stop(gracefully=error.status != "timed out")
            # In a later round, the same loader would only hang or fail again.
            for each in self._results:
                if each.loader == result.loader and len(each.epochs) < each.epoch_count:
                    each.error = error

    def _warm_up(self, result: LoaderResult) -> None:
        tell(f"Warming up {result.label}")
        loader, config = result.loader, self._config
        if loader.name not in self._processes:
            started = time.perf_counter()
            log = self._logs / f"{loader.name}.log"
            self._processes[loader.name] = LoaderProcess(
                loader, config.cores, config.time_limit, log
            )
            version = self._processes[loader.name].request("start")["version"]
            for each in self._results:
                if each.loader == loader:
                    each.version, each.startup_seconds = version, time.perf_counter() - started
        # This follows the start, so that no input is made for a loader that is not installed.
        job = self._job(result)
        started = time.perf_counter()
        self._processes[loader.name].request("open", job=job._asdict())
        result.startup_seconds += time.perf_counter() - started
        result.warm_up = self._run_epoch(result)

    def _job(self, result: LoaderResult) -> Job:
        inputs = result.inputs
        try:
            source = inputs.get(result.loader.input)
        except (BuildError, OSError) as error:
            raise LoaderError("no input", str(error)) from error
        result.stored_bytes = source.stored_bytes
        scratch = inputs.folder / "loaders" / result.loader.name
        scratch.mkdir(parents=True, exist_ok=True)
        return Job(
            loader=result.loader.name,
            workload=result.workload,
            batch_size=self._config.batch_size,
            size=self._config.size,
            workers=self._config.workers,
            examples=len(inputs.dataset),
            feature=source.feature,
            label=source.label,
            all_jpeg=inputs.summary.all_jpeg,
            path=source.path,
            split=source.split,
            files=source.files,
            scratch=str(scratch),
        )

    def _run_epoch(self, result: LoaderResult) -> Epoch:
        process, job = self._processes[result.loader.name], self._job(result)
        if result.cache == "cold":
            process.request("close")  # Pages that the loader has mapped cannot be evicted.
            process.request("open", job=job._asdict())
        cached = None
        if not storage.get_filesystem(job.path).remote:
            # Some loaders read a copy that they made themselves.
            copies = (str(path) for path in pathlib.Path(job.scratch).rglob("*") if path.is_file())
            prepare = page_cache.evict if result.cache == "cold" else page_cache.fill
            cached = prepare([*job.files, *copies])
        reply = process.request("epoch", job=job._asdict())
        _check_output(reply, job, result.inputs.summary.class_sizes)
        result.output = {"dtype": reply["dtype"], "shape": reply["shape"]}
        timing = reply["seconds"], reply["first_batch_seconds"], reply["cpu_seconds"]
        return Epoch(*timing, reply["peak_bytes"], cached)


def _check_output(reply: dict[str, Any], job: Job, class_sizes: list[int]) -> None:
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
