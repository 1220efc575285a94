"""`shardwright schema`: the features that a build would store, in the form that --schema takes."""

import argparse

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.schema import notation
from shardwright.storage.input_file import describe
from shardwright.terminal import tell
from shardwright.writer.recipe import infer_schema, list_inputs

from .find_builder import builder_for
from .report import Report


def run(options: argparse.Namespace) -> Report:
    builder = builder_for(options)
    source = builder.source(storage.absolute(options.source))
    listing, declared = list_inputs(source, builder.features)
    fields = infer_schema(listing, declared)
    problems = [f"{describe(source.root, name)}: {why}" for name, why in listing.rejected]
    if not listing.items:
        raise BuildError(
            problems[0] if problems else f"The builder found no inputs in {source.root}"
        )
    for note in listing.notes:
        tell(f"Note: {note}")
    if problems:
        tell(f"Note: bad inputs: {len(problems):,}. The first is {problems[0]}")
    return Report(
        notation.to_text(fields), {field.name: notation.written(field) for field in fields}
    )
