import json
import pathlib
import pickle

import pytest
import tensorflow_datasets as tfds

import shardwright
from shardwright.builders.image_folder import ImageFolder
from tests.support import samples
from tests.support.samples import contents, run

REPOSITORY = pathlib.Path(__file__).parents[1]
SPLITS = ["train", "test", "train[:10%]", "train[33%:67%]", "train[-7:]+test[1:3]", "train[1shard]"]

STOCK_READER = """
import json, sys
sys.modules["shardwright"] = None  # As if it were not installed.
import tensorflow_datasets as tfds

data_dir, *splits = sys.argv[1:]
found = {}
for split in splits:
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    data, info = tfds.load(
        "image_folder", split=split, data_dir=data_dir, with_info=True, read_config=in_order
    )
    assert len(data) == info.splits[split].num_examples
    found[split] = [
        [e["filename"].decode(), int(e["label"]), e["image"].shape] for e in tfds.as_numpy(data)
    ]
builder = tfds.builder_from_directory(data_dir + "/image_folder/tfrecord/1.0.0")
found["names"] = builder.info.features["label"].names
found["supervised"] = len(list(builder.as_dataset(split="test", as_supervised=True)))
for other in ("image_folder/avro", "zipped/tfrecord"):
    for load in (
        lambda: tfds.load(other, data_dir=data_dir),
        lambda: tfds.builder_from_directory(f"{data_dir}/{other}/1.0.0"),
    ):
        try:
            load()
        except Exception as error:
            found.setdefault("refusals", []).append(str(error))
flat = tfds.load("flat", split="train", data_dir=data_dir)
found["unlabelled"] = [int(each["label"]) for each in flat]
print(json.dumps(found))
"""


def test_stock_tfds_reads_plain_tfrecord_and_refuses_the_rest(pets, tmp_path):
    out = tmp_path / "out [1]"
    path = samples.build(pets, out, num_shards=4).path
    samples.build(pets, out, config="avro")
    samples.build(pets, out, name="zipped", compression="gzip")
    samples.build(pets / "test/cat", out, name="flat")
    found = json.loads(run("python", "-c", STOCK_READER, out, *SPLITS, cwd=tmp_path).stdout)
    for split in SPLITS:
        ours = shardwright.open(path, split, decode=True)
        assert found[split] == [[e["filename"], e["label"], list(e["image"].shape)] for e in ours]
    assert (found["names"], found["supervised"]) == (samples.CLASSES, 12)
    assert found["unlabelled"] == [-1] * 4
    assert ["avro" in message for message in found["refusals"][:2]] == [True, True]
    assert ["shardwright.open" in message for message in found["refusals"][2:]] == [True, True]


WAYS = [
    ([], [], {}),
    pytest.param(
        ["--format=avro", "--num-shards=3", "--max-examples-per-split=9"],
        [
            "--config=avro",
            "--num_shards=3",
            "--max_examples_per_split=9",
            "--beam_pipeline_options=direct_num_workers=2,direct_running_mode=multi_processing",
        ],
        {"num_shards": 3, "max_examples_per_split": 9},
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "config"), WAYS, ids=["defaults", "avro"])
def test_three_ways_in_give_one_result(ours, theirs, config, pets, tmp_path):
    run("shardwright", "build", "image_folder", pets, "--data-dir", tmp_path / "a", *ours)
    where = ["--manual_dir", pets, "--data_dir", tmp_path / "b"]
    done = run("tfds", "build", "builders/image_folder", *where, *theirs, cwd=REPOSITORY)
    assert "examples/s" in done.stderr
    builder = tfds.builder("image_folder", data_dir=tmp_path / "c", config="avro" if ours else None)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(manual_dir=pets, **config)
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


@pytest.mark.slow
def test_tfds_build_takes_imports_a_shard_size_and_a_config_with_options(tmp_path):
    large = samples.encoded(samples.picture(size=(900, 700), noise=200), quality=95)
    source = samples.write_files(tmp_path / "in", {f"a/{n}.jpg": large for n in range(6)})
    run(
        *("tfds", "build", "image_folder", "--imports=shardwright.builders.image_folder"),
        *("--manual_dir", source, "--data_dir", tmp_path / "a", "--max_shard_size_mb=1"),
        *("--config", '{"name": "avro", "compression": "snappy", "check": "header"}'),
    )
    options = {"config": "avro", "compression": "snappy", "check": "header", "shard_size": "1MB"}
    assert samples.build(source, tmp_path / "b", **options).splits["train"]["shards"] > 2
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(("name", "compression"), samples.LAYOUTS[:3])
def test_the_builder_describes_and_reads_what_it_built(name, compression, pets, tmp_path):
    builder = ImageFolder(data_dir=tmp_path, config=name, compression=compression)
    assert not builder.is_prepared()
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=pets))
    builder.download_and_prepare()  # As tfds.load calls it.
    for each in (builder, pickle.loads(pickle.dumps(builder))):
        assert each.is_prepared()
        assert each.info.splits["train"].num_examples == 60
        assert each.info.features["label"].names == samples.CLASSES
        assert all(path.exists() for path in each.info.splits["test"].filepaths)
        pairs = list(each.as_dataset(split="test[:5]", as_supervised=True))
        assert [image.shape[2] for image, _ in pairs] == [3] * 5


def test_download_mode_decides_about_a_changed_source(tmp_path):
    source = samples.write_files(tmp_path / "in", ["a/1.jpg"])
    builder = ImageFolder(data_dir=tmp_path / "out")
    config = tfds.download.DownloadConfig(manual_dir=source)
    builder.download_and_prepare(download_config=config)
    samples.write_files(source, ["b/1.jpg"])
    with pytest.raises(shardwright.BuildError, match="other files"):
        builder.download_and_prepare(download_config=config)
    config.download_mode = tfds.GenerateMode.REUSE_CACHE_IF_EXISTS
    builder.download_and_prepare(download_config=config)
    assert builder.info.features["label"].names == ["a", "b"]
    before = contents(tmp_path / "out")
    config.download_mode = tfds.GenerateMode.UPDATE_DATASET_INFO
    builder.download_and_prepare(download_config=config)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "parquet"}, "format must be one of"),
        ({"name": "../up"}, "cannot name a dataset"),
        ({"compression": "snappy"}, "compression for tfrecord"),
        ({"shardsize": 1}, "no option shardsize"),
        ({"quality": 101}, "from 1 to 100"),
        ({"file_format": "riegeli"}, "Cannot write riegeli"),
        ({}, "manual_dir"),
    ],
)
def test_a_wrong_argument_is_named(options, message, tmp_path):
    with pytest.raises(shardwright.UsageError, match=message):
        ImageFolder(data_dir=tmp_path, **options).download_and_prepare()
