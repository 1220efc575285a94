"""What the launcher hands to the workers, and what they hand back.

A job says how to write any shard of a run. A task names one shard and its input. A receipt records
that a task has finished, and is written after the task's shards.
"""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats.manifest import Shard, Skipped
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace

_LOG = logging.getLogger(__name__)


class Task(NamedTuple):
    name: str  # It is unique in the job, and can be the name of a file.
    digest: str  # The fingerprint of everything that decides the bytes, except the files' content.
    size: int  # The expected number of examples, for the progress bar.
    inputs: Any  # Tells the job what to read. It travels as JSON.
    follows: bool = False  # Whether it should run after the task before it, on the same worker.


@dataclasses.dataclass(frozen=True)
class Receipt:
    digest: str  # That of the task.
    shards: Sequence[Shard]
    content_digest: str = ""  # The fingerprint of what the input files held.
    skipped: Sequence[Skipped] = ()
    converted: dict[str, int] = dataclasses.field(default_factory=dict)
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)


class Job(Protocol):
    def write(self, task: Task, workspace: Workspace, activity: Activity) -> Receipt:
        """Writes the shards of a task on a worker. It must be idempotent."""


class Committer(Protocol):
    @property
    def proof(self) -> tuple[str, str]:
        """The name of a file in the target, and a text that it holds once the commit is done."""

    def commit(self, workspace: Workspace) -> None:
        """Reads the receipts of all tasks, and publishes the result."""


class MarkDone:
    """The committer of a job whose tasks write their results straight to its target."""

    proof = "done", ""

    def commit(self, workspace: Workspace) -> None:
        storage.write(storage.join(workspace.target, self.proof[0]), b"")


def stage_tasks(workspace: Workspace, tasks: Sequence[Task]) -> str:
    """Writes the tasks to a file, since Dataflow limits the size of a graph. Returns its path."""
    # The name comes from the content, since workers of an earlier launch may still read theirs.
    path = workspace.path("plans", f"{checksums.digest(tasks)[:16]}-tasks.json")
    storage.write(path, json.dumps(tasks).encode())
    return path


def read_tasks(path: str) -> list[Task]:
    return [Task(*task) for task in json.loads(storage.read(path))]


def write_receipt(workspace: Workspace, name: str, receipt: Receipt) -> None:
    storage.write(
        workspace.path("receipts", name), json.dumps(dataclasses.asdict(receipt)).encode()
    )


def find_receipt(workspace: Workspace, name: str, digest: str) -> Receipt | None:
    """Returns the receipt of a task, if it has a complete one with this digest."""
    path = workspace.path("receipts", name)
    try:
        stored = json.loads(storage.read(path))
        stored["shards"] = [Shard.from_dict(shard) for shard in stored["shards"]]
        stored["skipped"] = [Skipped(*skipped) for skipped in stored["skipped"]]
        receipt = Receipt(**stored)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        _LOG.info("The receipt %s is torn (%r), so its shard is written again", path, error)
        return None
    return receipt if receipt.digest == digest else None


def read_receipts(workspace: Workspace, digests: dict[str, str]) -> list[Receipt]:
    """Returns the receipt of each task, given their digests by name. Each must have one."""

    def read(name: str) -> Receipt:
        if receipt := find_receipt(workspace, name, digests[name]):
            return receipt
        raise BuildError(
            f"{name} was not written to {workspace.output}. The workers and the launcher must "
            "see the same storage."
        )

    return list(concurrency.prefetched(read, digests, workspace.files.parallel_requests))
