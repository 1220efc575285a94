"""Every job gives the same bytes on Prism, Flink and Spark as on the local engine."""

import json
import pathlib
import random
import shlex
import shutil

import apache_beam as beam
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright.pipelines import cli
from tests.runners import user_builders
from tests.support import commands, samples

STOCK_BUILDER = '''
import apache_beam as beam
import numpy as np
import tensorflow_datasets as tfds


def example(number):
    return number, {"number": number, "text": f"Line {number}. " * (number % 7)}


class Lines(tfds.core.GeneratorBasedBuilder):
    """Numbered lines."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"number": np.int64, "text": tfds.features.Text()}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(0, 400),
            "validation": map(example, range(400, 500)),  # The launcher itself sorts a generator.
            "test": self._generate_examples(500, 600),
        }

    def _generate_examples(self, start, stop):
        return beam.Create(range(start, stop)) | beam.Map(example)
'''


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    generator = random.Random(0)
    lines = [f"{n},{generator.random()},{generator.choice(samples.CLASSES)}" for n in range(5000)]
    text = "\n".join(["id,score,kind", *lines])
    return samples.write_files(tmp_path_factory.mktemp("rows"), {"rows.csv": text.encode()})


@pytest.fixture
def on_both(runner, tmp_path):
    """Runs a command locally and on the runner, and compares all files. Returns the last report."""

    def run(command):
        commands.run(command, tmp_path, tmp_path / "local")
        report = commands.run(f"{command} {shlex.join(runner)}", tmp_path, tmp_path / "remote")
        assert samples.contents(tmp_path / "remote") == samples.contents(tmp_path / "local")
        return report

    return run


def test_images(on_both, pets):
    report = on_both(f"build image_folder {pets} --num-shards 3 --short-side 48")
    assert {name: split["examples"] for name, split in report["splits"].items()} == {
        "train": 60,
        "test": 12,
    }


@pytest.mark.parametrize("flags", ["--format avro", "--shuffle"])
def test_a_table(flags, on_both, rows):
    report = on_both(f"build table {rows} --num-shards 4 {flags}")
    ids = [row["id"] for row in shardwright.open(report["path"])]
    assert sorted(ids) == list(range(5000))
    assert (ids == sorted(ids)) == (flags != "--shuffle")


def test_a_tar_that_needs_a_scan(on_both, tmp_path, capsys):
    photos = {f"{samples.CLASSES[n % 3]}/{n}.jpg": samples.jpeg(n, (400, 300)) for n in range(60)}
    samples.archive(tmp_path / "pets.tar.gz", photos)
    report = on_both("build image_folder pets.tar.gz --num-shards 2")
    assert report["splits"]["train"]["examples"] == 60
    assert "of the source on the workers" in capsys.readouterr().err


def test_a_builder_that_the_workers_cannot_import(runner, wheel_python, pets, tmp_path):
    def build(name, filename, *flags):
        builder = user_builders.write(tmp_path / name, "package", filename)
        arguments = [builder, pets, "--data-dir", tmp_path / name / "out", "--no-throughput"]
        samples.run("shardwright", "build", *arguments, *flags)
        return tmp_path / name / "out/mine/tfrecord/1.0.0"

    # It gives the local result only in the workers' own environment, without TensorFlow.
    there = f"{wheel_python.parents[1]} False"
    launcher = f"helpers.place().startswith('{samples.BIN.parent} ')"
    filename = f"{user_builders.SAME_ANYWHERE} + str(helpers.place() == '{there}' or {launcher})"
    local, remote = build("local", filename), build("remote", filename, *runner)
    assert samples.contents(remote) == samples.contents(local)
    assert all(each["filename"].endswith("True") for each in shardwright.open(remote))


