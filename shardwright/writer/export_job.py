"""The work of an export: a worker turns one source shard into one or more files."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError, BuildError, DatasetError
from shardwright.formats import export as exports
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.readers.dataset import Dataset, view_of
from shardwright.runners import scatter
from shardwright.runners.runner import Runner
from shardwright.writer.workspace import Workspace


class Part(NamedTuple):
    split: str
    number: int  # Within its split.
    shard: str
    examples: Dataset


def run(
    format: str, layout: Layout, parts: Sequence[Part], workspace: Workspace, runner: Runner
) -> dict[str, list[ExportedFile]]:
    """Returns each split's files, in the order of its examples."""
    calls = [functools.partial(_export, format, layout, workspace.output, part) for part in parts]
    reads = parts[0].examples.path
    try:
        results = scatter.run(runner, "export", calls, reads, workspace.path("run"))
    except DatasetError as error:
        raise BuildError(str(error)) from error
    splits: dict[str, list[ExportedFile]] = {}
    for part, result in zip(parts, results, strict=True):
        files = [ExportedFile(*file) for file in result]
        if (written := sum(file.examples for file in files)) != len(part.examples):
            raise BuildError(f"{part.shard} gave {written} examples, not {len(part.examples)}")
        splits.setdefault(part.split, []).extend(files)
    return splits


def _export(format: str, layout: Layout, output: str, part: Part) -> list[ExportedFile]:
    """Harmless to repeat: each file appears whole, with the same name and bytes."""

    def path_of(piece: int) -> str:
        return storage.join(output, part.split, f"{part.number:05}-{piece:05}.{format}")

    try:
        return list(
            exports.exporter(format).write(layout, view_of(part.examples).read_all(), path_of)
        )
    except ExampleError as error:
        raise view_of(part.examples).error_at(error.position, BadInputError(error)) from error
