"""Writes one shard, its index and then its receipt. Safe to repeat, even twice at once."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator

from shardwright import formats, storage
from shardwright.formats.manifest import Shard, StoredFile
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.sources.hooks import hooks_of
from shardwright.storage import checksums
from shardwright.writer import failures, progress, receipts, traces, watchdog
from shardwright.writer.job import Job, Task
from shardwright.writer.loading import ShardLoader
from shardwright.writer.workspace import Workspace

_LOG = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.25

# The workspace of each shard that this process is writing just now.
_writing: list[Workspace] = []
_writing_changed = threading.Condition()
_stopping: set[Workspace] = set()


def run_task(job: Job, task: Task) -> receipts.Receipt:
    workspace = job.workspace
    with _counted_as_writing(workspace):
        try:
            _require_permit(workspace, task.shard_name)
            found = receipts.find(workspace, task.shard_name, task.digest)
            return found or _supervised(job, task)
        except failures.StoppedError:
            raise
        except Exception as error:
            failures.record(workspace, task.shard_name, error, retried=job.remote)
            raise


def stop(workspace: Workspace, seconds: float) -> None:
    """Asks the workers to stop, and waits for those of this process."""
    _stopping.add(workspace)
    try:
        workspace.request_stop()
    except OSError as error:  # An outage, say. The build's own failure is the one to report.
        _LOG.warning("Could not signal the workers of other processes to stop: %s", error)
    with _writing_changed:
        _writing_changed.wait_for(lambda: workspace not in _writing, seconds)
    _stopping.discard(workspace)


def _require_permit(workspace: Workspace, shard_name: str, patient: bool = True) -> None:
    if workspace in _stopping or workspace.stop_requested(patient):
        raise failures.StoppedError(f"{shard_name}: its run has ended, or a later one has begun")


def _supervised(job: Job, task: Task) -> receipts.Receipt:
    workspace, name = job.workspace, task.shard_name
    # On GCS each beat costs two requests, and a cluster has many workers.
    period = _HEARTBEAT_SECONDS * (60 if job.remote else 8 if workspace.files.remote else 1)
    next_heartbeat = time.monotonic() + period

    def heartbeat() -> None:
        nonlocal next_heartbeat
        if workspace in _stopping:
            raise failures.StoppedError(name)
        if time.monotonic() >= next_heartbeat:
            try:
                _require_permit(workspace, name, patient=False)
                progress.report(workspace, name, loader.progress)
            except OSError as error:  # If it lasts, the shard's own writes fail.
                _LOG.warning("Cannot report the progress of %s: %s", name, error)
            next_heartbeat = time.monotonic() + period

    with traces.kept(workspace) as record:
        activity = watchdog.Activity(record)
        loader = ShardLoader(job, activity)
        write = functools.partial(_write_shard, job, task, loader)
        return watchdog.supervise(write, activity, job.settings.item_timeout, heartbeat, name)


def _write_shard(job: Job, task: Task, loader: ShardLoader) -> receipts.Receipt:
    workspace, name, threads = job.workspace, task.shard_name, job.threads
    shard_format = formats.create(job.settings.format, job.settings.compression, job.fields)
    hooks = hooks_of(job.source)
    gatherer = StatisticsCollector(job.fields, hooks.incidental, hooks.describes_audio)

    def share() -> int:
        # Shards split the cores, so the last one standing takes them all. One more than its
        # threads keeps them busy while this thread writes.
        mine = -(-threads // max(1, len(_writing)))
        return mine if mine == 1 else mine + 1

    with (
        workspace.files.create(storage.join(workspace.output, name)) as write,
        contextlib.closing(loader.load(task.read_items(), threads, share)) as examples,
    ):
        tally = checksums.ChecksumWriter(write)
        index_bytes = shard_format.write(map(gatherer.add, examples), tally.write)
        _require_permit(workspace, name)  # Else it could replace a later run's shard.
    storage.write(workspace.path("fingerprints", name), bytes(gatherer.fingerprints))
    index = None
    if index_bytes is not None and (index_name := shard_format.index_name(name)):
        storage.write(storage.join(workspace.output, index_name), index_bytes)
        index_crc = checksums.as_hex(checksums.crc32c(index_bytes))
        index = StoredFile(index_name, len(index_bytes), index_crc)
    receipt = receipts.Receipt(
        Shard(
            name, tally.size, checksums.as_hex(tally.crc), loader.examples, index, tally.tail.hex()
        ),
        task.digest,
        receipts.content_digest(loader.file_checksums),
        tuple(loader.skipped),
        dict(loader.converted),
        gatherer.figures().to_dict(),
    )
    receipts.write(workspace, receipt)
    return receipt


@contextlib.contextmanager
def _counted_as_writing(workspace: Workspace) -> Iterator[None]:
    with _writing_changed:
        _writing.append(workspace)
    try:
        yield
    finally:
        with _writing_changed:
            _writing.remove(workspace)
            _writing_changed.notify_all()