@pytest.mark.parametrize("program", ["shardwright", "tfds"])
def test_a_stock_builder_on_beam(program, runner, tmp_path):
    text = STOCK_BUILDER
    if program == "tfds":  # This is how the manual moves a builder to our engine.
        text = "import shardwright\n" + text.replace("tfds.core.Gen", "shardwright.Gen")
    builder = samples.write_files(tmp_path, {"lines/lines.py": text.encode()}) / "lines/lines.py"

    def build(name, *flags):
        if program == "shardwright":
            arguments = ["--data-dir", tmp_path / name, "--no-throughput", *flags]
        else:
            options = ",".join(flag.removeprefix("--") for flag in flags)
            arguments = ["--data_dir", tmp_path / name, f"--beam_pipeline_options={options}"]
        samples.run(program, "build", builder, *arguments)
        return samples.contents(tmp_path / name / "lines")

    assert build("remote", *runner) == build("local")
    assert len(shardwright.open(tmp_path / "remote/lines/1.0.0", "all")) == 600


def test_write_dataset_and_read_dataset(engine, runner, tmp_path):
    keep = 10_000 if engine == "spark" else 0  # This is as docs/runners.md advises.
    features = {"text": tfds.features.Text()}

    def write(root, name):
        texts = root | beam.Create([{"text": str(number % 900)} for number in range(1000)])
        texts | shardwright.WriteDataset(tmp_path / name, "texts", features, num_shards=3)

    with beam.Pipeline(FnApiRunner()) as root:
        write(root, "local")
    with beam.Pipeline(options=PipelineOptions(runner, environment_cache_millis=keep)) as root:
        write(root, "remote")
        texts = root | shardwright.ReadDataset(tmp_path / "local/texts/tfrecord/1.0.0")
        texts | "Infer" >> shardwright.WriteDataset(tmp_path / "copy", "texts", num_shards=3)
    expected = samples.contents(tmp_path / "local")
    assert samples.contents(tmp_path / "remote") == expected
    assert samples.contents(tmp_path / "copy") == expected


def test_an_update(on_both, pets, tmp_path):
    source = pathlib.Path(shutil.copytree(pets, tmp_path / "pets"))
    for name in ("local", "remote"):
        commands.run("build image_folder pets --num-shards 4", tmp_path, tmp_path / name)
    (source / "train/cat/3.jpg").unlink()
    samples.write_files(source, {"train/dog/0.jpg": samples.jpeg(900)})
    samples.write_files(
        source, {"test/emu/0.jpg": samples.jpeg(901), "train/emu/0.jpg": samples.jpeg(902)}
    )
    report = on_both("build image_folder pets --num-shards 4 --update")
    assert report["changes"] == {"added": 2, "removed": 1, "changed": 1}
    assert report["shards_reused"] > 0


@pytest.mark.parametrize("format", ["avro", "parquet"])
def test_convert(format, on_both, pets, tmp_path):
    dataset = samples.build(pets, tmp_path / "built", num_shards=3).path
    report = on_both(f"convert {dataset} --format {format}")
    assert report["splits"]["train"]["examples"] == 60


def test_verify_finds_the_same_damage(runner, pets, tmp_path, capsys):
    dataset = samples.build(pets, tmp_path, num_shards=3).path
    shard = samples.shard_paths(dataset)[1]
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)

    def verify(*flags):
        assert cli.main(["verify", dataset, "--json", *flags]) == 1
        return json.loads(capsys.readouterr().out)

    report = verify("--beam", *runner)
    assert report == verify()
    assert shard.name in str(report["problems"])


def test_the_read_throughput_stage_runs_on_the_workers(runner, pets, tmp_path, capsys):
    arguments = [str(pets), "--data-dir", str(tmp_path), "--num-shards=3", "--json", *runner]
    assert cli.main(["build", "image_folder", *arguments]) == 0
    measured = json.loads(capsys.readouterr().out)["throughput"]
    assert measured["examples"] == 72
    assert sum(worker["shards"] for worker in measured["per_worker"]) == 6


def test_a_bad_input_is_named_in_a_few_lines(runner, pets, tmp_path, capfd):
    source = samples.write_files(tmp_path / "in", samples.contents(pets) | {"train/cat/7.jpg": b""})
    arguments = ["build", "image_folder", source, "--data-dir", tmp_path / "out", *runner]
    shown = samples.run("shardwright", *arguments, status=1).stderr
    assert "in/train/cat/7.jpg: empty file" in shown
    assert "Traceback" not in shown
    assert len(shown.splitlines()) < 10
    assert not (tmp_path / "out/image_folder/tfrecord/1.0.0").exists()
