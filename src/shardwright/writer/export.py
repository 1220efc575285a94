"""The job of an export, in which a worker turns one shard into one or more files."""

import dataclasses
import itertools
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import export
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.formats.serialized import Stored
from shardwright.readers.view import DatasetView
from shardwright.storage import checksums
from shardwright.storage.base import list_all
from shardwright.writer.commit import commit
from shardwright.writer.job import Proof, Receipt, Task, read_receipts
from shardwright.writer.monitor import Activity
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace


class Part(NamedTuple):
    """The examples of one shard of the dataset that is exported."""

    split: str
    number: int  # Within its split.
    examples: DatasetView


@dataclasses.dataclass(frozen=True)
class ExportJob:
    """Is both the job and the committer of an export.

    Attributes:
      identity: what decides the exported bytes. export.json records it.
    """

    format: str
    layout: Layout
    parts: Sequence[Part]
    identity: Mapping[str, Any]

    @property
    def tasks(self) -> list[Task[int]]:
        """The input of each is the position of its part."""
        digest = checksums.digest(self.identity)
        return [
            Task(f"{part.split}-{part.number:05}", digest, len(part.examples), position)
            for position, part in enumerate(self.parts)
        ]

    @property
    def proof(self) -> Proof:
        return Proof(export.FILE_NAME, self.identity["source"])

    def write(self, task: Task[int], workspace: Workspace, activity: Activity) -> Receipt:
        part, file_format = self.parts[task.inputs], export.create(self.format, self.layout)

        def stored() -> Iterator[Stored]:
            for found in part.examples.read_stored():
                activity.steps += 1
                activity.status.done += 1 if isinstance(found, dict) else len(found)
                yield found

        names = (f"{part.split}/{part.number:05}-{n:05}.{self.format}" for n in itertools.count())
        try:
            files = [
                write_shard(
                    activity.guarded(records), Destination(workspace.output, name), file_format
                )
                for records, name in zip(
                    file_format.split_into_files(stored()), names, strict=False
                )
            ]
        except ExampleError as error:
            raise BuildError(str(part.examples.error_at(error.position, error))) from error
        except DatasetError as error:
            raise BuildError(str(error)) from error
        written = sum(file.examples for file in files)
        if written != task.size:
            raise BuildError(f"{task.name} gave {written} examples, not {task.size}")
        return Receipt(digest=task.digest, shards=files)

    def commit(self, workspace: Workspace) -> None:
        receipts = read_receipts(workspace, {task.name: task.digest for task in self.tasks})
        shards = [shard for receipt in receipts for shard in receipt.shards]
        splits: dict[str, list[ExportedFile]] = {}
        for shard in shards:
            split, name = posixpath.split(shard.name)
            splits.setdefault(split, []).append(ExportedFile(name, shard.examples, shard.size))
        digest = checksums.digest(self.identity)
        metadata = export.create(self.format, self.layout).metadata(splits, digest)
        record = {**self.identity, "splits": splits, "metadata": list(metadata)}
        metadata[export.FILE_NAME] = json.dumps(record, indent=1).encode()
        commit(shards, workspace, metadata, markers=list(metadata))


def read_record(folder: str) -> dict[str, Any]:
    """Returns the content of export.json, with each split's files as `ExportedFile`s."""
    try:
        record = json.loads(storage.read(storage.join(folder, export.FILE_NAME)))
        splits = record["splits"].items()
        record["splits"] = {name: [ExportedFile(*file) for file in its] for name, its in splits}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BuildError(
            f"{folder} holds files, but no readable {export.FILE_NAME}. Move it, or choose "
            "another name"
        ) from error
    return record


def is_complete(folder: str, record: Mapping[str, Any]) -> bool:
    """Whether each file that export.json lists is there, with its size."""
    present = list_all(storage.get_filesystem(folder), folder)
    sizes = {name: entry.size for name, entry in present.items()}
    splits = record["splits"].items()
    listed = {f"{split}/{file.name}": file.size for split, files in splits for file in files}
    return listed.items() <= sizes.items() and sizes.keys() >= set(record.get("metadata", ()))
