import json
import pathlib
import re

import pytest

from shardwright import storage
from shardwright.builders.table import Table
from shardwright.pipelines import rates, saved_throughput, throughput
from shardwright.pipelines.cli.summaries import rate_table
from shardwright.pipelines.diagnosis import diagnose, diagnose_dataset
from shardwright.pipelines.rates import Rate
from shardwright.readers.opening import open_view
from shardwright.runners.runner import Runner
from tests.support import samples

STAGES = ["raw", "parse", "decode"]


def test_throughput_prints_a_table_and_json(any_dataset, command):
    table = command("throughput", any_dataset, "--seconds", 0.01).out
    assert re.search(r"examples/s +MB/s\nraw read .*\nparse .*\ndecode \+ augment ", table)
    flags = ["--seconds", 0.01, "--json", "--split", "train[5:50]"]
    stages = json.loads(command("throughput", any_dataset, *flags).out)["stages"]
    assert list(stages) == STAGES
    size = sum(path.stat().st_size for path in samples.shard_paths(any_dataset)) / 60
    for rate in stages.values():
        assert rate["mb_per_second"] * 1e6 / rate["examples_per_second"] == pytest.approx(size, 0.1)


def test_throughput_on_beam_reads_every_shard(pets, tmp_path, command):
    path = samples.build(pets, tmp_path, num_shards=3).path
    report = json.loads(command("throughput", path, "--beam", "--json", "--workers=2").out)
    assert [stage["examples"] for stage in report["stages"].values()] == [72] * 3
    # A thread that ends early may take the other's shards too.
    assert [worker["shards"] for worker in report["per_worker"]] in ([3, 3], [6])
    per_worker = [w["stages"]["raw"]["examples_per_second"] for w in report["per_worker"]]
    assert report["stages"]["raw"]["examples_per_second"] == pytest.approx(sum(per_worker), 0.01)
    assert "slowest shards" in command("throughput", path, "--runner=DirectRunner").out
    samples.shard_paths(path)[1].unlink()
    assert "00001-of-00003 is missing" in command("throughput", path, "--beam", status=1).err


@pytest.mark.parametrize("way", ["--seconds=0.01", "--beam"])
def test_min_rate_fails_a_slow_read_and_still_reports(way, pets, tmp_path, command):
    path = samples.build(pets, tmp_path).path
    assert "The limit is " in command("throughput", path, way, "--min-rate=0.001").out
    done = command("throughput", path, way, "--min-rate=1e9", "--json", status=1)
    assert re.search(
        r"decode stage gave [\d,.]+ examples/s, under --min-rate 1,000,000,000", done.err
    )
    assert list(json.loads(done.out)["stages"]) == STAGES


@pytest.mark.parametrize(
    ("per_second", "media", "settings", "limit", "advice"),
    [
        ((100, 95, 80), "image", {}, "storage", "--short-side"),
        ((100, 95, 80), "image", {"short_side": 256}, "storage", "faster or nearer"),
        ((100, 120, 300), "image", {}, "storage", "--short-side"),
        ((9000, 100, 80), "image", {"compression": "gzip"}, "parsing", "--compression none"),
        ((9000, 5000, 80), "image", {}, "decoding", "--restart-markers"),
        ((9000, 5000, 80), "image", {"restart_markers": True}, "decoding", "smaller images."),
        ((9000, 5000, 80), "image", {"short_side": 200}, "decoding", "add cores"),
        ((9000, 5000, 80), "audio", {}, "decoding", "shorter clips"),
        ((9000, 100), "table", {}, "parsing", "--format avro"),
        ((9000, 100), "table", {"format": "avro", "compression": "?"}, "parsing", "No build"),
        ((100, 90), "table", {}, "storage", "--compression zstandard"),
    ],
)
def test_the_diagnosis_names_the_costliest_step(per_second, media, settings, limit, advice):
    stages = {name: Rate(rate, 0, 1) for name, rate in zip(STAGES, per_second, strict=False)}
    found = diagnose(stages, media, {"format": "tfrecord", "compression": "none", **settings})
    assert found.limit == limit
    assert advice in found.advice
    assert sum(found.shares.values()) == pytest.approx(1, abs=0.01)
    assert min(found.shares.values()) >= 0


@pytest.mark.parametrize(("last", "limit"), [(90, "network"), (60, "decoding")])
def test_the_network_is_the_limit_only_if_the_last_stage_keeps_up_with_it(last, limit):
    stages = {name: Rate(rate, 0, 1) for name, rate in zip(STAGES, (100, 95, last), strict=True)}
    found = diagnose(stages, "image", {}, in_bucket=True)
    assert found.limit == limit
    assert ("the network" in str(found)) == ("cache_dir" in str(found)) == (limit == "network")


