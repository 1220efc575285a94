"""The launcher's side of watching a run: the progress bar, and the first cause of a failure.

Both come from the workers' status files, so they work in the same way on every runner.
"""

import builtins
import contextlib
import json
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import tqdm

from shardwright import errors
from shardwright.errors import BuildError, ShardwrightError, UsageError
from shardwright.util import concurrency
from shardwright.util.forking import WorkerDiedError
from shardwright.writer import crash_log
from shardwright.writer.monitor import Status
from shardwright.writer.workspace import Workspace

_BEAM_STEP = re.compile(r" \[while running '[^']*'\]")
_LOG = logging.getLogger(__name__)
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left"
_COUNTER = "{desc}: {n:,}, {rate_noinv_fmt}"
_SHARDS = "Shards written: {n:,}"
_POLL_SECONDS = 0.25
_LAST_POLL_SECONDS = 1  # In an outage, a poll takes minutes.
_DEATH_SECONDS = 3  # A dying process closes its connections before it releases its crash log.
_LOG_FILE_SECONDS = 10  # Between updates where standard error is not a terminal.


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # tqdm's watchdog thread would outlive the build.


class _Lines:
    """In a log, each state of the bar is a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)


def counter(title: str, is_shown: bool) -> tqdm.tqdm:
    """Returns a running count of examples whose total is unknown."""
    return _bar(desc=title, bar_format=_COUNTER, disable=not is_shown)


def _bar(**options: Any) -> tqdm.tqdm:
    return _Bar(
        unit=" examples",
        file=sys.stderr if sys.stderr.isatty() else _Lines(),
        mininterval=_POLL_SECONDS / 2 if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        miniters=1,
        smoothing=0.1,
        **options,
    )


@contextlib.contextmanager
def progress_bar(
    workspace: Workspace, sizes: Mapping[str, int], title: str = "Writing"
) -> Iterator[None]:
    """Shows the progress of the tasks, whose sizes are given by name, while the block runs."""
    total = sum(sizes.values())
    with _bar(desc=title, total=total, bar_format=_BAR) as bar:
        with _following(bar, lambda: count_done(workspace, sizes)):
            yield
        bar.update(total - bar.n)


@contextlib.contextmanager
def sorted_write(workspace: Workspace, loading: Mapping[str, int]) -> Iterator[None]:
    """Shows the `loading` tasks, if any, and then counts the shards, whose number is unknown."""

    def count_shards() -> int:
        return len(set(workspace.names("receipts")) - loading.keys())

    with contextlib.ExitStack() as stack:
        if loading:
            stack.enter_context(progress_bar(workspace, loading, "Loading"))
        # It appears with the first shard, in the place of the finished bar.
        shards = _bar(bar_format=_SHARDS, delay=_POLL_SECONDS, leave=False, position=0)
        with shards, _following(shards, count_shards):
            yield


@contextlib.contextmanager
def _following(bar: tqdm.tqdm, count: Callable[[], int]) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        pause = _POLL_SECONDS
        while not ended.wait(pause):
            started = time.monotonic()
            try:
                bar.update(max(0, count() - bar.n))
            except OSError as error:  # This is no reason to fail the build.
                _LOG.warning("Cannot read the build's progress: %s", error)
            # Polling a large build in a bucket takes many requests, so it is done less often.
            pause = max(_POLL_SECONDS, 20 * (time.monotonic() - started))

    follower = threading.Thread(target=follow, name="shardwright-progress", daemon=True)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join(_LAST_POLL_SECONDS)


def first_cause(workspace: Workspace, error: BaseException) -> Exception:
    """Returns the best account of why a Beam job failed with `error`."""
    if isinstance(error, UsageError):
        return UsageError(_BEAM_STEP.sub("", str(error)))
    own = str(error) if isinstance(error, BuildError) else f"The Beam job failed: {error}"
    if isinstance(error, SystemExit):
        own = f"The builder's code called sys.exit({error})"
    own = _BEAM_STEP.sub("", own)
    try:
        failed = [status for _, status in _read_statuses(workspace, set()) if status.error]
    except OSError as second:
        return BuildError(f"{own}\nThe workers' reports cannot be read: {second}")
    if not failed:
        has_died = isinstance(error, WorkerDiedError)
        inputs = crash_log.inputs_in_flight(workspace, _DEATH_SECONDS if has_died else 0)
        return crash_log.death_error(inputs) if inputs else BuildError(own)
    # A failure that was worth a retry may have been overcome, so a final one comes first.
    first = min(failed, key=lambda status: (not status.is_final, status.failed_at))
    cause = _error_class(first.error_type)(
        first.error if first.is_final else f"{first.error}\n{own.splitlines()[0]}"
    )
    cause.add_note(f"On the worker:\n{first.traceback}")
    return cause


def _error_class(name: str) -> type[Exception]:
    """The name comes from storage, so it must not select just any function."""
    found = getattr(errors, name, getattr(builtins, name, None))
    is_known = isinstance(found, type) and issubclass(found, ShardwrightError | OSError)
    return cast(type[Exception], found) if is_known else BuildError


def count_done(workspace: Workspace, sizes: Mapping[str, int]) -> int:
    finished = set(workspace.names("receipts"))
    done = {name: sizes.get(name, 0) for name in finished}
    for name, status in _read_statuses(workspace, finished):
        done[name] = max(done.get(name, 0), status.done)
    return sum(count for name, count in done.items() if name in sizes)


def _read_statuses(workspace: Workspace, finished: set[str]) -> Iterator[tuple[str, Status]]:
    """Yields the task and the status of each attempt, except those of `finished` tasks."""
    files, folder = workspace.fail_fast_files, workspace.status_folder

    def read(name: str) -> tuple[str, Status]:
        try:
            status = Status(**json.loads(files.read(f"{folder}/{name}")))
        except FileNotFoundError:  # The commit has just cleared the workspace.
            status = Status()
        return name.rpartition(".")[0], status

    names = [n for n in files.names(folder) if n[0] != "." and n.rpartition(".")[0] not in finished]
    return concurrency.prefetched(read, names, files.parallel_requests)
