"""Every reader and job works on a dataset that stock TFDS built, in TFRecord or ArrayRecord."""

import json
import pickle

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

import shardwright
from shardwright import DatasetError
from shardwright.formats import riegeli
from shardwright.formats.tfrecord import discovery
from shardwright.pipelines import cli, convert, statistics, verify
from shardwright.readers.opening import open_view
from shardwright.storage.cache import Cache
from tests.support import stock_datasets
from tests.support.stock_datasets import EXAMPLES, copy_of, in_order


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def stock(request, tmp_path_factory):
    return stock_datasets.build(tmp_path_factory.mktemp("stock"), request.param)


def test_every_reader_gives_its_examples(stock, capsys):
    dataset = shardwright.open(stock)
    rows = list(dataset)
    assert in_order(rows) == EXAMPLES
    assert (
        [dataset[n] for n in range(len(rows))] == list(pickle.loads(pickle.dumps(dataset))) == rows
    )
    numbers = [row["number"] for row in rows]
    assert [n for batch in dataset.batches(5) for n in batch["number"].tolist()] == numbers
    assert [int(each["number"]) for each in dataset.to_tf()] == numbers
    (batch,) = shardwright.ImageLoader(dataset, len(rows), size=8, shuffle=False)
    assert (batch["number"].tolist(), batch["image"].shape) == (numbers, (len(rows), 8, 8, 3))
    assert statistics.run(stock).splits["train"]["examples"] == len(rows)
    capsys.readouterr()
    assert cli.main(["throughput", stock, "--seconds=0.05", "--json"]) == 0
    assert "decode" in json.loads(capsys.readouterr().out)["stages"]
    assert (verify.run(stock).problems, verify.run(stock).examples) == ([], len(rows) + 2)


def test_each_config_is_converted_to_a_folder_of_its_own(stock, tmp_path):
    other = stock_datasets.build(tmp_path / "other", config="large")
    paths = [convert.run(each, "avro", str(tmp_path)).path for each in (stock, other)]
    assert paths == [str(tmp_path / f"avro/pictures/{name}/1.0.0") for name in ("small", "large")]
    back = convert.run(paths[0], "tfrecord", str(tmp_path)).path
    assert back == str(tmp_path / "pictures/small/1.0.0")
    assert tfds.builder_from_directory(back).info.full_name == "pictures/small/1.0.0"
    assert list(shardwright.open(back, "all")) == list(shardwright.open(stock, "all"))
    exported = convert.run(stock, "parquet", str(tmp_path)).path
    assert exported == str(tmp_path / "parquet/pictures/small/1.0.0")


def test_our_build_of_it_has_the_same_count_of_bytes(stock, tmp_path):
    theirs = tfds.builder_from_directory(stock).info
    builder = stock_datasets.Pictures(data_dir=str(tmp_path))
    ours = shardwright.build(builder, format=theirs.file_format.value, progress=False).path
    splits = tfds.builder_from_directory(ours).info.splits
    assert splits["train"].num_bytes == theirs.splits["train"].num_bytes


def test_damage_is_named_and_spares_the_other_splits(stock, tmp_path):
    path = copy_of(stock, tmp_path)
    first, second = sorted(path.glob("*-train.*-of-00002"))
    data = bytearray(first.read_bytes())
    data[300] ^= 1
    first.write_bytes(data)
    second.unlink()
    assert len(list(shardwright.open(path, "test"))) == 2
    with pytest.raises(DatasetError, match=first.name):
        list(shardwright.open(path, "train[:50%]"))
    damaged, missing = verify.run(str(path)).problems
    assert (first.name in damaged, missing) == (True, f"{second}: missing")


def test_the_indexes_are_made_once_for_a_cache(stock, tmp_path, monkeypatch):
    path = copy_of(stock, tmp_path)
    cache = Cache(str(tmp_path / "cache"), None)
    rows = list(open_view(path, cache=cache))
    monkeypatch.delattr(discovery, "scan_file")
    monkeypatch.delattr(riegeli, "checked_blocks")
    assert list(open_view(path, cache=cache)) == rows
    monkeypatch.undo()
    shard = min(path.glob("*-train.*-of-00002"))
    shard.write_bytes(next(path.glob("*-test.*-00000-of-*")).read_bytes())
    with pytest.raises(DatasetError, match="records, not"):
        open_view(path, cache=cache)


def test_a_dataset_of_an_old_tfds_keeps_its_classes_and_its_config(stock, tmp_path):
    path = copy_of(stock, tmp_path)
    (path / "features.json").unlink()
    info = json.loads((path / "dataset_info.json").read_text())
    for key in ("moduleName", "configName"):
        del info[key]
    for split in info["splits"]:
        split["numShards"] = str(len(split["shardLengths"]))
        del split["filepathTemplate"]
    (path / "dataset_info.json").write_text(json.dumps(info))
    dataset = shardwright.open(path)
    assert (in_order(dataset), dataset.features["label"].names) == (EXAMPLES, ["a", "b"])
    assert verify.run(str(path)).problems == []
    converted = convert.run(str(path), "tfrecord", str(tmp_path / "out")).path
    assert tfds.builder_from_directory(converted).info.full_name == "pictures/small/1.0.0"


def test_a_dataset_without_the_lengths_of_its_shards_is_not_called_damaged(stock, tmp_path):
    path = copy_of(stock, tmp_path)
    info = {"name": "pictures", "splits": [{"name": "train", "numShards": "2"}]}
    (path / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(DatasetError, match=r"did not record the lengths.*a list of the files"):
        shardwright.open(path)


def test_a_template_cannot_name_a_file_outside_the_folder(stock, tmp_path):
    info = copy_of(stock, tmp_path) / "dataset_info.json"
    info.write_text(info.read_text().replace("{DATASET}", "../{DATASET}"))
    with pytest.raises(DatasetError, match="not a shard in its folder"):
        shardwright.open(info.parent)


@pytest.mark.parametrize("codec", ["uncompressed", "zstd", "brotli", "snappy"])
@pytest.mark.parametrize("group_size", [1, 500])
def test_the_chunks_hold_the_records_that_the_library_wrote(codec, group_size, tmp_path):
    random = np.random.default_rng(group_size)
    sizes = [*random.integers(0, 3000, 200), 200_000, *[0] * 1200, *random.integers(0, 99, 200)]
    written = [random.bytes(size) for size in sizes]
    writer = ArrayRecordWriter(str(tmp_path / "file"), f"group_size:{group_size},{codec}")
    for record in written:
        writer.write(record)
    writer.close()
    with open(tmp_path / "file", "rb") as file:
        blocks = riegeli.checked_blocks(file)
    data = (tmp_path / "file").read_bytes()
    chunks = (riegeli.records(data[at : at + size], at) for at, size, _, _ in blocks)
    assert [record for chunk in chunks for record in chunk] == written
