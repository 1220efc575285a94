"""Opens stored datasets for the jobs, and answers the questions that several jobs ask of one."""

from typing import NamedTuple

from shardwright import storage
from shardwright.formats.manifest import ExternalShard
from shardwright.loaders.image import is_image
from shardwright.readers.opening import ResolvedPath
from shardwright.readers.view import DatasetView
from shardwright.storage.input_file import InputFile


class ResolvedDataset(ResolvedPath):
    """Infers the schema of external files from every record, and not from a sample."""

    def __init__(self, path: str) -> None:
        super().__init__(path, budget=None)


class Media(NamedTuple):
    kind: str  # "image", "video", "audio", or "table" for anything else.
    feature: str


def main_media(view: DatasetView) -> Media:
    """Returns what the dataset mainly holds, which decides how it is read and shown."""
    images = list(filter(is_image, view.fields))
    if len(images) == 1 and not images[0].nullable:
        return Media("image", images[0].name)
    for field in view.fields:
        if field.kind == "list" and field.element.kind == "image" and not field.nullable:
            return Media("video", field.name)
        if field.kind in ("audio", "video") and not field.nullable:
            return Media(field.kind, field.name)
    return Media("table", "")


def split_by_shard(view: DatasetView) -> list[tuple[str, DatasetView]]:
    """Returns the name of each shard, with a view of the examples that `view` takes from it."""
    parts, position = [], 0
    for shard, start, stop in view.spans() or ():
        parts.append((shard.name, view[position : position + stop - start]))
        position += stop - start
    return parts


def shard_paths(view: DatasetView) -> list[str]:
    return [view.selection.reader(span.shard).path for span in view.spans() or ()]


def file_paths(view: DatasetView) -> set[str]:
    """Returns the files that a read of the examples opens, which include the indexes."""
    paths = set()
    for shard, _, _ in view.spans() or ():
        if isinstance(shard, ExternalShard):
            paths.add(InputFile(view.path, shard.where).path)
        else:
            paths.update(storage.join(view.path, file.name) for file in shard.files)
    return paths


def stored_bytes(view: DatasetView) -> float:
    """Returns the size of the examples on disk. A part of a shard counts in proportion."""
    spans = view.spans() or []
    return sum(shard.size * (stop - start) / shard.examples for shard, start, stop in spans)


def is_remote(view: DatasetView) -> bool:
    return storage.get_filesystem(view.path).remote
