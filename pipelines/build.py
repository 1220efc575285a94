"""The steps of a build that can run alone: schema inference and preflight.

`shardwright.build` runs the whole job, since `tfds build` and Python programs start it too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardwright import storage
from shardwright.builder import Builder
from shardwright.engine.from_tfds.request import TfdsRequest
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, UsageError, blame
from shardwright.formats.tfds import gcs_paths, patches
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.runners import user_code
from shardwright.runners.versions import of_image
from shardwright.schema.field import Field
from shardwright.storage.input_file import describe
from shardwright.util.terminal import sample_names
from shardwright.writer import recipe

if TYPE_CHECKING:
    from shardwright.runners.preflight import Problem


@dataclasses.dataclass(frozen=True)
class SchemaResult:
    fields: tuple[Field, ...]
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class PreflightResult:
    problems: list[Problem]
    notes: list[str]


@gcs_paths.through_our_client()
def stock_builder(kind: type[Any], data_dir: str | None, arguments: Mapping[str, Any]) -> Any:
    """Constructs a stock TFDS builder without a request to TFDS's public bucket."""
    config, names = arguments.get("config"), [each.name for each in kind.BUILDER_CONFIGS]
    if config and config not in names:
        known = f"it has {sample_names(names, 20)}" if names else "it has none"
        raise UsageError(f"{kind.name} has no config {config}; {known}")
    try:
        with patches.without_bucket_lookup():
            return kind(data_dir=data_dir and storage.absolute(data_dir), **arguments)
    except (Exception, SystemExit) as error:
        raise blame(f"Constructing {kind.name}", error) from error


@gcs_paths.through_our_client()
def infer_schema(builder: Any, root: str) -> SchemaResult:
    """Returns the features that a build from `root` would store."""
    if not isinstance(builder, Builder):
        return SchemaResult(serialized_fields(builder.info.features), [])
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


@gcs_paths.through_our_client()
def preflight(
    builder: Any,
    root: str | None,
    data_dir: str | None,
    options: BuildOptions,
    **stock_options: Any,
) -> PreflightResult:
    """Checks that a build from `root` would run on the workers of the options' runner."""
    # These import Beam.
    from shardwright.engine.from_tfds import run as from_tfds
    from shardwright.runners.preflight import problems

    runner, data_dir = options.runner, storage.absolute(data_dir) if data_dir else None
    if isinstance(builder, Builder):
        if root is None and type(builder).items is Builder.items:
            raise UsageError(f"{builder.name} needs a SOURCE: the folder or file to build from")
        source = builder.source(
            storage.absolute(root or builder.data_dir_root / "downloads/manual")
        )
        code = user_code.with_staged(user_code.find_user_code(source), builder, options.stage)
        found = problems(runner, source, code, source.root, data_dir)
    else:
        request = TfdsRequest.of(builder, root, None, stock_options)
        code = user_code.with_staged(user_code.find_builder_code(builder), builder, options.stage)
        found = from_tfds.problems(runner, request.source, data_dir)
    notes = [*runner.notes_on_files(code), *runner.notes_on_packages(code.imports)]
    if not data_dir:
        notes.append("No --data-dir was given, so the output was not checked.")
    if runner.needs_staging:
        notes.append("Shardwright and the builder's requirements will be staged for the workers.")
    elif not runner.is_local and len(of_image(runner.image or "")) < 2:
        notes.append("The workers' versions cannot be known from here; they check them at start.")
    return PreflightResult(found, notes)
