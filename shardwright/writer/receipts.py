"""A receipt says that a shard is finished, and from what. It is written after the shard."""

import dataclasses
import json
import logging
from collections.abc import Iterable
from typing import Any

from shardwright import storage
from shardwright.formats.manifest import Shard, Skipped
from shardwright.storage import checksums
from shardwright.writer.workspace import Workspace

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Receipt:
    shard: Shard
    digest: str  # The task's: the recipe and the items.
    content_digest: str
    skipped: tuple[Skipped, ...]
    converted: dict[str, int]
    figures: dict[str, Any]


def content_digest(file_checksums: Iterable[int]) -> str:
    """A fingerprint of what a shard's input files held."""
    return checksums.digest(list(file_checksums))


def write(workspace: Workspace, receipt: Receipt) -> None:
    path = workspace.path("receipts", receipt.shard.name)
    storage.write(path, json.dumps(dataclasses.asdict(receipt)).encode())


def find(workspace: Workspace, shard_name: str, digest: str) -> Receipt | None:
    """The shard's receipt, if it has a whole one for this very task."""
    path = workspace.path("receipts", shard_name)
    try:
        stored = json.loads(storage.read(path))
        stored["shard"] = Shard.from_dict(stored["shard"])
        stored["skipped"] = tuple(Skipped(*skipped) for skipped in stored["skipped"])
        receipt = Receipt(**stored)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        _LOG.info("The receipt %s is torn (%r), so its shard is written again", path, error)
        return None
    return receipt if receipt.digest == digest else None


def remove(workspace: Workspace, shard_name: str) -> None:
    workspace.files.remove(workspace.path("receipts", shard_name))
