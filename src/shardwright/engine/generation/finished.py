"""Decides whether a finished version of a TFDS builder's dataset can be reused.

Such a builder reads its inputs itself, so nothing shows whether they have changed.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.readers import integrity
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import Parent, advice, notes_on_later
from shardwright.writer.workspace import Workspace

_REBUILD = "Pass --overwrite to build it again."


def find_finished(workspace: Workspace, required: Mapping[str, Any]) -> BuildResult | None:
    """Returns the finished dataset, or None if there is none.

    It raises if the dataset is damaged, or if it was not built with the `required` settings.
    """
    target = workspace.target
    try:
        dataset = manifest.find(target)
    except DatasetError as error:
        raise BuildError(f"{error}. {_REBUILD}") from error
    if not dataset:
        return _built_by_tfds(target) if workspace.is_target_taken() else None
    changed = [
        f"{name} was {dataset.settings.get(name)} and is now {value}"
        for name, value in required.items()
        if dataset.settings.get(name) != value
    ]
    if changed:
        raise BuildError(
            f"{target} was built with other settings ({', '.join(changed)}). {_REBUILD}"
        )
    damage = integrity.metadata_problems(target, dataset)
    damage += [found[0] for found in integrity.damaged_files(target, dataset).values()]
    if damage:
        raise BuildError(f"{target} is damaged ({damage[0]}). {_REBUILD}")
    return BuildResult.of(target, dataset, len(list(dataset.shards)), [reuse_note(target)])


def report_update(result: BuildResult, parent: Parent) -> BuildResult:
    dataset = manifest.load(result.path)
    is_new = (result.path, dataset.plan_digest) != (parent.folder, parent.dataset.plan_digest)
    kept = len(list(parent.dataset.shards))
    note = (
        "An update of a TFDS builder only adds keys. A stored example stays, even if it has "
        f"changed or gone. {_REBUILD}"
    )
    return dataclasses.replace(
        result,
        changes={
            "added": dataset.history[-1]["added"] if is_new else 0,
            "removed": 0,
            "changed": 0,
        },
        shards_written=max(0, result.shards_written - kept),
        shards_reused=result.shards_reused + kept,
        notes=(*result.notes, note, *notes_on_later(result.path), *advice(result.path, dataset, 0)),
    )


def reuse_note(target: str) -> str:
    return (
        f"Reused the finished version in {target}. A TFDS builder reads its own inputs, so a "
        f"change in them or in its code is not noticed. {_REBUILD}"
    )


def _built_by_tfds(target: str) -> BuildResult:
    splits = {
        split["name"]: {
            "examples": sum(map(int, split.get("shardLengths", ()))),
            "shards": len(split.get("shardLengths", ())),
            "bytes": int(split.get("numBytes", 0)),
        }
        for split in manifest.tfds_info(target).get("splits", ())
    }
    if not splits:
        raise BuildError(
            f"{target} holds files that are not a dataset. Pass --overwrite to replace them."
        )
    notes = reuse_note(target), "Stock TFDS built it, so it has no manifest and no indexes."
    return BuildResult(target, splits, (), {}, 0, sum(s["shards"] for s in splits.values()), notes)
