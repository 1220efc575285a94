"""`shardwright adopt` adds our files to a stock dataset, and changes none of TFDS's."""

import json
import os
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright import BuildError, DatasetError, storage
from shardwright.engine.options import BuildOptions
from shardwright.formats import manifest
from shardwright.pipelines import adopt, cli, convert, statistics, verify
from shardwright.writer.adoption import AdoptionJob
from tests.support import samples, stock_datasets
from tests.support.stock_datasets import copy_of
from tests.support.tfds_builders import F, builder_class, by_stock_tfds


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def stock(request, tmp_path_factory):
    return stock_datasets.build(tmp_path_factory.mktemp("stock"), request.param)


def test_it_adds_a_manifest_indexes_and_statistics(stock, tmp_path, capsys):
    path = copy_of(stock, tmp_path)
    before, expected = samples.contents(path), statistics.run(stock).to_dict()
    capsys.readouterr()
    assert cli.main(["adopt", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["examples"] == 12
    after = samples.contents(path)
    assert {name: after[name] for name in before} == before
    assert {name.partition("/")[0] for name in after.keys() - before} == {"index", "manifest.json"}
    assert os.listdir(path.parent) == ["1.0.0"]
    assert verify.run(str(path)).problems == []
    assert list(shardwright.open(path, "all")) == list(shardwright.open(stock, "all"))
    assert statistics.run(str(path)).to_dict() == {**expected, "path": str(path)}
    assert manifest.load(str(path)).statistics["splits"].keys() == {"train", "test"}
    assert tfds.builder_from_directory(path).info.splits["train"].num_examples == 12
    converted = convert.run(str(path), "tfrecord", str(tmp_path / "out")).path
    assert list(shardwright.open(converted)) == list(shardwright.open(stock))
    assert "already has a manifest" in adopt.run(str(path)).notes[0]
    adopt.run(str(path), options=BuildOptions(overwrite=True, progress=False))
    assert samples.contents(path) == after
    with pytest.raises(BuildError, match="built by stock TFDS"):
        shardwright.build(stock_datasets.Pictures(data_dir=str(tmp_path), config="small"))


@pytest.mark.parametrize(
    ("stock", "damage"),
    [
        ("tfrecord", "flip"),
        ("tfrecord", "remove"),
        ("array_record", "flip"),
        ("array_record", "cut"),
    ],
    indirect=["stock"],
)
def test_a_damaged_dataset_is_left_as_it_is(damage, stock, tmp_path):
    path = copy_of(stock, tmp_path)
    shard = max(path.glob("*-train.*-of-00002"))
    data = shard.read_bytes()
    shard.unlink()
    if damage != "remove":
        shard.write_bytes(data[:300] + (bytes([data[300] ^ 1]) + data[301:]) * (damage == "flip"))
    before = samples.contents(path)
    with pytest.raises(BuildError, match=shard.name):
        adopt.run(str(path))
    assert samples.contents(path) == before
    shard.write_bytes(data)
    adopt.run(str(path))
    assert verify.run(str(path)).problems == []


@pytest.mark.parametrize("stock", ["tfrecord"], indirect=True)
def test_an_interrupted_commit_shows_nothing_and_is_resumed(stock, tmp_path, monkeypatch):
    path, write = copy_of(stock, tmp_path), storage.write

    def failing(target, data):
        if target.endswith(manifest.FILE_NAME):
            raise OSError("the disk is full")
        write(target, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", failing)
        with pytest.raises((BuildError, OSError), match="the disk is full"):
            adopt.run(str(path))
    assert list(shardwright.open(path)) == list(shardwright.open(stock))
    monkeypatch.delattr(AdoptionJob, "write")  # No shard is read again.
    adopt.run(str(path))
    assert verify.run(str(path)).problems == []


@pytest.mark.parametrize("stock", ["tfrecord"], indirect=True)
def test_processes_give_the_same_files_and_errors(stock, tmp_path, monkeypatch):
    on_threads, path = (
        adopt.run(copy_of(stock, tmp_path / "threads")).path,
        copy_of(stock, tmp_path),
    )
    monkeypatch.setattr("shardwright.engine.adopt._MIN_SIZE_FOR_PROCESSES", 0)
    options = BuildOptions(workers=2, progress=False)
    shard = max(path.glob("*-train.*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-9] + bytes(9))
    with pytest.raises(BuildError, match=rf"{shard.name}, record \d+: a record fails its checksum"):
        adopt.run(str(path), options=options)
    shard.write_bytes(data)
    assert samples.contents(adopt.run(str(path), options=options).path) == samples.contents(
        on_threads
    )


@pytest.mark.parametrize("stock", ["tfrecord"], indirect=True)
def test_a_later_change_by_tfds_is_an_error_until_it_is_adopted_again(stock, tmp_path, capsys):
    path = copy_of(stock, tmp_path)
    assert cli.main(["adopt", str(path)]) == 0
    assert "Checking 100%" in capsys.readouterr().err
    info = json.loads((path / "dataset_info.json").read_text())
    info["splits"].append({**info["splits"][-1], "name": "extra"})
    for shard in path.glob(f"*-{info['splits'][-2]['name']}.*"):
        shutil.copy(shard, path / f"pictures-extra{shard.suffix}")
    changes = {
        "label.labels.txt": "cat\ndog\n",
        "features.json": (path / "features.json").read_text().replace("int64", "int32"),
        "dataset_info.json": json.dumps(info),
    }
    for name, text in changes.items():
        original = (path / name).read_text()
        (path / name).write_text(text)
        for job in (shardwright.open, statistics.run, adopt.run):
            with pytest.raises((DatasetError, BuildError), match="changed since it was adopted"):
                job(str(path))
        assert len(verify.run(str(path)).problems) == 1
        (path / name).write_text(original)
    (path / "dataset_info.json").write_text(changes["dataset_info.json"])
    adopt.run(str(path), options=BuildOptions(overwrite=True, progress=False))
    assert len(shardwright.open(path, "extra"))


def test_the_lengths_of_episodes_are_recorded(tmp_path, capsys):
    episodes = [{"steps": [{"reward": 1.0}] * length} for length in (3, 0, 5)]
    features = {"steps": F.Dataset({"reward": np.float32})}
    kind = builder_class(features, lambda self, dl_manager: {"train": enumerate(episodes)})
    path = adopt.run(by_stock_tfds(kind, tmp_path).data_dir).path
    (shard,) = manifest.load(path).shards
    assert shard.steps.split() == [str(len(each["steps"])) for each in shardwright.open(path)]
    assert cli.main(["verify", path]) == 0
    assert "Verified 1 shard with 3 examples." in capsys.readouterr().out


def test_a_text_that_is_not_utf8_becomes_bytes(tmp_path):
    rows = [{"odd": b"caf\xe9" * number, "plain": "a"} for number in range(3)]
    features = {"odd": F.Text(), "plain": F.Text()}
    kind = builder_class(features, lambda self, dl_manager: {"train": enumerate(rows)})
    path = by_stock_tfds(kind, tmp_path).data_dir
    with pytest.raises(DatasetError, match="'odd' is not UTF-8 text"):
        list(shardwright.open(path))
    adopt.run(path)
    assert sorted(shardwright.open(path), key=lambda row: row["odd"]) == rows
    assert statistics.run(path).features == {"odd": "bytes", "plain": "text"}


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(DatasetError, match="no dataset that stock TFDS has finished"):
        adopt.run(str(tmp_path))


def downloads(gcs):
    return sum(
        "-of-" in line and "alt=media" in line and ".unfinished" not in line for line in gcs.log
    )


@pytest.mark.parametrize("stock", ["tfrecord"], indirect=True)
def test_in_a_bucket_each_shard_is_downloaded_in_a_few_reads(stock, gcs):
    gcs.put_folder(stock, "pictures/small/1.0.0")
    path = adopt.run("gs://bucket/pictures/small/1.0.0").path
    assert 4 <= downloads(gcs) <= 6 * 4
    assert verify.run(path).problems == []
    assert list(shardwright.open(path)) == list(shardwright.open(stock))


def test_a_read_only_bucket_is_indexed_once_into_the_cache(stock, gcs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gcs.put_folder(stock, "public/1.0.0")
    gcs.refusal = lambda method, headers: None if method == "GET" else 403
    result = adopt.run("gs://bucket/public/1.0.0")
    assert (result.committed, str(tmp_path) in result.notes[-1]) == (False, True)
    gcs.log.clear()
    dataset = shardwright.open(result.path)
    assert downloads(gcs) == 0
    assert dataset[3] == shardwright.open(stock)[3]
    assert downloads(gcs) == 1
