"""`throughput --loaders`, with the libraries that Shardwright's own environment has."""

import json
import pathlib
import re
import venv

import pytest

import shardwright
from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.table import Table
from shardwright.builders.video_sequences import VideoSequences
from shardwright.pipelines.loader_benchmark import catalog
from shardwright.pipelines.loader_benchmark.inputs import Inputs
from shardwright.pipelines.loader_benchmark.loaders import ours_to_tf, tf_data
from shardwright.pipelines.loader_benchmark.loaders.job import Job
from tests.support import samples

QUICK = ["--seconds=0.01", "--epochs=1", "--batch-size=8", "--size=32"]


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ours_and_tf_data_read_the_same_examples_and_a_missing_peer_is_named(tmp_path, command):
    source = samples.image_folder(tmp_path / "in", train=7)
    samples.write_files(source, {"train/cat/x.png": samples.encoded(samples.picture(), "PNG")})
    path = samples.build(source, tmp_path / "out", num_shards=2).path
    venv.create(tmp_path / "bare", symlinks=True)
    flags = ["--loaders=ours,tf-tuned,mosaic", "--peer-python=bare/bin/python", "--scratch-dir=s"]
    report = json.loads(command("throughput", path, *QUICK, *flags, "--json").out)
    rows = {row["label"]: row for row in report["loaders"]}
    for workload in ("crop", "resize"):
        for name in ("ours-tfrecord", "ours-avro", "tf-tuned"):
            row = rows[f"{name}+{workload}"]
            dtype = "uint8" if row["ours"] else "float32"
            assert (row["examples"], row["output"]) == (22, {"dtype": dtype, "shape": [32, 32, 3]})
        assert "No module named 'streaming'" in rows[f"mosaic+{workload}"]["cause"]
    assert not list(tmp_path.rglob("*.mds"))
    assert json.loads(pathlib.Path("throughput-results/report.json").read_text()) == report
    assert len(pathlib.Path("throughput-results/output.csv").read_text().splitlines()) == 8


def test_the_exit_status_follows_our_loaders(pets, tmp_path, command):
    words = ["throughput", samples.build(pets, tmp_path).path, *QUICK, "--transform=crop"]
    words += ["--workers=2"]
    slow = command(*words, "--loaders=ours-tfrecord", "--min-rate=1e9", "--cache=cold", status=1)
    assert "ours-tfrecord+crop+cold gave" in slow.err
    assert "first batch ms" in slow.out
    assert "With under 64 examples" in slow.out
    nothing = command(*words, "--loaders=dali", "--peer-python=nowhere", status=1)
    assert "error: dali+crop: missing" in nothing.err


def test_every_input_holds_a_slices_own_bytes_and_is_reused(pets, tmp_path):
    path = samples.build(pets, tmp_path, config="avro", compression="deflate", num_shards=3).path
    inputs = Inputs(path, "train[5:45]", tmp_path / "scratch")
    wanted = sorted((each["image"], each["label"]) for each in inputs.dataset)
    files = list(map(pathlib.Path, inputs.get("folder").files))
    assert sorted((file.read_bytes(), int(file.parent.name)) for file in files) == wanted
    for kind in ("plain", "tfrecord", "avro"):
        copy = shardwright.open(inputs.get(kind).path, inputs.get(kind).split)
        assert sorted((each["image"], each["label"]) for each in copy) == wanted

    def stamps(made):
        kinds = ("folder", "plain", "parquet", "mds")
        return {f: pathlib.Path(f).stat().st_mtime_ns for k in kinds for f in made.get(k).files}

    first = stamps(inputs)
    assert stamps(Inputs(path, "train[5:45]", tmp_path / "scratch")) == first
    assert Inputs(path, "train[6:46]", tmp_path / "scratch").folder != inputs.folder


def audio(folder, **options):
    files = {
        f"{name}/{n}.flac": samples.sound(n, seconds=0.4 * (n + 1), channels=1 + n % 2)
        for name in ("no", "yes")
        for n in range(5)
    }
    return samples.build(samples.write_files(folder / "in", files), folder, AudioFolder, **options)


def video(folder, **options):
    files = {
        f"clip{n}/{frame}.jpg": samples.jpeg(frame, (40 + n, 24))
        for n in range(10)
        for frame in range(3 + n)
    }
    source = samples.write_files(folder / "in", files)
    return samples.build(source, folder, VideoSequences, **options)


