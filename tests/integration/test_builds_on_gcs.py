import itertools
import json
import pathlib
import re
import threading

import pyarrow.csv
import pyarrow.parquet
import pytest

import shardwright
from shardwright import BuildError, storage
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from shardwright.pipelines.cli import main
from shardwright.storage import checksums
from tests.support import samples
from tests.support.cloud.gcs import Fault
from tests.support.samples import build, contents

OUT = "gs://bucket/out"
DATASET = f"{OUT}/image_folder/tfrecord/1.0.0"


@pytest.fixture
def source(gcs, pets):
    return gcs.put_folder(pets, "in")


@pytest.fixture
def clean(pets, tmp_path):
    def built(**options):
        build(pets, tmp_path, overwrite=True, **options)
        return contents(tmp_path)

    return built


def shard_uploads(gcs):
    return [name for name in gcs.uploaded if re.search(r"(0|dataset)/image_folder-", name)]


@pytest.mark.parametrize(("name", "compression"), samples.LAYOUTS[:3])
def test_gcs_gives_the_local_bytes_and_every_reader_reads_it(
    name, compression, gcs, source, clean, tmp_path, capsys
):
    options = {"config": name, "compression": compression, "num_shards": 3}
    path = build(source, OUT, **options).path
    assert gcs.contents(OUT) == clean(**options)
    remote, local = shardwright.open(path), shardwright.open(path.replace(OUT, str(tmp_path)))
    assert list(remote) == list(local)
    assert remote[41] == local[41]
    assert len(list(remote[5:30].to_tf())) == 25
    assert sum(len(batch["label"]) for batch in shardwright.ImageLoader(remote)) == 60
    for command in (["verify"], ["throughput", "--seconds=0.01"], ["throughput", "--beam"]):
        assert main([*command, path, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["path"] == path


def test_one_example_costs_one_ranged_request(gcs, source):
    dataset = shardwright.open(build(source, OUT).path)
    first = dataset[0]
    gcs.log.clear()
    assert dataset[30] != first
    # Not the look at the bucket, which Google's client takes in the background.
    (request,) = [line for line in gcs.log if "/b/bucket?" not in line]
    start, stop = re.search(r"bytes=(\d+)-(\d+)", request).groups()
    assert int(stop) - int(start) < 5000


def test_a_build_never_imports_tensorflow(gcs, source):
    arguments = ["build", "image_folder", source, "--data-dir", OUT]
    done = samples.run("python", "-X", "importtime", samples.BIN / "shardwright", *arguments)
    assert re.search(r"\| +apache_beam\.", done.stderr)
    assert not re.search(r"\| +tensorflow\b", done.stderr)


@pytest.mark.parametrize("requests", [1, 8])
def test_prefetch_is_parallel_and_bounded(requests, gcs, source, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_GCS_REQUESTS", str(requests))
    downloads, all_there = itertools.count(1), threading.Event()

    def hold_the_first_downloads(line):
        if re.match(r"GET /download.*\.jpg", line):
            if next(downloads) == requests:
                all_there.set()
            assert all_there.wait(300)

    gcs.hold, gcs.latency = hold_the_first_downloads, 0.01
    build(source, tmp_path, workers=1)
    # Google's client also looks the bucket up once, in the background.
    assert requests <= gcs.most_in_flight <= requests + 1


def test_passing_faults_change_nothing_and_no_shard_goes_up_twice(gcs, source, clean):
    patterns = [
        "^GET .*pageToken",
        "^GET /download.*in/train",
        "^POST .*00001-of",
        "^POST .*manifest",
        "^DELETE",
    ]
    gcs.faults += [Fault(p, s) for p, s in zip(patterns, [503, None, 429, None, 503], strict=True)]
    build(source, OUT, num_shards=3)
    assert not any(fault.times for fault in gcs.faults)
    assert gcs.contents(OUT) == clean(num_shards=3)
    assert len(shard_uploads(gcs)) == 6


def test_a_storage_failure_is_never_skipped_and_the_rerun_resumes(gcs, source, clean):
    gcs.faults.append(Fault("^GET /download.*in/train", 403, after=45))
    with pytest.raises(BuildError, match=r"gs://bucket/in/train/.*403"):
        build(source, OUT, num_shards=3, on_error="skip", workers=1)
    with pytest.raises(shardwright.DatasetError, match="no finished dataset"):
        shardwright.open(DATASET)
    assert build(source, OUT, num_shards=3, on_error="skip").shards_reused == 5
    assert gcs.contents(OUT) == clean(num_shards=3, on_error="skip")
    assert len(shard_uploads(gcs)) == 6


def test_a_rerun_downloads_no_image_and_notices_a_change(gcs, source):
    build(source, OUT)
    gcs.log.clear()
    assert build(source, OUT).shards_written == 0
    assert not [line for line in gcs.log if ".jpg" in line.split("?")[0] or line[:3] != "GET"]
    data = gcs.contents("in")["train/cat/0.jpg"]
    gcs.put("in/train/cat/0.jpg", data.replace(b"JFIF\0\1\1\0\0\1", b"JFIF\0\1\1\0\0\2"))
    with pytest.raises(BuildError, match="content has since changed"):
        build(source, OUT)


@pytest.mark.parametrize(
    "step", ["^POST .*features.json", "^POST .*manifest.json", "^DELETE .*receipts"]
)
def test_a_commit_that_was_cut_short_is_finished_by_a_rerun(step, gcs, source, clean):
    gcs.faults.append(Fault(step, 400))  # A deletion that gets 403 does not fail a build.
    with pytest.raises(OSError, match="injected"):
        build(source, OUT, num_shards=3)
    assert build(source, OUT, num_shards=3).shards_written == 0
    assert gcs.contents(OUT) == clean(num_shards=3)


@pytest.mark.parametrize("step", ["^POST .*rewriteTo", "^POST .*manifest.json/rewriteTo"])
def test_an_overwrite_that_was_cut_short_is_finished_by_a_rerun(step, gcs, source, clean):
    build(source, OUT, num_shards=2)
    gcs.faults.append(Fault(step, 403))
    with pytest.raises(PermissionError):
        build(source, OUT, num_shards=3, overwrite=True)
    assert len(shardwright.open(DATASET)) == 60
    assert build(source, OUT, num_shards=3).shards_written == 0
    assert gcs.contents(OUT) == clean(num_shards=3)


def test_a_failing_overwrite_keeps_the_old_dataset(gcs, source):
    build(source, OUT, num_shards=3)
    before = gcs.contents(DATASET)
    gcs.put("in/train/cat/0.jpg", b"not an image")
    with pytest.raises(BuildError, match="not an image"):
        build(source, OUT, num_shards=3, overwrite=True)
    assert gcs.contents(DATASET) == before


def test_shards_emptied_by_skipping_are_dropped(gcs):
    for number in range(4):
        gcs.put(f"in/a/{number}.jpg", samples.jpeg() if number else b"broken")
    build("gs://bucket/in", OUT, num_shards=4, on_error="skip")
    assert len([name for name in gcs.contents(DATASET) if name.endswith("-of-00003")]) == 3
    assert not [name for name in gcs.contents(OUT) if "-of-00004" in name]
    assert len(list(shardwright.open(DATASET))) == 3


def test_other_peoples_files_are_not_replaced_unasked(gcs, source):
    gcs.put("out/image_folder/tfrecord/1.0.0/theirs", b"precious")
    with pytest.raises(BuildError, match="not a Shardwright dataset"):
        build(source, OUT)
    assert gcs.contents(OUT) == {"image_folder/tfrecord/1.0.0/theirs": b"precious"}


def test_a_bucket_that_lists_no_checksums_builds_alike(gcs, source, clean):
    gcs.listed.remove("crc32c")  # As under a customer's encryption key.
    build(source, OUT)
    assert gcs.contents(OUT) == clean()
    for described in gcs.objects.values():
        described["crc32c"] = ""
    name, data = next(iter(gcs.contents(DATASET + "/index").items()))
    found = storage.get_filesystem(OUT).size_and_crc32c(f"{DATASET}/index/{name}")
    assert found == (len(data), checksums.crc32c(data))


@pytest.mark.parametrize("packing", ["loose", "a.tar", "a.zip", "a.tgz", "a.csv", "a.parquet"])
def test_objects_that_were_gzipped_on_upload_give_the_local_bytes(packing, gcs, tmp_path):
    folder, builder = tmp_path / "in", ImageFolder
    photos = {f"{n % 2}/{n}.jpg": samples.jpeg(n) for n in range(4)}
    folder.mkdir()
    if packing == "loose":
        samples.write_files(folder, photos)
    elif packing in ("a.csv", "a.parquet"):
        write = pyarrow.csv.write_csv if packing == "a.csv" else pyarrow.parquet.write_table
        write(pyarrow.table({"n": range(1000)}), folder / packing)
        builder = Table
    else:
        samples.archive(folder / packing, photos)
    for name, data in contents(folder).items():
        gcs.put_gzipped(f"in/{name}", data)
    build("gs://bucket/in", tmp_path / "remote", builder)
    build(folder, tmp_path / "local", builder)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert build("gs://bucket/in", tmp_path / "remote", builder).shards_written == 0


def test_a_dataset_that_was_gzipped_on_upload_reads_and_verifies(gcs, pets, tmp_path):
    local = build(pets, tmp_path).path
    for name, data in contents(pathlib.Path(local)).items():
        gcs.put_gzipped(f"copy/{name}", data)
    assert list(shardwright.open("gs://bucket/copy")) == list(shardwright.open(local))
    assert main(["verify", "gs://bucket/copy"]) == 0


def test_an_object_whose_gzip_encoding_is_damaged_is_named(gcs, source):
    gcs.objects["in/train/cat/0.jpg"]["contentEncoding"] = "gzip"
    with pytest.raises(BuildError, match=r"cat/0\.jpg: it has Content-Encoding: gzip, but .*dama"):
        build(source, OUT)
