"""The verify job: checks every shard, index and record against the manifest.

A dataset that stock TFDS built has none, so its records are checked and counted.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.formats import manifest
from shardwright.readers import integrity
from shardwright.util.options import worker_count
from shardwright.writer import ledger

from .datasets import ResolvedDataset

if TYPE_CHECKING:
    from shardwright.runners.runner import Runner


@dataclasses.dataclass(frozen=True)
class VerifyResult:
    path: str
    ok: bool
    shards: int
    examples: int
    problems: list[str]
    is_stock: bool = False  # Whether stock TFDS built it, so that no build of ours can repair it.

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "is_stock"}


class ShardTask(NamedTuple):
    folder: str
    dataset: manifest.Manifest
    shard: manifest.Shard


def run(path: str, *, workers: int | None = None, runner: Runner | None = None) -> VerifyResult:
    """Verifies a dataset on `workers` threads or, given a runner, on Beam."""
    resolved = ResolvedDataset(path)
    folder = resolved.path
    if resolved.is_external and not resolved.is_stock:
        raise manifest.missing(folder)
    dataset = resolved.stored or resolved.manifest  # An outdated one is among the problems.
    if runner is None:
        problems = integrity.verify(folder, dataset, worker_count(workers))
    else:
        problems = _verify_on_beam(folder, dataset, runner)
    if ledger.holds_source_text(folder):
        problems.append(
            f"{ledger.FILE_NAME} holds the text of the builder's source files, with any secret in "
            "them. Run the build again to remove the text, or delete that file"
        )
    shards = list(dataset.shards)
    examples = sum(shard.examples for shard in shards)
    is_stock = resolved.is_stock or dataset.is_adopted
    return VerifyResult(folder, not problems, len(shards), examples, problems, is_stock)


def check_shard(task: ShardTask) -> list[str]:
    return integrity.shard_problems(task.folder, task.dataset, task.shard)


def _verify_on_beam(folder: str, dataset: manifest.Manifest, runner: Runner) -> list[str]:
    from shardwright.engine import jobs  # This imports Beam.

    launch = jobs.Launch(name="verify", runner=runner)
    jobs.check_side_job(launch, folder)
    tasks = [ShardTask(folder, dataset, shard) for shard in dataset.shards]
    by_shard = jobs.map_on_workers(check_shard, tasks, folder, launch)
    in_shards = [problem for problems in by_shard for problem in problems]
    return [*integrity.metadata_problems(folder, dataset), *in_shards]
