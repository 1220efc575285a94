"""The build job, and two of its steps that can run alone: schema inference and preflight.

The graph is `ReadPlan | WriteShards | CommitDataset`. It is composed in `launcher`, since
`tfds build` and `Builder.build` run it too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright import storage
from shardwright.builder import Builder
from shardwright.errors import BuildError
from shardwright.runners.user_code import find_user_code
from shardwright.runners.versions import of_image
from shardwright.schema.field import Field
from shardwright.storage.input_file import describe
from shardwright.writer import recipe
from shardwright.writer.result import BuildResult

if TYPE_CHECKING:
    from shardwright.runners.preflight import Problem
    from shardwright.runners.runner import Runner


@dataclasses.dataclass(frozen=True)
class SchemaResult:
    fields: tuple[Field, ...]
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class PreflightResult:
    problems: list[Problem]
    notes: list[str]


def run(
    builder: Builder,
    source: str | None,
    *,
    overwrite: bool = False,
    repair: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    beam_options: Sequence[str] | None = None,
    progress: bool = False,
) -> BuildResult:
    """Builds a dataset. `Builder.build` describes the arguments."""
    return builder.build(
        source,
        overwrite=overwrite,
        repair=repair,
        workers=workers,
        beam_options=beam_options,
        dry_run=dry_run,
        progress=progress,
    )


def infer_schema(builder: Builder, root: str) -> SchemaResult:
    """Returns the features that a build from `root` would store."""
    source = builder.source(storage.absolute(root))
    listing, declared = recipe.list_inputs(source, builder.features)
    fields = recipe.infer_schema(listing, declared)
    rejected = [f"{describe(source.root, name)}: {why}" for name, why in listing.rejected]
    if not listing.items:
        raise BuildError(
            rejected[0] if rejected else f"The builder found no inputs in {source.root}"
        )
    notes = [*listing.summary, *listing.notes]
    if rejected:
        notes.append(f"bad inputs: {len(rejected):,}. The first is {rejected[0]}")
    return SchemaResult(fields, notes)


def preflight(builder: Builder, root: str, data_dir: str | None, runner: Runner) -> PreflightResult:
    """Checks that a build from `root` would run on the runner's workers."""
    from shardwright.runners.preflight import problems  # This imports Beam.

    source = builder.source(storage.absolute(root))
    data_dir = storage.absolute(data_dir) if data_dir else None
    found = problems(runner, source, find_user_code(source), source.root, data_dir)
    notes = []
    if not data_dir:
        notes.append("No --data-dir was given, so the output was not checked.")
    if runner.needs_staging:
        notes.append("Shardwright and the builder's requirements will be staged for the workers.")
    elif not runner.is_local and len(of_image(runner.image or "")) < 2:
        notes.append("The workers' versions cannot be known from here; they check them at start.")
    return PreflightResult(found, notes)
