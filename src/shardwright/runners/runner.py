"""Picks a Beam runner and runs a pipeline on it."""

import contextlib
import copy
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import apache_beam as beam
import psutil
from apache_beam.options import pipeline_options as groups
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState
from apache_beam.transforms import environments

from shardwright.errors import BuildError, UsageError
from shardwright.runners import dataflow, options, payload, portable, sizing
from shardwright.runners.user_code import UserCode, unstaged_neighbors
from shardwright.util import concurrency, terminal
from shardwright.util.forking import WorkerDiedError
from shardwright.util.options import worker_count

Content = TypeVar("Content")

_LOCAL_ENGINES = ("direct", "switchingdirect", "fnapi")
# A cluster runs a bundle on each core, so a second thread only hides waits.
_REMOTE_THREADS = 2


class Runner:
    """Runs pipelines. It takes Beam's options as an object or as command-line flags."""

    def __init__(
        self,
        beam_options: Any | Sequence[str] | None = None,
        beam_runner: Any | str | None = None,
        workers: int | None = None,
        dry_run: bool = False,
    ) -> None:
        self._options = options.parsed(beam_options)
        self._given = self._options.get_all_options(drop_default=True)
        chosen = beam_runner or self.option("runner") or "direct"
        refuse_unsupported(chosen)
        self.engine = engine = engine_of(chosen)
        self.is_local = engine in _LOCAL_ENGINES
        self.is_dataflow = engine in ("dataflow", "testdataflow")
        self.makes_template = bool(self.option("template_location"))
        if self.makes_template and not self.is_dataflow:
            raise UsageError("--template_location needs --runner DataflowRunner")
        self.dry_run = dry_run or str(self.option("dry_run")).lower() not in ("none", "false")
        if workers is None:
            workers = self.option("direct_num_workers") or None  # 0 means every core.
        self.workers = worker_count(workers)
        if self.is_local and not isinstance(chosen, fn_runner.FnApiRunner):
            # The DirectRunner would first download Prism. This is the engine it falls back on.
            chosen = fn_runner.FnApiRunner()
        if engine == "flink" and isinstance(chosen, str):
            chosen = portable.FlinkRunner()
        try:
            self._runner = beam.runners.create_runner(chosen) if isinstance(chosen, str) else chosen
        except ValueError as error:
            raise UsageError(str(error)) from error
        options.refuse_unknown(self._options, self._flags_of_runner)
        self.shuffles_in_memory = shuffles_in_memory(self._runner)
        embedded = environments.EmbeddedPythonEnvironment
        self.in_process = (
            self.is_local
            and self.option("direct_running_mode") != "multi_processing"
            and isinstance(self._runner._default_environment, embedded)  # noqa: SLF001
        )

    def option(self, name: str) -> Any:
        """Returns a Beam option if the user set it, or else None."""
        return self._given.get(name)

    def _flags_of_runner(self) -> list[str] | None:
        """Most options of Flink and Spark are known only to their job server."""
        if self.engine in ("flink", "spark") or self.option("job_endpoint"):
            return portable.flags_of_job_server(self._runner, self._options)
        return []

    def beam_errors(self) -> list[str]:
        return options.beam_errors(self._options, self.is_dataflow)

    @property
    def works_here(self) -> bool:
        """Whether the workers run on this machine, as they also do for `LOOPBACK`."""
        is_loopback = portable.environment_type(self.engine, self._options) == "LOOPBACK"
        return self.is_local or (is_loopback and isinstance(self._runner, PortableRunner))

    @property
    def runs_in_containers(self) -> bool:
        """Whether the workers lack the launcher's files and packages."""
        environment = portable.environment_type(self.engine, self._options)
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
        return self.workers if self.in_process else -(-self.workers // min(self.workers, tasks))

    def ship(
        self, content: Content, code: UserCode, folder: str
    ) -> contextlib.AbstractContextManager[payload.WorkerPayload[Content]]:
        """Makes `content` available to the workers. Other processes get it through `folder`."""
        if self.in_process:
            return payload.share(content)
        return contextlib.nullcontext(payload.stage(content, code, folder))

    def notes_on_files(self, code: UserCode) -> list[str]:
        """Says which of the user's files go to a cluster, and which may be missed there."""
        if self.is_local or not code.files:
            return []
        staged = sorted({*code.files, *code.for_workers()})
        notes = [f"These files are staged for the workers: {', '.join(staged)}."]
        unstaged = unstaged_neighbors(code)
        if unstaged:
            notes.append(
                f"The builder's code names {', '.join(unstaged)}, which is not staged. If the "
                "workers read it, pass it to --stage."
            )
        return notes

    def notes_on_packages(self, imports: Iterable[str]) -> list[str]:
        """Says which of the modules that workers import may be missing there, or differ."""
        if not self.runs_in_containers:
            return []
        from shardwright.runners import staging  # Lazy: only a launcher needs `wheel`.

        notes = staging.notes_on_staging if self.needs_staging else staging.notes_on_image
        return list(notes(imports))

    def notes_on_size(self) -> list[str]:
        has_cluster = self.engine == "flink" and portable.has_flink_cluster(self._options)
        if has_cluster and not self.option("parallelism"):
            return ["Flink's default is one slot for a job. To use more, pass --parallelism."]
        return []

    def wait_for_earlier_job(self, record_path: str) -> None:
        """Waits for a Dataflow job whose launcher was interrupted."""
        dataflow.rejoin(self._options if self.is_dataflow else None, record_path)

    def run_nothing(self, name: str) -> None:
        self.run("NothingToDo" >> beam.Impulse(), 1, name)

    def run(
        self, transform: beam.PTransform, tasks: int, name: str, code: UserCode | None = None
    ) -> None:
        """Runs `transform`, which has `tasks` parallel tasks, and waits for it."""
        pipeline = self.new_pipeline(name, tasks)
        pipeline | transform
        self.execute(pipeline, code)

    def new_pipeline(
        self, name: str, tasks: int | None = None, checks_types: bool = True
    ) -> beam.Pipeline:
        """Returns an empty pipeline. `tasks` is the number of its parallel tasks, if known."""
        beam_options = copy.deepcopy(self._options)
        if not checks_types:
            beam_options.view_as(groups.TypeOptions).pipeline_type_check = False
        if self.is_local:
            # In Beam's default mode these are threads that need no socket; its gRPC modes
            # listen on every network interface.
            direct = beam_options.view_as(groups.DirectOptions)
            direct.direct_num_workers = min(self.workers, tasks or self.workers)
            logging.getLogger(fn_runner.__name__).addFilter(_hide_parallelism_warning)
        elif not self.option("job_name"):
            beam_options.view_as(groups.GoogleCloudOptions).job_name = dataflow.job_name(name)
        if self.engine == "spark" and not self.option("environment_cache_millis"):
            portable.keep_workers_between_stages(beam_options)
        if self.is_dataflow and tasks:
            sizing.set_default_workers(beam_options, tasks)
        # Beam's validation looks for credentials for 20 seconds even under --no_auth, except
        # in a dry run.
        beam_options.view_as(groups.TestOptions).dry_run = bool(self.option("no_auth"))
        try:
            pipeline = beam.Pipeline(self._runner, beam_options)
        except ValueError as error:
            raise UsageError(str(error)) from error
        pipeline.options.view_as(groups.TestOptions).dry_run = False
        return pipeline

    def execute(
        self,
        pipeline: beam.Pipeline,
        code: UserCode | None = None,
        record_path: str | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> Any:
        """Runs a pipeline from `new_pipeline`, waits for it, and returns Beam's result.

        A running Dataflow job's id is kept at `record_path`. While local worker processes or a
        job server's job run, `check` is polled, and may raise.
        """
        code = code or UserCode()
        notes = [*self.notes_on_files(code), *self.notes_on_packages(code.imports)]
        for note in (*notes, *self.notes_on_size()):
            terminal.tell(f"Note: {note}")
        with tempfile.TemporaryDirectory(prefix="shardwright-staging-") as folder:
            if self.needs_staging:
                from shardwright.runners import staging  # Lazy: only a launcher needs `wheel`.

                # TFDS uses these two for gs:// paths, and for some features.
                for_tfds = {"tensorflow", "gcsfs"} if code.is_stock_builder else set()
                setup_options = pipeline.options.view_as(groups.SetupOptions)
                staging.stage(setup_options, code.imports | for_tfds, folder)
            if self.in_process:
                result = concurrency.interruptibly(pipeline.run)
            elif self.is_local:
                result = _run_on_processes(pipeline, check)
            else:
                result = self._submit(pipeline)
            if self.is_dataflow:
                dataflow.follow(result, pipeline.options, record_path)
            elif (state := portable.wait(result, check)) != PipelineState.DONE:
                raise BuildError(f"The Beam job ended in the state {state}")
        return result

    def _submit(self, pipeline: beam.Pipeline) -> Any:
        with payload.with_variables(sizing.worker_variables(pipeline.options)):
            explaining: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if self.is_dataflow:
                explaining = dataflow.explaining_refusals(pipeline.options)
            elif isinstance(self._runner, PortableRunner):
                explaining = portable.submitting(pipeline.options)
            with explaining:
                return pipeline.run()


def engine_of(beam_runner: Any | str) -> str:
    """Returns a word such as "flink", given a runner or any name that Beam has for it."""
    name = beam_runner if isinstance(beam_runner, str) else type(beam_runner).__name__
    return name.rpartition(".")[2].lower().removesuffix("runner")


def refuse_unsupported(beam_runner: Any | str) -> None:
    if engine_of(beam_runner) == "dask":
        raise UsageError(
            "DaskRunner is not supported: it can silently give wrong results. Use the "
            "DirectRunner, DataflowRunner, FlinkRunner, SparkRunner or PrismRunner."
        )


def stays_on_this_machine(beam_runner: Any) -> bool:
    engines = (*_LOCAL_ENGINES, "bundlebaseddirect", "prism", "interactive")
    return engine_of(beam_runner) in engines


def shuffles_in_memory(beam_runner: Any) -> bool:
    """Flink 2 runs a Python job as a stream, and keeps all that waits on the Java heap."""
    return stays_on_this_machine(beam_runner) or engine_of(beam_runner) == "flink"


def _hide_parallelism_warning(record: logging.LogRecord) -> bool:
    # Beam warns that they do not run in parallel. A contract test shows that they do.
    return not str(record.msg).startswith("If direct_num_workers is not equal to 1")


_GRACE_SECONDS = 15  # At the end of a job, workers exit a little before it does.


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
