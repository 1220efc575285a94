"""Runs the scans of a plan on the workers, so that the launcher reads no payload.

The result of each batch of scans is kept in a file that is named for the batch's fingerprint. That
covers the version of each object that was read, so a rerun or a resumed build can reuse the file.
"""

import contextlib
import functools
import hashlib
import io
import logging
import os
import pickle
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.engine import jobs
from shardwright.engine.jobs import Launch
from shardwright.runners import results, versions
from shardwright.storage import checksums, scanning
from shardwright.storage.scanning import Batch, Threads
from shardwright.util import concurrency
from shardwright.util.terminal import tell

_LOG = logging.getLogger(__name__)
_MIN_THREADS = 4


class _StagedBatch(NamedTuple):
    """A part of the file that holds the batches, since there may be too many for memory."""

    path: str
    offset: int
    size: int


@contextlib.contextmanager
def delegated(launch: Launch, root: str, target: str) -> Iterator[None]:
    """Decides where the scans within the block run, and where their results are kept."""
    runner = launch.runner
    on_workers = not (runner.works_here or runner.dry_run or runner.makes_template)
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
            storage.discard_tree(folder)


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

    def run(self, batches: Iterable[Batch], size: int) -> Iterator[Any]:
        present = set(self._files.names(self._folder))
        names: list[str] = []

        def missing() -> Iterator[tuple[str, Batch]]:
            for batch in batches:
                name = uuid.uuid4().hex
                if batch.is_repeatable():
                    name = _name_of(batch)
                    self._reusable.add(name)
                names.append(name)
                if name not in present:
                    yield name, batch

        run_missing = self._run_on_workers if self._on_workers else self._run_here
        run_missing(missing(), size)
        for found in jobs.read_results(self._folder, names):
            yield from found

    def remove_unused(self) -> None:
        for name in set(self._files.names(self._folder)) - self._reusable:
            storage.discard(storage.join(self._folder, name))

    def _run_here(self, batches: Iterable[tuple[str, Batch]], size: int) -> None:
        def announced() -> Iterator[tuple[str, Batch]]:
            for number, batch in enumerate(batches):
                if not (number or self._launch.runner.works_here):
                    tell(f"Scanning {size / 1e6:,.0f} MB here, since this launch submits no job.")
                yield batch

        def run(named: tuple[str, Batch]) -> None:
            name, batch = named
            results.write(functools.partial(_run, batch), storage.join(self._folder, name))

        threads = max(_MIN_THREADS, concurrency.core_count())
        list(concurrency.ordered_map(run, announced(), threads))

    def _run_on_workers(self, batches: Iterable[tuple[str, Batch]], size: int) -> None:
        path, offset = storage.join(self._folder, f"{uuid.uuid4().hex}.batches"), 0
        staged: dict[str, _StagedBatch] = {}
        with self._files.create(path) as write:
            for name, batch in batches:
                serialized = zlib.compress(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL), 1)
                write(serialized)
                staged[name] = _StagedBatch(path, offset, len(serialized))
                offset += len(serialized)
        if staged:
            tell(f"Scanning up to {size / 1e6:,.0f} MB of the source on the workers.")
            launch = Launch(name=f"scan-{self._launch.name}", runner=self._launch.runner)
            jobs.map_to_files(_run_staged, staged, self._folder, launch)


def _run(batch: Batch) -> list[Any]:
    return list(batch.run())


def _run_staged(staged: _StagedBatch) -> list[Any]:
    file = storage.get_filesystem(staged.path).open(staged.path)
    return _run(pickle.loads(zlib.decompress(file.read(staged.offset, staged.size))))


def _name_of(batch: Batch) -> str:
    out = io.BytesIO()
    pickler = _NamePickler(out, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # With a memo of shared objects, equal batches could give other bytes.
    pickler.dump((versions.installed()["Shardwright"], batch))
    return hashlib.sha256(out.getbuffer()).hexdigest()[:32]


class _NamePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Threads, ()) if isinstance(value, Threads) else NotImplemented
