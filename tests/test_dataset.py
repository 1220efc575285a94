import json
import multiprocessing
import pathlib
import pickle
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.pipelines import verify
from shardwright.readers import view
from tests.support import samples


def test_positions_and_slices_match_a_list(any_dataset):
    dataset = shardwright.open(any_dataset)
    examples = list(dataset)
    assert [dataset[np.int64(n)] for n in range(-60, 60)] == examples * 2
    for part in (slice(15, 45), slice(None, None, -7), slice(50, 99), slice(9, 3)):
        assert list(dataset[part]) == examples[part]
        assert list(dataset[part][1:]) == examples[part][1:]
    with pytest.raises(IndexError):
        dataset[60]


def test_split_expressions(any_dataset):
    train, test = (list(shardwright.open(any_dataset, name)) for name in ("train", "test"))
    assert list(shardwright.open(any_dataset, "train[:10%]")) == train[:6]
    assert list(shardwright.open(any_dataset, "train[-25:]+test[2:5]")) == train[-25:] + test[2:5]
    assert list(shardwright.open(any_dataset, "train[:0]")) == []
    assert list(shardwright.open(any_dataset, "all")) == test + train
    for wrong in ("validation", "train[:61]", "train[x]"):
        with pytest.raises(UsageError, match="Cannot select"):
            shardwright.open(any_dataset, wrong)


def test_decoding_gives_pillows_pixels(any_dataset):
    stored, decoded = shardwright.open(any_dataset), shardwright.open(any_dataset, decode=True)
    for plain, example in zip(stored[:5], decoded[:5], strict=True):
        np.testing.assert_array_equal(example["image"], samples.pixels(plain["image"]))
    assert decoded[0]["image"].flags.writeable


@pytest.mark.parametrize(
    "part", [slice(None), slice(15, 45), slice(None, None, 9), slice(0)], ids=str
)
def test_to_tf_gives_the_same_examples(any_dataset, part):
    dataset = shardwright.open(any_dataset)[part]
    pipeline = dataset.to_tf()
    assert pipeline.cardinality() == len(dataset)
    found = [{**e, "filename": e["filename"].decode()} for e in pipeline.as_numpy_iterator()]
    assert found == list(dataset)


def test_to_tf_decodes_alike(any_dataset):
    dataset = shardwright.open(any_dataset, "test", decode=True)
    assert dataset.to_tf().element_spec["image"].shape.as_list() == [None, None, 3]
    for ours, theirs in zip(dataset, dataset.to_tf().as_numpy_iterator(), strict=True):
        np.testing.assert_array_equal(ours["image"], theirs["image"])


def test_it_pickles_after_a_read(any_dataset):
    dataset = shardwright.open(any_dataset)[10:]
    assert dataset[0] == pickle.loads(pickle.dumps(dataset))[0]


def test_it_reads_in_other_processes(pets, tmp_path):
    dataset = shardwright.open(samples.build(pets, tmp_path).path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(dataset.__getitem__, [3, 59]) == [dataset[3], dataset[59]]


def test_reading_imports_neither_tensorflow_nor_beam(any_dataset):
    program = (
        "import sys, shardwright; d = shardwright.open(sys.argv[1], 'train[:50%]', decode=True);"
        "list(d), list(shardwright.ImageLoader(d));"
        "print(sorted({'tensorflow', 'apache_beam'} & set(sys.modules)))"
    )
    assert samples.run("python", "-c", program, any_dataset).stdout == "[]\n"


def test_few_files_stay_open_and_none_after_closing(pets, tmp_path, monkeypatch):
    def open_shards():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    monkeypatch.setattr(view, "_MAX_OPEN_FILES", 4)
    with shardwright.open(samples.build(pets, tmp_path, num_shards=20).path) as dataset:
        assert list(dataset) == list(dataset)
        assert open_shards() == 4
    assert open_shards() == 0


def test_the_limit_on_open_shards_is_for_the_process(pets, tmp_path):
    path = samples.build(pets, tmp_path, num_shards=60).path
    script = (
        "import resource, shardwright, sys\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "datasets = [shardwright.open(sys.argv[1]) for _ in range(6)]\n"
        "print([len(list(dataset)) for dataset in datasets])"
    )
    # It runs in a new process, since earlier tests may hold descriptors in this one.
    command = [sys.executable, "-c", script, path]
    assert json.loads(subprocess.check_output(command)) == [60] * 6


def flip_a_byte(shard):
    data = bytearray(shard.read_bytes())
    data[min(len(data) // 2, 5000)] ^= 1
    shard.write_bytes(data)


def swap_indexes(shard):
    if not (shard.parent / "index").exists():
        pytest.skip("gzip has no index")
    first, second = sorted((shard.parent / "index").glob("*-train.*"))[1:]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def cut(shard):
    shard.write_bytes(shard.read_bytes()[:-100])


@pytest.mark.parametrize("harm", [flip_a_byte, swap_indexes, cut, pathlib.Path.unlink])
def test_readers_and_verify_name_a_damaged_shard(harm, any_dataset, tmp_path):
    path = shutil.copytree(any_dataset, tmp_path / "copy")
    assert verify.run(path).ok
    shard = samples.shard_paths(path)[1]
    harm(shard)
    for read in (
        list,
        lambda d: [d[n] for n in range(60)],
        lambda d: list(shardwright.ImageLoader(d[:40])),
    ):
        with pytest.raises(DatasetError, match=shard.name):
            read(shardwright.open(path))
    assert shard.name in "\n".join(verify.run(path).problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "format version 2.*needs a newer"),
        (lambda m: m.pop("fields"), "damaged"),
        (lambda m: m["settings"].update(format="csv"), "needs a newer"),
        (lambda m: m["splits"]["train"].update(examples=1), "do not add up"),
        (
            lambda m: m["splits"]["train"]["shards"][0].update(name="../x"),
            "not the name of a shard",
        ),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(change, message, pets, tmp_path):
    path = pathlib.Path(samples.build(pets, tmp_path).path, "manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match=message):
        shardwright.open(path.parent)


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_a_shard_of_the_same_shape_is_not_taken_for_another(name, tmp_path):
    source = samples.write_files(tmp_path / "in", {f"a/{n}.jpg": samples.jpeg() for n in range(4)})
    path = samples.build(source, tmp_path, config=name, num_shards=2).path
    first, second = samples.shard_paths(path)
    shutil.copy(first, second)
    with pytest.raises(DatasetError, match=second.name):
        shardwright.open(path)[2]
