"""Runs the scans of a plan on the workers, so that the launcher reads no payload."""

import contextlib
import json
import logging
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from shardwright import storage
from shardwright.engine.launcher.jobs import Launch
from shardwright.engine.transforms import ScanInputs
from shardwright.errors import BuildError, ShardwrightError
from shardwright.runners import versions
from shardwright.storage import checksums, scanning
from shardwright.util import concurrency
from shardwright.util.terminal import tell
from shardwright.writer import scan_results
from shardwright.writer.job import Task

_LOG = logging.getLogger(__name__)
_MIN_THREADS = 4
_RESULTS_AHEAD = 8


@contextlib.contextmanager
def delegated(launch: Launch, root: str, target: str) -> Iterator[None]:
    """Decides where the scans within the block run, and where their results are kept."""
    runner = launch.runner
    on_workers = not (runner.is_local or runner.dry_run or runner.makes_template)
    if not (on_workers or storage.get_filesystem(root).remote):
        yield
        return
    home = runner.option("temp_location") if on_workers else _writable_cache()
    if home:
        name = checksums.digest([root, target.rpartition("/")[0]])  # The versions share it.
        folder = storage.join(home, "shardwright-scans", name[:16])
    else:  # The workers may share nothing with the launcher except the dataset's own storage.
        shared = target.rsplit("/", 3)[0] if on_workers else tempfile.gettempdir()
        folder = storage.join(shared, f".shardwright-{uuid.uuid4().hex}")
    scans = _Scans(launch, folder, on_workers)
    try:
        with scanning.delegated(scans.run, root):
            yield
        scans.remove_unused()
    finally:
        if not home:
            storage.get_filesystem(folder).remove_tree(folder)


def _writable_cache() -> str | None:
    """A container often has no home folder, or a read-only one."""
    folder = storage.cache_folder()
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _LOG.warning("The next build will have to scan the source again: %s", error)
        return None
    return folder


class _Scans:
    def __init__(self, launch: Launch, folder: str, on_workers: bool) -> None:
        self._launch, self._folder, self._on_workers = launch, folder, on_workers
        self._files = storage.get_filesystem(folder)
        self._reusable: set[str] = set()

    def run(self, batches: Iterable[scanning.Batch], size: int) -> Iterator[Any]:
        present, version = set(self._files.names(self._folder)), versions.installed()["Shardwright"]
        paths: list[str] = []

        def missing() -> Iterator[tuple[bytes, str]]:
            for batch in batches:
                name = uuid.uuid4().hex
                if batch.is_repeatable():
                    self._reusable.add(name := scan_results.name_of(batch, version))
                paths.append(storage.join(self._folder, name))
                if name not in present:
                    yield scan_results.serialize(batch), paths[-1]

        (self._run_on_workers if self._on_workers else self._run_here)(missing(), size)
        for results in concurrency.prefetched(scan_results.read, paths, _RESULTS_AHEAD):
            yield from results

    def remove_unused(self) -> None:
        for name in set(self._files.names(self._folder)) - self._reusable:
            self._files.remove(storage.join(self._folder, name))

    def _run_here(self, batches: Iterable[tuple[bytes, str]], size: int) -> None:
        def announced() -> Iterator[tuple[bytes, str]]:
            for number, batch in enumerate(batches):
                if not (number or self._launch.runner.is_local):
                    tell(f"Scanning {size / 1e6:,.0f} MB here, since this launch submits no job.")
                yield batch

        threads = max(_MIN_THREADS, concurrency.core_count())
        list(concurrency.ordered_map(lambda each: scan_results.write(*each), announced(), threads))

    def _run_on_workers(self, batches: Iterable[tuple[bytes, str]], size: int) -> None:
        """Stages the batches in one file, of which a worker reads only its own parts."""
        staged, tasks, offset = storage.join(self._folder, f"{uuid.uuid4().hex}.batches"), [], 0
        with self._files.create(staged) as write:
            for serialized, path in batches:
                write(serialized)
                tasks.append(Task(path, "", 0, [staged, offset, len(serialized)]))
                offset += len(serialized)
        if not tasks:
            return
        tell(f"Scanning up to {size / 1e6:,.0f} MB of the source on the workers.")
        storage.write(plan := f"{staged}.json", json.dumps(tasks).encode())
        try:
            self._launch.runner.run(ScanInputs(plan), len(tasks), f"scan-{self._launch.name}")
        except ShardwrightError:
            raise
        except Exception as error:
            raise BuildError(f"The Beam job that scans the source failed: {error}") from error
