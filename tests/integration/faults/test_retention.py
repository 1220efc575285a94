"""A bucket with a retention policy refuses to delete or replace young objects."""

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright import BuildError, storage
from shardwright.pipelines import convert, verify
from shardwright.runners.runner import Runner
from shardwright.storage import lease, retention
from shardwright.writer import monitor, worker
from shardwright.writer.workspace import Workspace
from tests.support import samples, tfds_builders
from tests.support.cloud.cluster import FLAGS, Cluster
from tests.support.cloud.gcs import Fault
from tests.support.cloud.retention import Retention


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(lease, "_STALE_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "_HEARTBEAT_SECONDS", 0.001)


@pytest.fixture(params=["gs", "s3"])
def bucket(request):
    """Only these two servers can be given the policy."""
    server = request.getfixturevalue({"gs": "gcs", "s3": "s3"}[request.param])
    server.root = f"{request.param}://bucket"
    return server


@pytest.fixture
def source(tmp_path):
    return samples.write_files(tmp_path / "in", ["a/1.jpg", "a/2.jpg", "b/3.jpg"])


def test_a_build_and_its_rerun_succeed_with_a_note(bucket, source, caplog):
    policy, out = Retention(bucket), f"{bucket.root}/out"
    first, again = samples.build(source, out), samples.build(source, out)
    assert (first.shards_written, again.shards_written) == (1, 0)
    for result in (first, again):
        assert "The bucket refuses to delete" in result.notes[-1]
    assert verify.run(first.path).ok
    assert not [each for each in caplog.records if each.name.startswith("shardwright")]
    policy.in_force = False
    assert "refuses" not in " ".join(samples.build(source, out).notes)
    assert Workspace(first.path).names() == []


@pytest.mark.slow
def test_a_failed_build_names_its_cause_and_resumes(gcs, source, monkeypatch):
    Retention(gcs)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "write_receipt", lambda *_: 1 / 0)
        with pytest.raises(BuildError, match="ZeroDivisionError"):
            samples.build(source, "gs://bucket/out", num_shards=2)
    assert not Workspace("gs://bucket/out/image_folder/tfrecord/1.0.0").earlier_runs()
    assert verify.run(samples.build(source, "gs://bucket/out", num_shards=2).path).ok


@pytest.mark.slow
def test_a_cluster_builds_and_drops_an_empty_shard(gcs, source):
    samples.write_files(source, {"a/cut.jpg": samples.jpeg()[:-200]})
    Retention(gcs)
    options = {"beam_runner": Cluster(gcs), "beam_options": FLAGS, "on_error": "skip"}
    result = samples.build(gcs.put_folder(source, "in"), "gs://bucket/out", shard_size=1, **options)
    assert "00000-of-00004" in " ".join(result.notes)
    assert verify.run(result.path).ok


@pytest.mark.slow
def test_a_kept_dataset_gets_a_new_version_but_is_not_replaced(gcs, source):
    Retention(gcs)
    path = samples.build(source, "gs://bucket/out").path
    before = gcs.contents(path)
    samples.write_files(source, {"b/4.jpg": samples.jpeg(4)})
    with pytest.raises(PermissionError, match=r"1\.0\.0\.unfinished/receipts/.*403"):
        samples.build(source, "gs://bucket/out", overwrite=True)
    updated = samples.build(source, "gs://bucket/out", update=True, version="1.1.0")
    assert (gcs.contents(path), len(shardwright.open(updated.path))) == (before, 4)


@pytest.mark.slow
def test_a_pipeline_and_its_rerun_succeed_with_a_note(gcs, capsys):
    Retention(gcs)
    for _ in range(2):
        with beam.Pipeline(FnApiRunner()) as root:
            examples = root | beam.Create([{"n": 1}])
            examples | shardwright.WriteDataset("gs://bucket/out", "d", {"n": np.int64})
        assert "The bucket refuses to delete" in capsys.readouterr().err
    assert list(shardwright.open("gs://bucket/out/d/tfrecord/1.0.0")) == [{"n": 1}]


def test_only_an_equal_object_may_stand_for_a_refused_upload(bucket):
    path, data = f"{bucket.root}/large", bytes(9 << 20)
    storage.write(path, data)
    Retention(bucket)

    def stream(last):
        with retention.create(storage.get_filesystem(path), path) as out:
            out.write(data[:-1])
            out.write(last)

    stream(b"\0")
    with pytest.raises(PermissionError):
        stream(b"\1")
    with pytest.raises(PermissionError):
        storage.write(path, b"other")


def test_the_jobs_beside_a_build_succeed_too(gcs, tmp_path):
    photos = {f"{n % 2}/{n}.jpg": samples.jpeg(n, (400, 300)) for n in range(60)}
    gcs.put("in.tar.gz", samples.archive(tmp_path / "in.tar.gz", photos).read_bytes())
    Retention(gcs)
    cluster = Cluster(gcs)
    options = {"beam_runner": cluster, "beam_options": FLAGS, "layout": "classes"}
    path = samples.build("gs://bucket/in.tar.gz", "gs://bucket/out", **options).path
    assert cluster.jobs > 1
    assert verify.run(path, runner=Runner(FLAGS, cluster)).ok


@pytest.mark.parametrize("lost", [r"\.ledger", r"manifest\.json"])
def test_a_tfds_build_that_failed_in_its_commit_is_finished(lost, gcs, tmp_path):
    archive = samples.archive(tmp_path / "in.tar", {"a.txt": b"1"})

    def splits(self, manager):
        assert (manager.extract(archive) / "a.txt").read_bytes() == b"1"
        return {"train": iter(tfds_builders.numbered(range(5)))}

    def build():
        builder = tfds_builders.make(kind, tmp_path)
        return shardwright.build(builder, output_dir="gs://bucket/o", download_dir="gs://bucket/d")

    kind = tfds_builders.builder_class(tfds_builders.NUMBERED, splits)
    Retention(gcs)
    gcs.faults.append(Fault(rf"POST /upload.*1\.0\.0/{lost}", 400))
    with pytest.raises((BuildError, OSError), match="400"):
        build()
    assert len(shardwright.open(build().path)) == 5


def test_an_export_is_kept_and_never_replaced_unasked(gcs, source, tmp_path):
    dataset, policy = samples.build(source, tmp_path / "out").path, Retention(gcs)
    exported = gcs.contents(convert.run(dataset, "parquet", "gs://bucket/x").path)
    assert convert.run(dataset, "parquet", "gs://bucket/x").shards_written == 0
    policy.in_force = False
    with pytest.raises(BuildError, match="--overwrite") as raised:
        convert.run(dataset, "parquet", "gs://bucket/x", shard_size=4000)
    assert gcs.contents(str(raised.value).split()[0]) == exported
