"""Makes written shards visible atomically. It knows nothing of sources, plans or Beam."""

from collections.abc import Iterable, Mapping, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.storage.base import list_all, remove_files
from shardwright.storage.local import DRAFT
from shardwright.writer.workspace import REPLACING, Workspace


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
    present = list_all(files, output) if stored else {}
    # A killed worker, or a run with other settings, may have left files behind. The metadata may
    # be that of another attempt at this commit, which has then succeeded.
    remove_files(files, output, present.keys() - {*stored, *staged, *metadata})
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
    if patch:
        for name in (*stored, *written):
            files.copy(storage.join(output, name), storage.join(target, name))
        drafts = [name for name in list_all(files, target) if f"/{DRAFT}" in f"/{name}"]
        remove_files(files, target, drafts)  # A patch that was killed leaves these.
    elif not workspace.in_place:
        files.publish(output, target, markers, lambda: workspace.mark(REPLACING))


def is_interrupted(target: str) -> bool:
    """Whether a commit stopped after the old dataset began to go."""
    return manifest.locate(target) != target


def finish_interrupted(workspace: Workspace) -> bool:
    """Completes such a commit, and returns whether there was one. The caller holds the lock."""
    if not is_interrupted(workspace.target):
        return False
    workspace.files.publish(workspace.output, workspace.target, manifest.MARKERS, lambda: None)
    return True
