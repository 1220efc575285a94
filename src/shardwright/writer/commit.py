"""Makes written shards visible atomically. It knows nothing of sources, plans or Beam."""

import re
from collections.abc import Iterable, Mapping, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.formats.tfds.description import DESCRIBING
from shardwright.storage.base import list_all, remove_files
from shardwright.storage.local import DRAFT
from shardwright.writer.workspace import REPLACING, Workspace

# A build writes these in a version folder. Any other name there is the user's.
_OURS = re.compile(
    rf"[^/]+-\d{{5,}}-of-\d{{5,}}|index|\.ledger|(manifest|skipped)\.json|{re.escape(DRAFT)}\w+"
    rf"|{DESCRIBING}"
)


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
        for name in (*stored, *written):
            files.copy(storage.join(output, name), storage.join(target, name))
        drafts = [name for name in list_all(files, target) if f"/{DRAFT}" in f"/{name}"]
        remove_files(files, target, drafts)  # A patch that was killed leaves these.
    elif not workspace.in_place:
        # Files that are not a dataset go only if the user has asked to overwrite them.
        is_dataset = manifest.FILE_NAME in markers and manifest.FILE_NAME in files.names(target)
        is_resumed = REPLACING in workspace.names("state") and manifest.FILE_NAME in markers
        stays = _is_the_users if is_dataset or is_resumed else lambda name: False
        files.publish(output, target, markers, lambda: workspace.mark(REPLACING), stays)
    flush_published(workspace)


def flush_published(workspace: Workspace) -> None:
    """Waits for what has changed in the target, and for its name."""
    if workspace.flushes:
        workspace.files.flush(workspace.target)
        workspace.files.flush_entry(workspace.target)


def _is_the_users(name: str) -> bool:
    """TFDS writes a LICENSE only if the builder declares one, which then replaces the user's."""
    return name == "LICENSE" or not _OURS.fullmatch(name)


def is_interrupted(target: str) -> bool:
    """Whether a commit stopped after the old dataset began to go."""
    return manifest.locate(target) != target


def finish_interrupted(workspace: Workspace) -> bool:
    """Completes such a commit, and returns whether there was one. The caller holds the lock."""
    if not is_interrupted(workspace.target):
        return False
    output, target = workspace.output, workspace.target
    workspace.files.publish(output, target, manifest.MARKERS, lambda: None, _is_the_users)
    flush_published(workspace)
    return True
