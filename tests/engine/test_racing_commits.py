"""A runner may start a second attempt at a commit while the first is still running."""

import itertools
import threading
import types

import pytest

from shardwright import storage
from shardwright.formats import manifest
from shardwright.formats.manifest import StoredFile
from shardwright.storage import checksums
from shardwright.storage.gcs import GcsStorage
from shardwright.writer.commit import commit
from shardwright.writer.job import Proof
from shardwright.writer.worker import run_commit
from shardwright.writer.workspace import Workspace

METADATA = {name: f'{{"name": "d", "new": "{name}"}}'.encode() for name in manifest.MARKERS}
SHARD = StoredFile("shard", 3, checksums.as_hex(checksums.crc32c(b"new")))
REQUESTS = ("list_objects", "metadata", "upload", "copy", "remove")


def attempt(workspace):
    shards = [types.SimpleNamespace(files=[SHARD])]
    proof = Proof(manifest.FILE_NAME, "new")
    run_commit(lambda: commit(shards, workspace, METADATA), proof, workspace, on_cluster=True)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_committed_dataset_stays_committed(replaces, gcs, monkeypatch):
    """Before each request of the slower attempt in turn, the faster one runs from start to end."""
    monkeypatch.setenv("SHARDWRIGHT_GCS_REQUESTS", "1")
    race = types.SimpleNamespace(countdown=-1, workspace=None, is_won=False)
    wanted = {**METADATA, "shard": b"new"}

    def overtaken(request):
        def wrapped(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                race.countdown -= 1
                if race.countdown == 0:
                    attempt(race.workspace)
                    race.is_won = True
            assert not race.is_won or gcs.contents(race.workspace.target) == wanted
            return request(*arguments, **options)

        return wrapped

    for name in REQUESTS:
        monkeypatch.setattr(GcsStorage, name, overtaken(getattr(GcsStorage, name)))
    for turn in itertools.count(1):
        race.countdown, race.is_won = -1, False
        for name in (*METADATA, "shard", "d-old.avro-00000-of-00001") if replaces else ():
            gcs.put(f"{turn}/{name}", b"old")
        race.workspace = workspace = Workspace(f"gs://bucket/{turn}").for_a_new_run().for_writing()
        workspace.begin_run()
        storage.write(f"{workspace.output}/shard", b"new")
        race.countdown = turn
        attempt(workspace)
        assert gcs.contents(workspace.target) == wanted
        if not race.is_won:
            break
    assert turn > 10
