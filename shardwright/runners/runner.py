"""Picks a Beam runner and runs a pipeline on it."""

import contextlib
import copy
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import apache_beam as beam
import psutil
from apache_beam.options import pipeline_options as groups
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.runner import PipelineState
from apache_beam.transforms import environments

from shardwright import concurrency
from shardwright.errors import BuildError, UsageError
from shardwright.options import worker_count
from shardwright.runners import dataflow, options, payload
from shardwright.runners.user_code import UserCode

Content = TypeVar("Content")

_LOCAL_ENGINES = ("direct", "switchingdirect", "fnapi")
# Dataflow and Flink start a worker for each core, so a second thread only hides waits.
_REMOTE_THREADS = 2


class Runner:
    """Where a pipeline runs. Takes Beam's own options, as an object or as command-line flags."""

    def __init__(
        self,
        beam_options: Any | Sequence[str] | None = None,
        beam_runner: Any | str | None = None,
        workers: int | None = None,
        dry_run: bool = False,
    ) -> None:
        self._options = options.checked(beam_options)
        self._given = self._options.get_all_options(drop_default=True)
        chosen = beam_runner or self.option("runner") or "direct"
        name = chosen if isinstance(chosen, str) else type(chosen).__name__
        self.engine = engine = name.rpartition(".")[2].lower().removesuffix("runner")
        if engine == "dask":
            raise UsageError(
                "DaskRunner is refused: it can give wrong results with no error. Use the "
                "DirectRunner, DataflowRunner, or PortableRunner for Flink and Spark."
            )
        self.is_local = engine in _LOCAL_ENGINES
        self.is_dataflow = engine in ("dataflow", "testdataflow")
        self.makes_template = bool(self.option("template_location"))
        if self.makes_template and not self.is_dataflow:
            raise UsageError("--template_location needs --runner DataflowRunner")
        self.dry_run = dry_run or str(self.option("dry_run")).lower() not in ("none", "false")
        if workers is None:
            workers = self.option("direct_num_workers") or None  # Beam's 0 is every core.
        self._workers = worker_count(workers)
        if self.is_local and not isinstance(chosen, fn_runner.FnApiRunner):
            # The DirectRunner would first download Prism. This is the engine it falls back on.
            chosen = fn_runner.FnApiRunner()
        try:
            self._runner = beam.runners.create_runner(chosen) if isinstance(chosen, str) else chosen
        except ValueError as error:
            raise UsageError(str(error)) from error
        self.in_process = (
            self.is_local
            and self.option("direct_running_mode") != "multi_processing"
            and isinstance(
                self._runner._default_environment, environments.EmbeddedPythonEnvironment  # noqa: SLF001
            )
        )

    def option(self, name: str) -> Any:
        """The value of a Beam option that the user set; else None."""
        return self._given.get(name)

    @property
    def runs_in_containers(self) -> bool:
        """Then its workers have neither our files nor our packages."""
        environment = self.option("environment_type") or "DOCKER"
        return self.is_dataflow or (not self.is_local and environment == "DOCKER")

    @property
    def image(self) -> str | None:
        if not self.runs_in_containers:
            return None
        given = self.option("sdk_container_image") or self.option("worker_harness_container_image")
        for each in self.option("environment_options") or ():
            if each.startswith("docker_container_image="):
                given = given or each.partition("=")[2]
        return given or (None if self.is_dataflow else self.option("environment_config"))

    @property
    def needs_staging(self) -> bool:
        """Whether the workers' image is Beam's own, which lacks Shardwright."""
        return self.runs_in_containers and (not self.image or "/beam_python" in self.image)

    def threads_in_each_process(self, tasks: int) -> int:
        if not self.is_local:
            return _REMOTE_THREADS
        return self._workers if self.in_process else -(-self._workers // min(self._workers, tasks))

    def ship(
        self, content: Content, code: UserCode, folder: str
    ) -> contextlib.AbstractContextManager[payload.WorkerPayload[Content]]:
        """Makes `content` available to the workers. Other processes get it through `folder`."""
        if self.in_process:
            return payload.share(content)
        return contextlib.nullcontext(payload.stage(content, code, folder))

    def wait_for_earlier_job(self, record_path: str) -> None:
        """Waits for a Dataflow job whose launcher was cut off."""
        dataflow.rejoin(self._options if self.is_dataflow else None, record_path)

    def run_nothing(self, name: str) -> None:
        self.run("NothingToDo" >> beam.Impulse(), 1, name)

    def run(
        self,
        transform: beam.PTransform,
        tasks: int,
        name: str,
        code: UserCode | None = None,
        record_path: str | None = None,
        look: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs `transform`, which has `tasks` things to do side by side, to its end.

        A Dataflow job's id is kept at `record_path` for as long as it runs. While local worker
        processes run, `look` is called now and then, and may raise.
        """
        beam_options = copy.deepcopy(self._options)
        if self.is_local:
            # In Beam's default mode these are threads that need no socket; its gRPC modes
            # listen on every network interface.
            direct = beam_options.view_as(groups.DirectOptions)
            direct.direct_num_workers = min(self._workers, tasks)
            logging.getLogger(fn_runner.__name__).addFilter(_is_not_about_in_memory_workers)
        elif not self.option("job_name"):
            beam_options.view_as(groups.GoogleCloudOptions).job_name = dataflow.job_name(name)
        with tempfile.TemporaryDirectory(prefix="shardwright-staging-") as folder:
            if self.needs_staging:
                from shardwright.runners import staging  # Late: only a launcher needs `wheel`.

                staging.stage(beam_options.view_as(groups.SetupOptions), code, folder)
            pipeline = self._pipeline(beam_options)
            pipeline | transform
            if self.in_process:
                result = concurrency.interruptibly(pipeline.run)
            elif self.is_local:
                result = _run_on_processes(pipeline, look)
            else:
                result = pipeline.run()
            if self.is_dataflow:
                dataflow.follow(result, pipeline.options, record_path)
            elif (state := result.wait_until_finish()) != PipelineState.DONE:
                raise BuildError(f"The Beam job ended in the state {state}")

    def _pipeline(self, beam_options: Any) -> beam.Pipeline:
        # Beam's validation looks for credentials for 20 seconds even under --no_auth, except
        # in a dry run.
        beam_options.view_as(groups.TestOptions).dry_run = bool(self.option("no_auth"))
        try:
            pipeline = beam.Pipeline(self._runner, beam_options)
        except ValueError as error:
            raise UsageError(str(error)) from error
        pipeline.options.view_as(groups.TestOptions).dry_run = False
        return pipeline


def _is_not_about_in_memory_workers(record: logging.LogRecord) -> bool:
    # Beam warns that they do not run in parallel. They do; a contract test holds it to that.
    return not str(record.msg).startswith("If direct_num_workers is not equal to 1")


_ENDING_SECONDS = 15  # At the end of a job, workers exit a little before it does.


def _run_on_processes(pipeline: beam.Pipeline, look: Callable[[], None]) -> Any:
    """Beam waits for ever for a dead worker, or else reports only that its channel has closed."""
    try:
        return concurrency.interruptibly(pipeline.run, look, watcher())
    except RuntimeError as error:
        if "Channel closed" in str(error):
            raise BuildError("A worker died") from error
        raise


def watcher() -> Callable[[], None]:
    """Call what it gives now and then. That raises once a worker started since has gone."""
    earlier = set(_living())  # Those of a failed job may end at any time.
    seen: set[psutil.Process] = set()
    missing = concurrency.Stopwatch()

    def look() -> None:
        seen.update(living := set(_living()) - earlier)
        if living == seen:
            missing.reset()
        elif missing.seconds() > _ENDING_SECONDS:
            raise BuildError("A worker died")

    return look


def _living() -> Iterator[psutil.Process]:
    for child in psutil.Process().children(recursive=True):
        # It has just ended, or is another user's and so no worker.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if any("sdk_worker_main" in word for word in child.cmdline()):
                yield child
