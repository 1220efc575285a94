"""Kills real builds at seeded points, and checks what they leave.

Usage: python -m tests.integration.faults.killing FOLDER SEED COUNT [gcs|local] [update|keys]

Each build is a fork of this process, which has done the slow imports. It kills itself just before
its n-th change to a file, or its n-th write to GCS, so the commit's steps are hit like any others.
"""

import collections
import importlib
import itertools
import json
import os
import random
import signal
import sys
import traceback

import shardwright
import shardwright.engine.from_source
from shardwright import storage
from shardwright.pipelines import verify
from shardwright.pipelines.find_builder import find_builder
from shardwright.writer.workspace import Workspace
from tests.support import inputs
from tests.support.folders import contents, put

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "ctypes.dlsym")


def in_a_process(action, killed_at=None):
    """Returns what `action` does, with the number of its changes; or None if it was killed."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        with open(reading) as pipe:
            text = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), text
        return None if status else json.loads(text)
    changes = itertools.count()

    def on_event(event, arguments):
        is_change = event in CHANGES or (event == "open" and "w" in str(arguments[1]))
        is_change |= event == "http.client.send" and arguments[1][:4] in (b"POST", b"DELE")
        if is_change and next(changes) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)
    try:
        text, status = json.dumps([action(), next(changes)]), 0
    except BaseException:
        text, status = traceback.format_exc(), 1
    os.write(writing, text.encode())
    os._exit(status)


def seen(target):
    """What a reader gets, or None if no dataset is there."""
    try:
        found = repr(list(shardwright.open(target)))
    except shardwright.DatasetError as error:
        assert "no finished dataset" in str(error), error  # noqa: PT017
        return None
    assert verify.run(target).ok
    return found


def of_a_source(home, chance, updates):
    """Returns the version folder within a data_dir, and how to store the old and the new data."""
    builder, name = chance.choice(list(inputs.FILES)), chance.choice(["tfrecord", "avro"])
    replaces = updates or chance.random() < 0.5
    version = chance.choice(["1.0.0", "1.1.0"]) if updates else "1.0.0"
    how = {"update": True, "version": version} if updates else {"overwrite": True}
    source = f"{home}/in"

    def build(data_dir, how=how):
        made = find_builder(builder)(data_dir=data_dir, config=name, num_shards=3)
        return made.build(source, progress=False, workers=2, **how).shards_reused

    def build_old(*data_dirs):
        files = inputs.FILES[builder]()
        put(source, inputs.changed(files))
        for data_dir in data_dirs if replaces else ():
            build(data_dir, {})
        put(source, files)

    return f"{builder}/{name}/{version}", build_old, build


def of_keys(chance):
    """Updates a TFDS builder or a `WriteDataset`, which need not reuse each finished shard."""
    from tests.support import keyed_updates

    way, version = chance.choice(["generator", "beam", "sink"]), chance.choice(["1.0.0", "1.1.0"])

    def build(data_dir, count=12, update=True):
        how = {"num_shards": 3, "update": update, "version": version if update else "1.0.0"}
        if way == "sink":
            keyed_updates.write(data_dir, keyed_updates.rows(range(count)), **how)
        else:
            numbers = {"train": range(count), "test": range(50, 50 + count)}
            keyed_updates.build(data_dir, numbers, way == "beam", workers=1, **how)
        return sys.maxsize

    def build_old(*data_dirs):
        for data_dir in data_dirs:
            build(data_dir, 6, update=False)

    return f"{'d/tfrecord' if way == 'sink' else 'growing'}/{version}", build_old, build


def trial(home, chance, kind):
    chosen = of_keys(chance) if kind == "keys" else of_a_source(home, chance, kind == "update")
    (folder, build_old, build), out, clean = chosen, f"{home}/out", f"{home}/clean"
    target = f"{out}/{folder}"

    def prepare():
        build_old(out, clean)
        return seen(target)

    def aftermath():
        workspace = Workspace(target)
        if workspace.files.remote and "lock" in workspace.names():
            # A renewal that is still on its way then fails.
            storage.write(workspace.path("lock"), b"a dead build")
        finished, visible = len(workspace.names("receipts")), seen(target)
        new = seen(target.replace(out, clean))
        assert visible in (old, new)
        assert build(out) >= finished
        name = folder.partition("/")[0]  # TFDS keeps a folder of downloads beside it.
        assert contents(f"{out}/{name}") == contents(f"{clean}/{name}")
        return "new" if visible == new else "in the commit" if finished >= 3 else "before it"

    old, _ = in_a_process(prepare)
    _, count = in_a_process(lambda: build(clean))
    # Half of the kills fall in the last part, where the commit is.
    killed_at = chance.randrange(chance.choice([0, count // 2]), count)
    was_killed = in_a_process(lambda: build(out), killed_at) is None
    outcome, _ = in_a_process(aftermath)
    in_a_process(lambda: storage.get_filesystem(home).remove_tree(home))
    return outcome if was_killed else None


def main(folder, seed, count, place="local", kind="build"):
    for builder in inputs.FILES:
        find_builder(builder)
    if kind == "keys":
        importlib.import_module("tests.support.keyed_updates")
    if place == "gcs":
        from shardwright.storage import lease

        lease._RENEW_SECONDS, lease._STALE_SECONDS = 0.2, 1
    chance, outcomes = random.Random(seed), collections.Counter()
    while outcomes.total() < int(count):
        home = "gs://bucket/trial" if place == "gcs" else f"{folder}/trial"
        outcomes.update(filter(None, [trial(home, chance, kind)]))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
