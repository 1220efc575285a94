"""The progress bar. Workers report through the workspace, so it works on every runner."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping

import tqdm

from shardwright import concurrency, storage
from shardwright.writer.workspace import Workspace

_LOG = logging.getLogger(__name__)
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left"
_POLL_SECONDS = 0.25
_LAST_LOOK_SECONDS = 1  # In an outage, a look takes minutes.
_LOG_FILE_SECONDS = 10  # Between updates where standard error is not a terminal.


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # tqdm's watchdog thread would outlive the build.


class _Lines:
    """In a log, each state of the bar is a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)


def report(workspace: Workspace, shard_name: str, items_done: int) -> None:
    with workspace.hasty_files.create(workspace.path("run", "progress", shard_name)) as write:
        write(b"%d" % items_done)


@contextlib.contextmanager
def shown(workspace: Workspace, items_by_shard: Mapping[str, int]) -> Iterator[None]:
    """Shows the progress of the given shards while the block runs."""
    total = sum(items_by_shard.values())
    bar = _Bar(
        desc="Writing",
        total=total,
        unit=" examples",
        bar_format=_BAR,
        file=sys.stderr if sys.stderr.isatty() else _Lines(),
        mininterval=0 if sys.stderr.isatty() else _LOG_FILE_SECONDS,
        miniters=1,
        smoothing=0.1,
    )
    ended = threading.Event()

    def follow() -> None:
        pause = _POLL_SECONDS
        while not ended.wait(pause):
            started = time.monotonic()
            try:
                bar.update(max(0, _items_done(workspace, items_by_shard) - bar.n))
            except OSError as error:  # No reason to give up on the build.
                _LOG.warning("Cannot read the build's progress: %s", error)
            # A look at a large build on GCS takes many requests, so look less often.
            pause = max(_POLL_SECONDS, 20 * (time.monotonic() - started))

    follower = threading.Thread(target=follow, name="shardwright-progress", daemon=True)
    follower.start()
    with bar:
        try:
            yield
        finally:
            ended.set()
            follower.join(_LAST_LOOK_SECONDS)
        bar.update(total - bar.n)


def _items_done(workspace: Workspace, items_by_shard: Mapping[str, int]) -> int:
    finished = set(workspace.names("receipts"))
    done = sum(items_by_shard.get(name, 0) for name in finished)
    running = set(workspace.names("run", "progress")) - finished
    paths = [workspace.path("run", "progress", name) for name in running]
    reports = concurrency.prefetched(storage.read, paths, workspace.files.parallel_requests)
    return done + sum(map(int, reports))
