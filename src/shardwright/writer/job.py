"""What the launcher hands to the workers, and what they hand back.

A job says how to write any shard of a run. A task names one shard and its input. A receipt records
that a task has finished, and is written after the task's shards.
"""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats.manifest import Shard, Skipped
from shardwright.util import concurrency
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace

Inputs = TypeVar("Inputs", covariant=True)

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Task(Generic[Inputs]):
    """The unit of work of a job.

    Attributes:
      name: is unique in the job, and can be the name of a file.
      digest: the fingerprint of everything that decides the bytes, except the files' content.
      size: the expected number of examples, for the progress bar.
      inputs: what the job reads for it. Each job has a dataclass for that.
      follows: whether it should run after the task before it, on the same worker.
    """

    name: str
    digest: str
    size: int
    inputs: Inputs
    follows: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a task has written.

    Attributes:
      digest: that of the task.
      content_digest: the fingerprint of what the input files held.
      keeps_state: whether the user's code may carry something from one item to the next.
      repeats: how many records it has dropped, since an earlier one had their key.
    """

    digest: str
    shards: Sequence[Shard]
    content_digest: str = ""
    skipped: Sequence[Skipped] = ()
    converted: dict[str, int] = dataclasses.field(default_factory=dict)
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    keeps_state: bool = False
    repeats: int = 0


class Proof(NamedTuple):
    """A file of the target, and a text that it holds once a commit is done."""

    name: str
    text: str


class Job(Protocol):
    def write(self, task: Task[Any], workspace: Workspace, activity: Activity) -> Receipt:
        """Writes the shards of a task on a worker. It must be idempotent."""


class Committer(Protocol):
    """Publishes a dataset, an export or a repair."""

    @property
    def proof(self) -> Proof: ...

    def commit(self, workspace: Workspace) -> None:
        """Reads the receipts of all tasks, and publishes the result."""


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


def read_receipts(workspace: Workspace, digests: Mapping[str, str]) -> list[Receipt]:
    """Returns the receipt of each task, given their digests by name. Each must have one."""

    def read(name: str) -> Receipt:
        if receipt := find_receipt(workspace, name, digests[name]):
            return receipt
        raise BuildError(
            f"{name} was not written to {workspace.output}. The workers and the launcher must "
            "see the same storage."
        )

    return list(concurrency.prefetched(read, digests, workspace.files.parallel_requests))
