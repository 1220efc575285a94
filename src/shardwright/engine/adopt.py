"""Adopts a dataset that stock TFDS built: adds a manifest, indexes and statistics in place."""

import contextlib
import dataclasses
import errno
import os

from shardwright import storage
from shardwright.engine import jobs, lifecycle
from shardwright.engine.lifecycle import Decision, Stored, Written
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, StoredFile
from shardwright.readers import integrity, stock
from shardwright.runners.runner import Runner
from shardwright.storage.cache import Cache
from shardwright.util import forking
from shardwright.util.options import worker_count
from shardwright.writer import differences
from shardwright.writer.adoption import AdoptionJob
from shardwright.writer.result import BuildResult, sizes_of
from shardwright.writer.workspace import Workspace

_MIN_SIZE_FOR_PROCESSES = 64 << 20


def run(path: str, options: BuildOptions, cache: Cache | None = None) -> BuildResult:
    """Adopts the dataset in a version folder or, if that is read-only, indexes it into a cache."""
    folder = storage.absolute(path)
    if not storage.get_filesystem(folder).remote:
        folder = os.path.realpath(folder)
    stored = Stored.read(folder) if manifest.tfds_info(folder) else None
    if not stored or not (stored.content is not None or stock.is_stock(folder)):
        raise DatasetError(
            f"{folder} holds no dataset that stock TFDS has finished. Give its version folder, "
            f"DIR/<name>/[<config>/]<version>, which has {manifest.TFDS_INFO}"
        )
    launch = jobs.Launch(
        name="adopt", runner=options.runner, show_progress=options.progress, title="Checking"
    )
    has_begun = False

    def compare(stored: Stored) -> Decision:
        if stored.dataset and not (options.overwrite and stored.dataset.is_adopted):
            if stored.dataset.is_adopted:
                _require_unchanged(folder, stored.dataset)
            return Decision(write=None, notes=[f"{folder} already has a manifest."])
        if stored.content is not None and not options.overwrite:
            raise stored.refusal(f"has a {manifest.FILE_NAME} that {stored.obstacle}")
        jobs.check_side_job(launch, folder, Workspace(folder).folder)
        dataset, notes = _described(folder, None)
        job = AdoptionJob(dataset, flushes=not options.no_flush)

        def write(workspace: Workspace) -> Written:
            nonlocal has_begun
            has_begun = True
            # The workers write no shard to flush. The commit flushes what it publishes.
            workspace = dataclasses.replace(workspace, flushes=False)
            with _working(job, workspace, options.runner) as working:
                jobs.write_and_commit(working, job.tasks, job, workspace, launch)
            return Written(reused=None)

        return Decision(write=write, notes=notes)

    if stored.content is None and not stock.may_be_writable(folder):
        return _index_into_cache(folder, options, cache)
    try:
        return lifecycle.run(lifecycle.find(folder, None, False), compare, options, launch.name)
    except OSError as error:  # Only an attempt shows whether a bucket allows writes.
        is_refusal = isinstance(error, PermissionError) or error.errno == errno.EROFS
        if has_begun or stored.content is not None or not is_refusal:
            raise
    return _index_into_cache(folder, options, cache)


def _require_unchanged(folder: str, dataset: Manifest) -> None:
    problems = integrity.metadata_problems(folder, dataset)
    problems += differences.damaged_shards(folder, dataset, in_place=True).values()
    if problems:
        raise BuildError(stock.outdated(folder, problems[0]))


def _working(
    job: AdoptionJob, workspace: Workspace, runner: Runner
) -> contextlib.AbstractContextManager[AdoptionJob]:
    """On one machine, a large dataset is read in processes, which begin while Beam loads."""
    is_large = sum(shard.size for shard in job.dataset.shards) >= _MIN_SIZE_FOR_PROCESSES
    is_here = runner.in_process and not workspace.files.remote
    if is_large and is_here and runner.workers > 1 and forking.can_fork(runs_users_code=False):
        return job.on_processes(runner.workers, workspace)
    return contextlib.nullcontext(job)


def _described(folder: str, cache: Cache | None) -> tuple[Manifest, list[str]]:
    """Raises for what shows without reading a shard."""
    dataset, notes = stock.describe(folder, budget=None, cache=cache)
    problems = integrity.metadata_problems(folder, dataset)
    for shard in dataset.shards:
        if isinstance(shard, stock.StockShard) and shard.indexer.where is None:
            problems.append(f"{shard.name} is missing")
        try:
            StoredFile(shard.name, shard.size, "")
        except ValueError:
            problems.append(f"a manifest cannot list the name {shard.name!r}")
    _require_none(folder, problems)
    return dataset, notes


def _index_into_cache(folder: str, options: BuildOptions, cache: Cache | None) -> BuildResult:
    cache = cache or stock.default_cache()
    dataset, notes = _described(folder, cache)
    _require_none(folder, integrity.verify(folder, dataset, worker_count(options.workers)))
    note = (
        f"{folder} cannot be written to, so it has no manifest. It was checked. Its indexes "
        f"belong in the cache, {cache.root}."
    )
    splits = {name: sizes_of(shards) for name, shards in dataset.splits.items()}
    reused = len(list(dataset.shards))
    return BuildResult(folder, splits, shards_reused=reused, notes=(*notes, note), committed=False)


def _require_none(folder: str, problems: list[str]) -> None:
    if problems:
        more = f" (and {len(problems) - 1:,} more)" if len(problems) > 1 else ""
        raise BuildError(f"{folder} was not adopted: {problems[0]}{more}")
