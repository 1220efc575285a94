"""test_storage.py holds S3 to the protocol. These tests run whole builds and readers on it."""

import json

import pytest

import shardwright
from shardwright import BuildError, dali, storage
from shardwright.builders.image_folder import ImageFolder
from shardwright.formats.file_sets import list_files
from shardwright.pipelines.cli import main
from shardwright.storage.base import list_all
from shardwright.storage.input_file import InputFile
from tests.support import samples, tfds_builders
from tests.support.cloud.gcs import Fault
from tests.support.samples import build, contents

SOURCE, OUT = "s3://bucket/in", "s3://bucket/out"


@pytest.fixture
def photos(any_s3, tmp_path):
    folder = samples.image_folder(tmp_path / "photos", train=3, test=1)
    for name, data in contents(folder).items():
        any_s3.put(f"in/{name}", data)
    return folder


@pytest.fixture
def clean(photos, tmp_path):
    def built(**options):
        build(photos, tmp_path / "local", **options)
        return contents(tmp_path / "local")

    return built


def stored():
    names = list_all(storage.get_filesystem(OUT), OUT)
    return {name: storage.read(f"{OUT}/{name}") for name in names}


def test_s3_gives_the_local_bytes_and_every_reader_reads_it(clean, tmp_path, capsys):
    path = build(SOURCE, OUT, config="avro").path
    assert stored() == clean(config="avro")
    remote, local = shardwright.open(path), shardwright.open(path.replace(OUT, f"{tmp_path}/local"))
    assert (list(remote), remote[4]) == (list(local), local[4])
    assert len(list(remote[2:7].to_tf())) == 5
    assert sum(len(batch["label"]) for batch in shardwright.ImageLoader(remote)) == 9
    assert list(remote.to_torch()) == list(local.to_torch())
    assert next(iter(remote.batches(9)))["label"].tolist() == [each["label"] for each in local]
    batches = shardwright.make_avro_record_dataset(
        f"{path}/*-train.avro-*", batch_size=3, num_epochs=1
    )
    assert len(list(batches)) == 3
    for command in (["verify"], ["inspect"], ["throughput", "--seconds=0.01"]):
        assert main([*command, path, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["path"] == path
    assert build(SOURCE, OUT, config="avro").shards_written == 0


def test_the_readers_of_tfds_and_dali_say_that_they_cannot_read_s3(photos):
    path = build(SOURCE, OUT).path
    with pytest.raises(shardwright.UsageError, match=r"use shardwright\.open"):
        ImageFolder(data_dir=OUT).as_dataset(split="train")
    with pytest.raises(shardwright.UsageError, match="DALI"):
        dali.tfrecord_arguments(path)


def test_a_failed_build_resumes_and_an_overwrite_that_was_cut_short_is_finished(any_s3, clean):
    any_s3.faults.append(Fault("^PUT .*manifest.json", 403))
    with pytest.raises(PermissionError):
        build(SOURCE, OUT)
    with pytest.raises(shardwright.DatasetError, match="no finished dataset"):
        shardwright.open(f"{OUT}/image_folder/tfrecord/1.0.0")
    resumed = build(SOURCE, OUT)
    assert resumed.shards_written == 0
    any_s3.faults.append(Fault(r"^PUT .*1\.0\.0/image_folder-train", 403))
    with pytest.raises(PermissionError):
        build(SOURCE, OUT, num_shards=3, overwrite=True)
    assert len(shardwright.open(resumed.path)) == 9
    assert build(SOURCE, OUT, num_shards=3).shards_written == 0
    assert stored() == clean(num_shards=3)


def test_a_stock_builder_writes_to_s3_but_cannot_read_it(any_s3, tmp_path):
    def splits(self, dl_manager):
        return {"train": tfds_builders.numbered("abc")}

    kind = tfds_builders.builder_class(
        tfds_builders.NUMBERED, splits, shardwright.GeneratorBasedBuilder
    )
    builder = kind(data_dir=tmp_path)
    assert shardwright.build(builder, output_dir=OUT).path == f"{OUT}/{kind.name}/1.0.0"
    shardwright.build(builder)
    assert stored() == contents(tmp_path)
    with pytest.raises(shardwright.UsageError, match="which cannot open s3://bucket/in"):
        shardwright.build(builder, SOURCE)
    with pytest.raises(shardwright.UsageError, match="as output_dir"):
        kind(data_dir=OUT)


def test_a_rerun_downloads_no_source_and_notices_a_change(photos, any_s3, tmp_path, monkeypatch):
    def downloads_of_a_rerun():
        any_s3.log.clear()
        assert build(SOURCE, OUT).shards_written == 0
        return sum(line.startswith("GET /bucket/in/") for line in any_s3.log)

    build(SOURCE, OUT)
    assert downloads_of_a_rerun() == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert (downloads_of_a_rerun(), downloads_of_a_rerun()) == (12, 0)
    name, data = next(iter(contents(photos).items()))
    any_s3.put(f"in/{name}", data[::-1])
    with pytest.raises(BuildError, match="content has since changed"):
        build(SOURCE, OUT)


def test_an_object_that_is_replaced_after_the_listing_is_noticed(bucket):
    bucket.put("in/a", b"old")
    tree = list_files(f"{bucket.root}/in")
    bucket.put("in/a", b"new")
    with pytest.raises(BuildError, match="in/a changed during the build"):
        InputFile(tree.root, tree.files[0]).read()
