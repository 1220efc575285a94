"""Updates in buckets, and on clusters."""

import re

import pytest

from shardwright import BuildError, storage
from shardwright.pipelines import verify
from shardwright.storage import scanning
from tests.support import keyed_updates, samples
from tests.support.cloud.cluster import FLAGS, Cluster
from tests.support.cloud.flags import IMAGE
from tests.support.cloud.gcs import Fault
from tests.support.folders import contents, put
from tests.support.source_updates import assert_like_fresh, build, counts, described, photo

PHOTOS = {f"{'cat' if n % 2 else 'dog'}/{n}.jpg": photo(n) for n in range(12)}


def change(source):
    put(source, {"ant/new.jpg": photo(50), "dog/0.jpg": photo(51)})
    storage.get_filesystem(source).remove(f"{source}/cat/1.jpg")


@pytest.mark.slow
def test_a_source_and_keys_are_updated_on_s3(s3, tmp_path):
    source, out = "s3://bucket/in", "s3://bucket/out"
    put(source, PHOTOS)
    first = build("image_folder", source, out, num_shards=4).path
    before = contents(first)
    change(source)
    s3.log.clear()
    result = build("image_folder", source, out, num_shards=4, update=True, version="1.1.0")
    read = set(re.findall(r"GET /bucket/in/([\w/.]+)", " ".join(s3.log)))
    assert (result.changes, read) == (counts(1, 1, 1), {"ant/new.jpg", "dog/0.jpg"})
    assert contents(first) == before
    in_place = build("image_folder", source, out, num_shards=4, update=True, version="1.0.0")
    assert described(in_place.path) == described(result.path)
    storage.get_filesystem(first).remove_tree(first)
    assert_like_fresh(result, "image_folder", source, tmp_path, num_shards=4)

    keyed_updates.write(out, keyed_updates.rows(range(4)))
    path = keyed_updates.write(out, keyed_updates.rows(range(2, 6)), update=True, version="1.1.0")
    assert sorted(keyed_updates.numbers_in(path)) == list(range(6))
    assert verify.run(path).ok


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.slow
def test_an_update_on_dataflow_gives_the_local_bytes(has_ledger, dataflow, gcs, tmp_path):
    source, outs = "gs://bucket/in", {"gs://bucket/out": [*dataflow.flags, IMAGE], tmp_path: None}
    put(source, PHOTOS)
    for out in outs:
        ledger = build("image_folder", source, out, num_shards=4).path + "/.ledger"
        if not has_ledger:
            storage.get_filesystem(ledger).remove(ledger)
    change(source)
    remote, local = (
        build("image_folder", source, out, num_shards=4, update=True, beam_options=flags)
        for out, flags in outs.items()
    )
    assert remote.changes == local.changes
    assert local.changes == (counts(1, 1, 1) if has_ledger else counts(changed=len(PHOTOS)))
    assert contents(remote.path) == contents(local.path)
    assert len(dataflow.jobs) == 1
    assert not [name for name in gcs.objects if ".shardwright-" in name]


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.slow
def test_on_a_cluster_the_launcher_of_an_update_reads_no_payload(has_ledger, gcs, tmp_path):
    source, out = "gs://bucket/in", "gs://bucket/out"
    files = {f"cat/{n}.jpg": photo(n) + bytes(200_000) for n in range(9)}

    def upload():
        samples.archive(tmp_path / "a.tar", files)
        put(source, {"a.tar": (tmp_path / "a.tar").read_bytes()})

    upload()
    ledger = build("image_folder", source, out, num_shards=3).path + "/.ledger"
    if not has_ledger:
        storage.get_filesystem(ledger).remove(ledger)
    files["cat/0.jpg"] = photo(50)
    upload()
    cluster, gcs.downloaded = Cluster(gcs), 0
    how = {"update": True, "beam_runner": cluster, "beam_options": FLAGS}
    result = build("image_folder", source, out, num_shards=3, **how)
    assert result.changes == counts(changed=1 if has_ledger else 9)
    assert gcs.downloaded - cluster.downloaded < 100_000 < cluster.downloaded
    assert_like_fresh(result, "image_folder", source, tmp_path, num_shards=3)


def test_a_dry_run_does_not_take_an_interrupted_commit_for_no_dataset(gcs, tmp_path):
    source = samples.write_files(tmp_path / "in", {"a.txt": b"a\n"})
    build("text", source, "gs://bucket/out")
    (source / "b.txt").write_text("b\n")
    gcs.faults.append(Fault(r"^POST .*rewriteTo.*1\.0\.0(/|%2F)manifest", 403))
    with pytest.raises(PermissionError, match="injected"):
        build("text", source, "gs://bucket/out", update=True)
    with pytest.raises(BuildError, match="was interrupted"):
        build("text", source, "gs://bucket/out", update=True, dry_run=True)


def test_a_new_version_scans_only_the_new_table_and_its_neighbours(gcs, monkeypatch):
    monkeypatch.setattr(scanning, "_BATCH_SIZE", 30_000)
    source, out = "gs://bucket/in", "gs://bucket/out"
    put(source, {f"{n}.txt": b"%010000d\n" % n for n in range(1, 31)})
    build("text", source, out)
    put(source, {"0.txt": b"new" * 4000})
    gcs.log.clear()
    result = build("text", source, out, update=True, version="1.1.0")
    read = set(re.findall(r"(\d+)\.txt", " ".join(gcs.log)))
    assert result.changes == counts(added=1)
    assert "0" in read
    assert len(read) < 10
