"""Makes written shards visible atomically. It knows nothing of sources, plans or Beam."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from shardwright import formats, storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.tfds.description import feature_files
from shardwright.storage import retention
from shardwright.storage.base import list_all, remove_files
from shardwright.storage.local import DRAFT
from shardwright.util import concurrency
from shardwright.writer import ledger
from shardwright.writer.workspace import REPLACING, Workspace

# The workspace's state lists the old dataset's files, since what names them is the first to go.
_OUTDATED = "outdated.json"
_FIXED_NAMES = (*manifest.MARKERS, manifest.SKIPPED_FILE, ledger.FILE_NAME)
_INDEX_FOLDER = "index"
_FORMATS = "|".join((*formats.NAMES, "riegeli", "parquet"))  # Stock TFDS also writes these two.


def commit(
    shards: Iterable[Shard],
    workspace: Workspace,
    metadata: Mapping[str, bytes],
    markers: Sequence[str] = manifest.MARKERS,
    staged: Sequence[str] = (),
    *,
    patch: bool = False,
) -> None:
    """Publishes the shards in the workspace's output folder, with their metadata.

    Args:
      metadata: the other files of the result, by name.
      markers: the names in `metadata` by which readers know that the result is complete. They
        appear last, in this order.
      patch: replace only these files in the target, and keep its others. Each file is replaced
        atomically, but the set is not, so the new files must agree with the target's manifest.
      staged: the other files of the output folder that belong to the result.
    """
    files, output, target = workspace.files, workspace.output, workspace.target
    stored = {file.name: file for shard in shards for file in shard.files}
    wanted = {*stored, *staged, *metadata}
    if not files.remote:  # An interrupted commit may have left the user's links here.
        for name in set(files.names(output)) - {name.partition("/")[0] for name in wanted}:
            files.remove_tree(storage.join(output, name))
    present = list_all(files, output) if stored else {}
    # A killed worker, or a run with other settings, may have left files behind. The metadata may
    # be that of another attempt at this commit, which has then succeeded.
    # All that is staged gets published, but in the target no reader opens an unlisted file.
    with retention.Discarding(files) if workspace.in_place else contextlib.nullcontext():
        remove_files(files, output, present.keys() - wanted)
    for name, file in stored.items():
        found = present.get(name)
        if not found or found.size != file.size or found.crc32c not in (None, int(file.crc32c, 16)):
            raise BuildError(
                f"{storage.join(output, name)} was removed or changed during the build; run the "
                "build again"
            )
    last = [name for name in markers if name in metadata]
    written = [*(name for name in metadata if name not in last), *last]
    for name in written:
        storage.write(storage.join(output, name), metadata[name])
    if workspace.flushes and not patch:
        files.flush(output)
    if patch:

        def copy(name: str) -> None:
            files.copy(storage.join(output, name), storage.join(target, name))

        list(concurrency.prefetched(copy, stored, files.parallel_requests))
        for name in written:
            copy(name)
        drafts = [name for name in list_all(files, target) if f"/{DRAFT}" in f"/{name}"]
        remove_files(files, target, drafts)  # A patch that was killed leaves these.
    elif not workspace.in_place and manifest.FILE_NAME in markers:
        _replace_dataset(workspace, metadata[manifest.FILE_NAME])
    elif not workspace.in_place:
        files.publish(output, target, markers, lambda: workspace.mark(REPLACING))
    flush_published(workspace)


def rename_shards(workspace: Workspace, old: Sequence[Shard], new: Sequence[Shard]) -> None:
    """Gives shards and their indexes other names in the output folder. It can be retried.

    No new name may be an old one. In a bucket it copies, and `commit` removes the old objects.
    """
    files, output = workspace.files, workspace.output

    def rename(pair: tuple[Shard, Shard]) -> None:
        for before, after in zip(pair[0].files, pair[1].files, strict=True):
            # An earlier attempt has renamed it. If it is lost instead, `commit` notices.
            with contextlib.suppress(FileNotFoundError):
                paths = storage.join(output, before.name), storage.join(output, after.name)
                (files.copy if files.remote else files.move)(*paths)

    list(concurrency.prefetched(rename, zip(old, new, strict=True), files.parallel_requests))


def flush_published(workspace: Workspace) -> None:
    """Waits for what has changed in the target, and for its name."""
    if workspace.flushes:
        workspace.files.flush(workspace.target)
        workspace.files.flush_entry(workspace.target)


def _replace_dataset(workspace: Workspace, new_manifest: bytes) -> None:
    """Any file of the target that the old dataset did not write is the user's, and stays."""
    name = json.loads(new_manifest)["name"]
    outdated = _files_of_dataset(workspace.target, name) | _outdated(workspace)

    def on_replace() -> None:
        storage.write(workspace.path("state", _OUTDATED), json.dumps(sorted(outdated)).encode())
        workspace.mark(REPLACING)

    workspace.files.publish(
        workspace.output,
        workspace.target,
        manifest.MARKERS,
        on_replace,
        stays=lambda path: path not in outdated,
    )


def _outdated(workspace: Workspace) -> set[str]:
    """Returns what an interrupted commit had begun to remove."""
    try:
        return set(json.loads(storage.read(workspace.path("state", _OUTDATED))))
    except FileNotFoundError:
        return set()


def _files_of_dataset(folder: str, name: str) -> set[str]:
    """Returns the paths that a build of the dataset `name` wrote, even a damaged or a stock one.

    Nothing records whether it wrote a LICENSE or a metadata.json, so those count as the user's.
    """
    files = storage.get_filesystem(folder)
    paths = files.names(folder)
    if _INDEX_FOLDER in paths:
        with contextlib.suppress(NotADirectoryError):
            indexes = files.names(storage.join(folder, _INDEX_FOLDER))
            paths += [f"{_INDEX_FOLDER}/{index}" for index in indexes]
    shard = rf"{re.escape(name)}-[^/]+\.({_FORMATS})-\d{{5,}}-of-\d{{5,}}"
    written = re.compile(
        rf"{shard}(_index\.json)?|{_INDEX_FOLDER}/{shard}\.(idx|blocks)"
        rf"|({_INDEX_FOLDER}/)?{re.escape(DRAFT)}\w+"
    )
    named = {*_FIXED_NAMES, *feature_files(folder)}
    found = {path for path in paths if path in named or written.fullmatch(path)}
    return found | {path.partition("/")[0] for path in found}


def stray_shards(folder: str, dataset: Manifest) -> list[str]:
    """Returns the shards of other plans that a commit could not remove."""
    others = _files_of_dataset(folder, dataset.name) - {shard.name for shard in dataset.shards}
    return sorted(name for name in others if re.fullmatch(r"[^/]+-of-\d+", name))


def is_interrupted(target: str) -> bool:
    """Whether a commit stopped after the old dataset began to go."""
    return manifest.locate(target) != target


def finish_interrupted(workspace: Workspace) -> bool:
    """Completes such a commit, and returns whether there was one. The caller holds the lock."""
    if not is_interrupted(workspace.target):
        return False
    _replace_dataset(workspace, storage.read(storage.join(workspace.output, manifest.FILE_NAME)))
    flush_published(workspace)
    return True
