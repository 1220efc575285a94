"""Beam's side of a `Runner`: its runner object and options, which make and run pipelines."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import psutil
from apache_beam.options import pipeline_options as groups
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState
from apache_beam.transforms import environments

from shardwright.errors import BuildError, UsageError
from shardwright.runners import dataflow, engines, options, payload, portable, sizing
from shardwright.util import concurrency
from shardwright.util.forking import WorkerDiedError

_GRACE_SECONDS = 15  # At the end of a job, workers exit a little before it does.


class Backend:
    """Parses and checks Beam's options, and creates the runner that they or `beam_runner` name."""

    def __init__(
        self, beam_options: Any | Sequence[str] | None, beam_runner: Any | str | None
    ) -> None:
        self.options = options.parsed(beam_options)
        self.given: dict[str, Any] = self.options.get_all_options(drop_default=True)
        chosen = beam_runner or self.given.get("runner") or engines.DEFAULT
        engines.refuse_unsupported(chosen)
        self.engine = engines.engine_of(chosen)
        self._is_local = self.engine in engines.LOCAL
        self._is_dataflow = self.engine in engines.DATAFLOW
        if self._is_local and not isinstance(chosen, fn_runner.FnApiRunner):
            # The DirectRunner would first download Prism. This is the engine it falls back on.
            chosen = fn_runner.FnApiRunner()
        if self.engine == "flink" and isinstance(chosen, str):
            chosen = portable.FlinkRunner()
        try:
            self._runner = beam.runners.create_runner(chosen) if isinstance(chosen, str) else chosen
        except ValueError as error:
            raise UsageError(str(error)) from error
        options.refuse_unknown(self.options, self._flags_of_runner)
        embedded = environments.EmbeddedPythonEnvironment
        self.in_process = (
            self._is_local
            and self.given.get("direct_running_mode") != "multi_processing"
            and isinstance(self._runner._default_environment, embedded)  # noqa: SLF001
        )

    def _flags_of_runner(self) -> list[str] | None:
        """Most options of Flink and Spark are known only to their job server."""
        if self.engine in ("flink", "spark") or self.given.get("job_endpoint"):
            return portable.flags_of_job_server(self._runner, self.options)
        return []

    def errors(self) -> list[str]:
        return options.beam_errors(self.options, self._is_dataflow)

    @property
    def environment(self) -> str:
        return portable.environment_type(self.engine, self.options)

    @property
    def is_loopback(self) -> bool:
        return self.environment == "LOOPBACK" and isinstance(self._runner, PortableRunner)

    @property
    def has_flink_cluster(self) -> bool:
        return self.engine == "flink" and portable.has_flink_cluster(self.options)

    def wait_for_earlier_job(self, record_path: str) -> None:
        dataflow.rejoin(self.options if self._is_dataflow else None, record_path)

    def new_pipeline(
        self, name: str, workers: int, tasks: int | None, checks_types: bool
    ) -> beam.Pipeline:
        beam_options = copy.deepcopy(self.options)
        if not checks_types:
            beam_options.view_as(groups.TypeOptions).pipeline_type_check = False
        if self._is_local:
            # In Beam's default mode these are threads that need no socket; its gRPC modes
            # listen on every network interface.
            direct = beam_options.view_as(groups.DirectOptions)
            direct.direct_num_workers = min(workers, tasks or workers)
            logging.getLogger(fn_runner.__name__).addFilter(_hide_parallelism_warning)
        elif not self.given.get("job_name"):
            beam_options.view_as(groups.GoogleCloudOptions).job_name = dataflow.job_name(name)
        if self.engine == "spark" and not self.given.get("environment_cache_millis"):
            portable.keep_workers_between_stages(beam_options)
        if self._is_dataflow and tasks:
            sizing.set_default_workers(beam_options, tasks)
        # Beam's validation looks for credentials for 20 seconds even under --no_auth, except
        # in a dry run.
        beam_options.view_as(groups.TestOptions).dry_run = bool(self.given.get("no_auth"))
        try:
            pipeline = beam.Pipeline(self._runner, beam_options)
        except ValueError as error:
            raise UsageError(str(error)) from error
        pipeline.options.view_as(groups.TestOptions).dry_run = False
        return pipeline

    def execute(
        self, pipeline: beam.Pipeline, record_path: str | None, check: Callable[[], None]
    ) -> Any:
        if self.in_process:
            result = concurrency.interruptibly(pipeline.run)
        elif self._is_local:
            result = _run_on_processes(pipeline, check)
        else:
            result = self._submit(pipeline)
        if self._is_dataflow:
            dataflow.follow(result, pipeline.options, record_path)
        elif (state := portable.wait(result, check)) != PipelineState.DONE:
            raise BuildError(f"The Beam job ended in the state {state}")
        return result

    def _submit(self, pipeline: beam.Pipeline) -> Any:
        with payload.with_variables(sizing.worker_variables(pipeline.options)):
            explaining: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if self._is_dataflow:
                explaining = dataflow.explaining_refusals(pipeline.options)
            elif isinstance(self._runner, PortableRunner):
                explaining = portable.submitting(pipeline.options)
            with explaining:
                return pipeline.run()


def _hide_parallelism_warning(record: logging.LogRecord) -> bool:
    # Beam warns that they do not run in parallel. A contract test shows that they do.
    return not str(record.msg).startswith("If direct_num_workers is not equal to 1")


def _run_on_processes(pipeline: beam.Pipeline, check: Callable[[], None]) -> Any:
    """Detects a dead worker, on which Beam hangs or reports only a closed channel."""
    try:
        return concurrency.interruptibly(pipeline.run, check, watcher())
    except RuntimeError as error:
        if "Channel closed" in str(error):
            raise WorkerDiedError("A worker died") from error
        raise


def watcher() -> Callable[[], None]:
    """Returns a function to poll. It raises if a worker started after this call dies."""
    earlier = set(_live_workers())  # A failed job's workers may exit at any time.
    seen: set[psutil.Process] = set()
    missing = concurrency.Stopwatch()

    def check() -> None:
        seen.update(living := set(_live_workers()) - earlier)
        if living == seen:
            missing.reset()
        elif missing.seconds() > _GRACE_SECONDS:
            raise WorkerDiedError("A worker died")

    return check


def _live_workers() -> Iterator[psutil.Process]:
    for child in psutil.Process().children(recursive=True):
        # The process has just exited, or belongs to another user.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if any("sdk_worker_main" in word for word in child.cmdline()):
                yield child
