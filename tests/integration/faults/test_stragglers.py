"""Workers that outlive their run, and storage that fails while a build is ending."""

import threading

import pytest

import shardwright
from shardwright import BuildError, storage
from shardwright.engine import jobs
from shardwright.pipelines import verify
from shardwright.storage import gcs as gcs_storage
from shardwright.writer import commit, committer
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.workspace import Workspace
from tests.support import samples
from tests.support.cloud.gcs import Fault
from tests.support.folders import contents

OUT = "gs://bucket/out"
DATASET = f"{OUT}/image_folder/tfrecord/1.0.0"


@pytest.fixture
def source(tmp_path):
    return samples.write_files(tmp_path / "in", ["a/1.jpg", "a/2.jpg"])


@pytest.fixture(params=["local", "gcs"])
def out(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "out")
    request.getfixturevalue("gcs")
    return OUT


def test_a_worker_of_an_earlier_run_cannot_touch_a_later_dataset(source, out, monkeypatch):
    begun, go_on, stragglers, outcomes = threading.Event(), threading.Event(), [], []
    load = ShardLoader.load

    def slowly(*arguments):
        examples = list(load(*arguments))
        begun.set()
        go_on.wait()
        yield from examples

    def straggle(job, task, workspace):
        try:
            job.write(task, workspace, Activity(workspace, task.name))
        except StoppedError:
            outcomes.append("stopped")

    def launch_and_die(job, tasks, committer, workspace, launch):
        arguments = [job, *tasks, workspace]
        stragglers.append(threading.Thread(target=straggle, args=arguments, daemon=True))
        stragglers[0].start()
        assert begun.wait(300)
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(ShardLoader, "load", slowly)
        patch.setattr(jobs, "write_and_commit", launch_and_die)
        with pytest.raises(ZeroDivisionError):
            samples.build(source, out, quality=10)
    samples.build(source, out)
    whole = contents(out)
    go_on.set()
    stragglers[0].join()
    assert (outcomes, contents(out)) == (["stopped"], whole)


def test_a_shard_that_changes_before_the_commit_is_not_published(source, out, monkeypatch):
    run = committer.DatasetCommitter.commit

    def tampered(self, workspace):
        name = committer.Contents.read(workspace).shards[0].name
        storage.write(f"{workspace.output}/{name}", b"another's")
        return run(self, workspace)

    with monkeypatch.context() as patch:
        patch.setattr(committer.DatasetCommitter, "commit", tampered)
        with pytest.raises(BuildError, match="00000-of-00001 was removed or changed"):
            samples.build(source, out)
    assert verify.run(samples.build(source, out).path).ok


def test_the_mark_of_an_abandoned_replacement_never_shows_a_later_builds_part(
    source, gcs, monkeypatch
):
    samples.build(source, OUT)
    with monkeypatch.context() as patch:
        patch.setattr(gcs_storage.GcsStorage, "publish", lambda *given, **_: given[4]() or 1 / 0)
        with pytest.raises(BuildError, match="ZeroDivisionError"):
            samples.build(source, OUT, quality=10, overwrite=True)
        patch.setattr("shardwright.writer.commit.commit", lambda *_: 1 / 0)
        with pytest.raises(BuildError, match="ZeroDivisionError"):
            samples.build(source, OUT, quality=20, overwrite=True)
    storage.get_filesystem(OUT).remove_tree(DATASET)
    with pytest.raises(shardwright.DatasetError, match="no finished dataset"):
        shardwright.open(DATASET)


def test_a_replacement_that_its_own_build_finishes_meanwhile_is_left_alone(
    source, gcs, monkeypatch
):
    samples.build(source, OUT)
    gcs.faults.append(Fault("^POST .*manifest.json/rewriteTo", 403))
    with pytest.raises(PermissionError):
        samples.build(source, OUT, quality=10, overwrite=True)
    locked = Workspace.locked

    def just_after_the_other_build(workspace):
        monkeypatch.setattr(Workspace, "locked", locked)
        commit.finish_interrupted(workspace)
        return locked(workspace)

    monkeypatch.setattr(Workspace, "locked", just_after_the_other_build)
    assert samples.build(source, OUT, quality=10).shards_written == 0


@pytest.mark.parametrize(
    ("raised", "expected", "message"),
    [(KeyboardInterrupt, KeyboardInterrupt, "first"), (OSError, BuildError, "failed: first")],
)
def test_an_outage_neither_holds_up_a_build_that_is_ending_nor_hides_why(
    raised, expected, message, source, gcs, monkeypatch
):
    def fail(*_):
        gcs.faults.append(Fault("", 503, times=float("inf")))
        raise raised("first")

    # A request with the long retry would now outlast the test.
    monkeypatch.setattr(gcs_storage, "_SHORT_RETRY", gcs_storage._SHORT_RETRY.with_timeout(0.01))
    monkeypatch.setattr(jobs.Runner, "execute", fail)
    with pytest.raises(expected, match=message):
        samples.build(source, OUT)
