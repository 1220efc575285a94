"""Says where a job's workers run and what they need, and runs a pipeline on them."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shardwright.errors import UsageError
from shardwright.runners import engines, payload
from shardwright.runners.user_code import UserCode, unstaged_neighbors
from shardwright.util import terminal
from shardwright.util.options import worker_count

if TYPE_CHECKING:
    import apache_beam as beam

    from shardwright.runners.backend import Backend

Content = TypeVar("Content")

# A cluster runs a bundle on each core, so a second thread only hides waits.
_REMOTE_THREADS = 2


class Runner:
    """Runs pipelines. It takes Beam's options as an object or as command-line flags.

    Given neither options nor a runner, it imports Beam only when it makes a pipeline.
    """

    def __init__(
        self,
        beam_options: Any | Sequence[str] | None = None,
        beam_runner: Any | str | None = None,
        workers: int | None = None,
        dry_run: bool = False,
    ) -> None:
        self._beam_options, self._beam_runner = beam_options, beam_runner
        self._given: dict[str, Any] = {}
        self.engine, self.in_process = engines.DEFAULT, True
        if beam_options or beam_runner:
            backend = self._backend
            self._given, self.engine = backend.given, backend.engine
            self.in_process = backend.in_process
        self.is_local = self.engine in engines.LOCAL
        self.is_dataflow = self.engine in engines.DATAFLOW
        self.makes_template = bool(self.option("template_location"))
        if self.makes_template and not self.is_dataflow:
            raise UsageError("--template_location needs --runner DataflowRunner")
        self.dry_run = dry_run or str(self.option("dry_run")).lower() not in ("none", "false")
        if workers is None:
            workers = self.option("direct_num_workers") or None  # 0 means every core.
        self.workers = worker_count(workers)
        self.shuffles_in_memory = engines.shuffles_in_memory(self.engine)

    @functools.cached_property
    def _backend(self) -> Backend:
        from shardwright.runners.backend import Backend  # Late: it imports Beam.

        return Backend(self._beam_options, self._beam_runner)

    def option(self, name: str) -> Any:
        """Returns a Beam option if the user set it, or else None."""
        return self._given.get(name)

    def beam_errors(self) -> list[str]:
        return self._backend.errors()

    @property
    def works_here(self) -> bool:
        """Whether the workers run on this machine, as they also do for `LOOPBACK`."""
        return self.is_local or self._backend.is_loopback

    @property
    def runs_in_containers(self) -> bool:
        """Whether the workers lack the launcher's files and packages."""
        return self.is_dataflow or (not self.is_local and self._backend.environment == "DOCKER")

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
        if not self.is_local and self._backend.has_flink_cluster and not self.option("parallelism"):
            return ["Flink's default is one slot for a job. To use more, pass --parallelism."]
        return []

    def wait_for_earlier_job(self, record_path: str) -> None:
        """Waits for a Dataflow job whose launcher was interrupted."""
        self._backend.wait_for_earlier_job(record_path)

    def run_nothing(self, name: str) -> None:
        import apache_beam as beam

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
        return self._backend.new_pipeline(name, self.workers, tasks, checks_types)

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
                from apache_beam.options.pipeline_options import SetupOptions

                from shardwright.runners import staging  # Lazy: only a launcher needs `wheel`.

                # TFDS uses these two for gs:// paths, and for some features.
                for_tfds = {"tensorflow", "gcsfs"} if code.is_stock_builder else set()
                setup_options = pipeline.options.view_as(SetupOptions)
                staging.stage(setup_options, code.imports | for_tfds, folder)
            return self._backend.execute(pipeline, record_path, check)
