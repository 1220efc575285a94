import json
import pathlib
import shutil

import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.storage import checksums
from shardwright.storage.local import LocalStorage
from tests.support import samples
from tests.support.samples import build, contents


def test_every_image_is_stored_once_with_its_bytes_and_label(any_dataset, pets):
    for split in ("train", "test"):
        dataset = shardwright.open(any_dataset, split)
        assert dataset.class_names == samples.CLASSES
        wanted = {name: data for name, data in contents(pets).items() if name.startswith(split)}
        assert len(dataset) == len(wanted)
        assert {each["filename"]: each["image"] for each in dataset} == wanted
        assert all(samples.CLASSES[e["label"]] == e["filename"].split("/")[1] for e in dataset)


def test_the_manifest_describes_the_files_and_nothing_else_is_left(any_dataset):
    files = contents(any_dataset)
    manifest = json.loads(files.pop("manifest.json"))
    assert manifest["format_version"] == 1
    for shard in (shard for split in manifest["splits"].values() for shard in split["shards"]):
        for file in filter(None, (shard, shard["index"])):
            data = files.pop(file["name"])
            assert (file["size"], file["crc32c"]) == (len(data), f"{checksums.crc32c(data):08x}")
        assert (shard["index"] is None) == (manifest["settings"]["compression"] == "gzip")
    assert sorted(files) == [".ledger", "dataset_info.json", "features.json", "label.labels.txt"]
    assert [path.name for path in pathlib.Path(any_dataset).parent.iterdir()] == ["1.0.0"]


@pytest.mark.parametrize(("name", "compression"), samples.LAYOUTS)
def test_workers_and_listing_order_change_no_byte(name, compression, pets, tmp_path, monkeypatch):
    options = {"config": name, "compression": compression, "num_shards": 4}
    build(pets, tmp_path / "one", workers=1, **options)
    walk = LocalStorage.walk
    monkeypatch.setattr(LocalStorage, "walk", lambda *a, **k: reversed(list(walk(*a, **k))))
    build(shutil.copytree(pets, tmp_path / "copy"), tmp_path / "many", workers=7, **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "many")


def test_shards_are_even_mixed_and_within_their_size(pets, tmp_path):
    result = build(pets, tmp_path, shard_size="30KB")
    sizes = [path.stat().st_size for path in samples.shard_paths(result.path)]
    assert len(sizes) > 3
    assert 0.75 * max(sizes) < min(sizes) <= max(sizes) <= 30 * 1024
    for number in range(len(sizes)):
        shard = shardwright.open(result.path, f"train[{number}shard]")
        assert {each["label"] for each in shard} == {0, 1, 2}


@pytest.fixture
def flawed(tmp_path):
    root = samples.image_folder(tmp_path / "in", train=4)
    return samples.write_files(root, {"train/cat/7.jpg": samples.jpeg()[:-300]})


def test_a_broken_image_is_named_and_no_dataset_appears(flawed, tmp_path):
    with pytest.raises(BuildError, match=r"in/train/cat/7\.jpg: truncated JPEG"):
        build(flawed, tmp_path / "out", num_shards=3)
    assert not (tmp_path / "out/image_folder/tfrecord/1.0.0").exists()


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_skipping_records_the_image_and_leaves_no_empty_shard(name, flawed, tmp_path):
    result = build(flawed, tmp_path / "out", config=name, on_error="skip", num_shards=13)
    assert result.skipped == (("train/cat/7.jpg", "truncated JPEG"),)
    manifest = json.loads(contents(result.path)["manifest.json"])
    assert manifest["skipped"] == [{"source": "train/cat/7.jpg", "reason": "truncated JPEG"}]
    names = [path.name[-14:] for path in samples.shard_paths(result.path)]
    assert names == [f"{number:05}-of-00012" for number in range(12)]
    assert len(list(shardwright.open(result.path))) == 12
    assert build(flawed, tmp_path / "out", config=name, on_error="skip", num_shards=13).skipped


def test_a_split_with_nothing_left_is_named(tmp_path):
    root = samples.write_files(
        tmp_path / "in", {"train/a/1.jpg": samples.jpeg(), "test/a/2.jpg": b""}
    )
    with pytest.raises(BuildError, match=r"Split test is empty.*test/a/2\.jpg: empty file"):
        build(root, tmp_path / "out", on_error="skip")


def test_awkward_characters_in_any_path_are_literal(tmp_path):
    names = ["chat [noir]/é *.jpg", "b?/train.png", "b?/{1}.JPG"]
    result = build(samples.write_files(tmp_path / "in [1] *", names), tmp_path / "out [é] *")
    assert sorted(each["filename"] for each in shardwright.open(result.path)) == sorted(names)


def test_a_source_inside_the_dataset_is_refused(tmp_path):
    root = samples.write_files(tmp_path / "image_folder/tfrecord/1.0.0/in", ["a/1.jpg"])
    with pytest.raises(UsageError, match="inside the dataset"):
        build(root, tmp_path, overwrite=True)
    assert (root / "a/1.jpg").exists()


def test_real_photos_keep_their_bytes(shared_data, tmp_path):
    photos = shared_data / "imagenet"
    result = build(photos, tmp_path, label_pattern=r"^(n\d+)_", num_shards=4)
    dataset = shardwright.open(result.path)
    assert {each["filename"]: each["image"] for each in dataset} == contents(photos)
    assert all(each["filename"].startswith(dataset.class_names[each["label"]]) for each in dataset)
    assert sum(len(batch["label"]) for batch in shardwright.ImageLoader(dataset)) == 400
