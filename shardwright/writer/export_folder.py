"""An export's folder: what is there already, and how a new one takes its place."""

import json
from collections.abc import Mapping
from typing import Any

from shardwright import concurrency, storage
from shardwright.errors import BuildError
from shardwright.writer import publish
from shardwright.writer.workspace import REPLACING, Workspace

RECORD = "export.json"  # Written last. A folder without it is not a finished export.


def reusable(workspace: Workspace, wanted: Mapping[str, Any], overwrite: bool) -> Any:
    """The record of the export that is there, if it is whole and is the one `wanted`; else None.

    Raises if what is there may not be replaced.
    """
    target = workspace.target
    if not workspace.files.has_files(target) or REPLACING in workspace.names("state"):
        return None
    try:
        record = json.loads(storage.read(storage.join(target, RECORD)))
        listed = {
            f"{split}/{name}": size
            for split, files in record["splits"].items()
            for name, _, size in files
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BuildError(
            f"{target} holds files, but no readable {RECORD}. Move it, or choose another name"
        ) from error
    sizes = {entry.path: entry.size for entry in workspace.files.walk(target, lambda name: False)}
    is_whole = listed.items() <= sizes.items() and sizes.keys() >= set(record.get("metadata", ()))
    differing = [key for key, value in wanted.items() if record.get(key) != value]
    if is_whole and not differing:
        return record
    if not overwrite:
        why = f"differs in: {', '.join(differing)}" if differing else "is damaged"
        raise BuildError(f"{target} holds an export that {why}. Pass --overwrite to replace it")
    return None


def commit(workspace: Workspace, record: Mapping[str, Any], metadata: Mapping[str, bytes]) -> None:
    files, output, target = workspace.files, workspace.output, workspace.target
    names = [f"{split}/{file[0]}" for split, each in record["splits"].items() for file in each]
    if files.remote:  # GCS cannot rename a folder, so the files that readers look for go last.
        workspace.mark(REPLACING)
        for name in (RECORD, *metadata):
            files.remove(storage.join(target, name))
        files.remove_tree(target)

        def copy(name: str) -> None:
            files.copy(storage.join(output, name), storage.join(target, name))

        list(concurrency.ordered_map(copy, names, files.parallel_requests))
    for name, data in {**metadata, RECORD: json.dumps(record, indent=1).encode()}.items():
        storage.write(storage.join(target if files.remote else output, name), data)
    if not files.remote:
        publish.move_into_place(workspace)