def table(folder, **options):
    rows = ({"n": n, "x": n / 3 if n % 2 else None, "lists": [[n] * n, []]} for n in range(10))
    samples.write_files(folder, {"in.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    return samples.build(folder / "in.jsonl", folder, Table, **options)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(audio, [16_000], marks=pytest.mark.slow),
        pytest.param(video, [8, 32, 32, 3], marks=pytest.mark.slow),
        (table, []),
    ],
)
def test_audio_video_and_tables_have_their_own_workloads(make, shape, tmp_path, command):
    path = make(tmp_path, num_shards=2).path
    flags = ["--loaders=ours-tfrecord,tf-data", "--json"]
    report = json.loads(command("throughput", path, *QUICK, *flags).out)
    assert [(row["workload"], row.get("cause")) for row in report["loaders"]] == [
        (make.__name__, None)
    ] * 2
    assert [(row["examples"], row["output"]["shape"]) for row in report["loaders"]] == [
        (10, shape)
    ] * 2
    on_beam = json.loads(command("throughput", path, "--beam", "--json").out)
    assert ("decode" in report["stages"]) == ("decode" in on_beam["stages"]) == (make is not table)


def epoch_in_this_process(script, path, **changes):
    """This avoids starting TensorFlow in another process."""
    common = {"batch_size": 8, "size": 32, "workers": 1, "examples": 0, "all_jpeg": True}
    job = Job(**common, **changes, label=None, path=path, split=None, files=[])
    return [tuple(data.shape) for data, _ in script.load(job)()]


def test_tf_data_reads_clips_of_fixed_length(tmp_path):
    path = video(tmp_path, clip_length=12).path
    job = {"loader": "tf-data", "workload": "video", "feature": "image/encoded", "scratch": ""}
    assert epoch_in_this_process(ours_to_tf, path, **job) == [(8, 8, 32, 32, 3), (2, 8, 32, 32, 3)]


def test_tfds_reads_an_only_split_that_is_not_train(tmp_path):
    path = samples.build(samples.image_folder(tmp_path / "in", test=1), tmp_path).path
    job = {"loader": "tfds", "workload": "crop", "feature": "image", "scratch": str(tmp_path / "s")}
    assert epoch_in_this_process(tf_data, path, **job) == [(3, 32, 32, 3)]


def test_a_table_is_converted_for_the_loader_of_the_other_format(tmp_path, command):
    path = table(tmp_path, config="avro").path
    flags = ["--loaders=ours", "--split=train[2:]", "--json"]
    rows = json.loads(command("throughput", path, *QUICK, *flags).out)["loaders"]
    assert {row["label"]: row["examples"] for row in rows} == {"ours-tfrecord": 8, "ours-avro": 8}


def test_images_on_gcs_are_copied_here_for_ours_too(gcs, pets, tmp_path):
    inputs = Inputs(samples.build(pets, "gs://bucket/out").path, None, tmp_path)
    assert inputs.get("tfrecord") == inputs.get("plain")
    assert inputs.get("plain").path.startswith(str(tmp_path))
    assert len(shardwright.open(inputs.get("plain").path)) == 60


@pytest.mark.slow
def test_loaders_stream_from_a_bucket_and_leave_nothing_there(s3, pets, tmp_path, command):
    path = samples.build(pets, tmp_path / "out").path
    flags = ["--loaders=ours-avro,tf", "--stream-from=s3://bucket/tmp", "--transform=crop"]
    report = json.loads(command("throughput", path, *QUICK, *flags, "--json").out)
    found = [(row["loader"], row["examples"], row["cached_share"]) for row in report["loaders"]]
    assert found == [("ours-avro", 60, None), ("tf-data", 60, None)]
    for name in ("avro", "tfrecord"):  # The warm-up and the epoch each download the shard.
        assert sum(bool(re.match(f"GET .*/{name}/image_folder-", line)) for line in s3.log) >= 2
    assert not s3.client.list_objects_v2(Bucket="bucket")["KeyCount"]


def test_tensorflows_own_reader_streams_only_from_google(monkeypatch):
    def able(bucket):
        return {loader.name for loader in catalog.choose("all", "crop", bucket=bucket)}

    everywhere = {"ours-tfrecord", "ours-avro", "mosaic", "tf-data"}
    assert able("gs://bucket") == able("s3://bucket") == everywhere
    with pytest.raises(shardwright.UsageError, match="dali cannot read this image dataset from s3"):
        catalog.choose("dali", "crop", bucket="s3://bucket")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    assert able("gs://bucket") - everywhere == {"tf-reference", "tf-tuned"}


def test_a_table_on_gcs_has_no_cold_cache(gcs, tmp_path, command):
    (tmp_path / "t.csv").write_text("n\n1\n")
    path = samples.build(tmp_path / "t.csv", "gs://bucket/out", Table).path
    refused = command("throughput", path, "--loaders=ours", "--cache=both", status=2)
    assert "--cache both needs a copy" in refused.err