def test_each_stage_counts_what_the_bucket_has_served(bucket, pets, tmp_path, command):
    folder = pathlib.Path(samples.build(pets / "test", tmp_path, num_shards=1).path)
    path = f"{bucket.root}/pets"
    for name, data in samples.contents(folder).items():
        storage.write(f"{path}/{name}", data)
    view = open_view(path)
    bucket.log.clear()
    stages = rates.measure_once(view, 4, 8)
    served = [line for line in bucket.log if "-of-" in line]
    assert sum(rate.requests for rate in stages.values()) == len(served)
    (shard,) = view.manifest.shards
    assert shard.size <= stages["raw"].downloaded_bytes <= shard.size + 8
    assert stages["decode"].to_dict()["downloaded_bytes"] >= shard.size
    table = command("throughput", path, "--seconds", 0.01).out
    assert re.search(r"MB/s +requests +downloaded\nraw read .* \d+ +[\d.]+ [kM]B\n", table)


def test_a_table_of_sounds_gets_no_advice_about_images(tmp_path):
    samples.write_files(tmp_path, {"0.flac": samples.sound(), "t.csv": b"v,n\n0.flac,1\n,2\n"})
    path = samples.build(tmp_path / "t.csv", tmp_path / "out", Table, audio_column="v").path
    stages = {name: Rate(rate, 0, 1) for name, rate in zip(STAGES, (900, 800, 9), strict=True)}
    assert "shorter clips" in diagnose_dataset(stages, open_view(path)).advice


def test_a_slow_rate_is_not_given_as_zero():
    slow = Rate(examples=1, stored_bytes=1000, seconds=40)
    assert rate_table("stage", {"decode": slow}).split()[-2:] == ["0.025", "0.000025"]
    assert slow.to_dict()["examples_per_second"] == 0.025


def test_no_thread_repeats_only_its_own_examples(pets, tmp_path, monkeypatch):
    """Otherwise the cheapest would be counted most."""
    passes = []
    monkeypatch.setattr(rates, "_repeat_for", lambda read, _: (passes.append(list(read())) or 1, 1))
    dataset = open_view(samples.build(pets, tmp_path).path)
    rates._time_on_threads(lambda part: (example["filename"] for example in part), dataset, 1, 2)
    names = [example["filename"] for example in dataset]
    assert sorted(passes) == sorted([names, names[30:] + names[:30]])


def test_the_last_report_is_saved_beside_the_dataset_until_it_changes(pets, tmp_path, command):
    built = command("build", "image_folder", pets, "--data-dir", tmp_path, "--json")
    path = json.loads(built.out)["path"]
    before = samples.contents(path)
    assert saved_throughput.load(path) is None
    printed = json.loads(command("throughput", path, "--seconds=0.01", "--json").out)
    saved = saved_throughput.load(f"{path}/")
    assert saved == {**printed, "measured_at": saved["measured_at"]}
    assert samples.contents(path) == before
    samples.build(pets, tmp_path, num_shards=2, overwrite=True)
    assert saved_throughput.load(path) is None


def test_a_report_that_cannot_be_saved_or_read_gets_a_note(pets, tmp_path, command, capsys):
    path = samples.build(pets, tmp_path).path
    pathlib.Path(f"{path}.throughput.json").mkdir()
    assert "was not saved" in command("throughput", path, "--seconds=0.01").err
    assert saved_throughput.load(path) is None
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-rate=nan"], "more than 0"),
        (["--epochs=2"], "--epochs needs --loaders"),
        (["--loaders=torhc"], "no loader 'torhc'"),
        (["--loaders="], "no loader ''"),
        (["--loaders=tf-data"], "cannot read this image dataset"),
        (["--loaders=ours", "--beam"], "takes no --beam"),
        (["--loaders=ours", "--epochs=0"], "at least 1"),
        (["--loaders=ours", "--time-limit=0"], "more than 0"),
        (["--loaders=ours", "--peer-python=rya=python"], "no loader 'rya'"),
        (["--loaders=ours", "--output-dir=image_folder/tfrecord/1.0.0/x"], "inside the dataset"),
    ],
)
def test_wrong_usage_is_named(flags, message, pets, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = samples.build(pets, tmp_path).path
    assert message in command("throughput", path, *flags, status=2).err
    assert [each.name for each in tmp_path.iterdir()] == ["image_folder"]


def test_a_sample_on_beam_is_spread_over_the_shards(pets, tmp_path):
    path = samples.build(pets / "test", tmp_path, num_shards=6).path
    result = throughput.run(path, runner=Runner(), max_shards=2)
    assert [each.shard[-14:] for each in result.per_shard] == ["00000-of-00006", "00003-of-00006"]
