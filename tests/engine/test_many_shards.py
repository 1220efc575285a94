"""In a bucket, the requests that a build makes one after another do not grow with its shards."""

import threading

import pytest

import shardwright
from shardwright.engine import jobs
from shardwright.pipelines import verify
from shardwright.util import concurrency
from shardwright.writer import commit
from shardwright.writer.committer import DatasetCommitter
from shardwright.writer.job import write_receipt
from shardwright.writer.monitor import Activity
from tests.support import samples
from tests.support.cloud import memory


@pytest.fixture
def bucket(monkeypatch):
    """Tasks run on other threads, and the plan and the commit on this one."""

    def write_and_commit(job, tasks, committer, workspace, launch):
        def write(task):
            receipt = job.write(task, workspace, Activity(workspace, task.name))
            write_receipt(workspace, task.name, receipt)

        list(concurrency.ordered_map(write, tasks, 2))
        committer.commit(workspace)

    monkeypatch.setattr(jobs, "write_and_commit", write_and_commit)
    with memory.in_place_of_gcs() as found:
        yield found


def images(folder, count):
    """One of them is cut short, which only loading shows."""
    files = {f"a/{n}.jpg": samples.jpeg(n, (16, 16)) for n in range(count)}
    return samples.write_files(folder, {**files, "a/cut.jpg": samples.jpeg()[:-200]})


def test_no_step_makes_a_request_for_each_shard_in_turn(bucket, tmp_path, monkeypatch):
    def in_turn(count):
        source, out = images(tmp_path / str(count), count), f"gs://bucket/{count}"

        def build(**options):
            bucket.requests.clear()
            samples.build(source, out, num_shards=count // 2, on_error="skip", **options)
            return bucket.requests.count(threading.current_thread())

        with monkeypatch.context() as patch:
            patch.setattr(DatasetCommitter, "commit", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                build()
        counts = {"resume": build(), "rerun": build()}
        (source / "a/0.jpg").write_bytes(samples.jpeg(99, (16, 16)))
        counts["overwrite"] = build(overwrite=True)
        for name in [name for name in bucket.objects if name.startswith(out) and ".idx" in name]:
            bucket.put(name, b"damaged")
        counts["repair"] = build(repair=True)
        for number in range(0, count, 3):
            (source / f"a/{number}.jpg").unlink()
        counts["update"] = build(update=True, missing="remove")
        return counts

    few, many = in_turn(12), in_turn(72)
    assert {step: count for step, count in many.items() if count > few[step] + 2} == {}


def test_the_shards_after_an_empty_one_are_renamed_in_parallel(bucket, tmp_path, monkeypatch):
    def in_turn(count):
        source, out = images(tmp_path / str(count), count), f"gs://bucket/{count}"
        bucket.requests.clear()
        result = samples.build(source, out, shard_size=1, on_error="skip")
        requests = bucket.requests.count(threading.current_thread())
        assert "Dropped 1 of the shards" in " ".join(result.notes)
        assert verify.run(result.path).ok
        assert len(shardwright.open(result.path)) == count
        return requests

    rename = commit.rename_shards
    monkeypatch.setattr(commit, "rename_shards", lambda *its: rename(*its) or rename(*its))
    assert in_turn(30) <= in_turn(3) + 2
