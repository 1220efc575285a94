"""Stock TFDS builders through `shardwright build`, `tfds build` and remote workers."""

import functools
import hashlib
import http.server
import json
import pathlib
import sys
import zipfile

import pytest
import tensorflow_datasets as tfds

from shardwright.pipelines import cli
from tests.support import samples
from tests.support.cloud.fixtures import in_background

BUILDER = """
import pathlib
import sys

import apache_beam as beam
import shardwright
import tensorflow_datasets as tfds

from .{helpers} import doubled


class Builder({base}.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in ("small", "large")]

    def _info(self):
        names = pathlib.Path(__file__).with_name("names.txt").read_text().split()
        label = tfds.features.ClassLabel(names=names)
        features = {{"text": tfds.features.Text(), "label": label}}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {splits}

    def _generate_examples(self, count):
        return beam.Create(range(count)) | beam.Map(self.example)

    def example(self, number):
        return number, {{"text": doubled(self.builder_config.name), "label": number % 2}}
"""
BOTH_KINDS = '{"train": self._generate_examples(50), "test": map(self.example, range(4))}'


def write_builder(folder, name, base="tfds.core", splits=BOTH_KINDS):
    text = BUILDER.format(base=base, splits=splits, helpers=f"{name}_helpers")
    files = {
        f"{name}_dataset_builder.py": text.encode(),
        f"{name}_helpers.py": b"def doubled(text):\n    return text * 2\n",
        "names.txt": b"even odd",
        "README.md": b"Numbers.",
        "CITATIONS.bib": b"@misc{numbers}",
        "secret.key": b"not for the workers",
    }
    return samples.write_files(folder / name, files)


@pytest.fixture
def build(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments, status=0):
        assert cli.main(["build", *map(str, arguments), "--json", "--no-throughput"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_a_folder_builds_its_first_config_or_the_named_one(build, tmp_path):
    folder = write_builder(tmp_path, "by_folder")
    for flags, name in (([], "small"), (["--config=large"], "large")):
        result = build(folder, "--data-dir", tmp_path / "out", *flags)
        assert result["path"] == f"{tmp_path}/out/by_folder/{name}/1.2.0"
    stored = tfds.builder("by_folder", data_dir=tmp_path / "out")
    assert (stored.info.config_name, stored.info.citation) == ("small", "@misc{numbers}")
    assert next(iter(stored.as_dataset("test")))["text"] == b"smallsmall"
    error = build(folder, "--data-dir", tmp_path, "--config=huge", status=2)["error"]
    assert error == "by_folder has no config huge; it has large, small"


def test_a_beam_split_runs_in_processes_that_cannot_import_the_builder(tmp_path):
    flags = ["--direct_running_mode", "multi_processing", "--no-throughput", "--json"]
    folder = write_builder(tmp_path, "apart")
    done = samples.run("shardwright", "build", folder, "--data-dir", tmp_path / "out", *flags)
    assert json.loads(done.stdout)["splits"]["train"]["examples"] == 50


def test_a_catalog_name_takes_a_config_and_a_version(build, tmp_path):
    result = build("coco/2017:1.1.0", "--data-dir", tmp_path, "--dry-run")
    assert result["path"] == f"{tmp_path}/coco/2017/1.1.0"
    assert "TFDS's catalog" in build("no_such_set", "--data-dir", tmp_path, status=2)["error"]


def test_downloads_are_checked_against_their_checksums(build, tmp_path):
    served = samples.write_files(tmp_path / "served", {"count.txt": b"7"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with in_background(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        url = f"http://127.0.0.1:{server.server_port}/count.txt"
        splits = (
            f'{{"train": map(self.example, range(int(dl_manager.download("{url}").read_text())))}}'
        )
        folder = write_builder(tmp_path, "downloaded", splits=splits)
        line = f"{url}\t1\t{hashlib.sha256(b'7').hexdigest()}\tcount.txt\n"
        (folder / "checksums.tsv").write_text(line)
        assert build(folder, "--data-dir", tmp_path / "a")["splits"]["train"]["examples"] == 7
        (served / "count.txt").write_text("8")
        assert "checksum" in build(folder, "--data-dir", tmp_path / "b", status=1)["error"]


@pytest.mark.slow
def test_with_our_base_class_tfds_build_gives_the_same_and_publishes_it(build, tmp_path):
    ours = build(write_builder(tmp_path, "rebased", "shardwright"), "--data-dir", tmp_path / "a")
    where = ["--data_dir", tmp_path / "b", "--publish_dir", tmp_path / "published"]
    samples.run("tfds", "build", tmp_path / "rebased", "--config=small", *where)
    for root in ("b", "published"):
        copy = tmp_path / root / "rebased/small/1.2.0"
        assert samples.contents(copy) == samples.contents(ours["path"])
    kind = sys.modules["rebased.rebased_dataset_builder"].Builder
    builder = kind(data_dir=tmp_path / "c", file_format="array_record")
    builder.download_and_prepare()
    assert len(builder.as_data_source("train")) == 50
    assert pathlib.Path(builder.data_dir, "manifest.json").exists()


@pytest.mark.slow
def test_a_beam_builder_runs_on_dataflow_with_its_code(build, dataflow, gcs, tmp_path):
    folder = write_builder(tmp_path, "remote")
    staged = f"--stage={folder}/names.txt"
    local = build(folder, "--data-dir", tmp_path / "local", "--num-shards=3", staged)
    flags = ["--num-shards=3", "--no-throughput", f"--download-dir={tmp_path}", *dataflow.flags]
    flags.append(staged)
    done = samples.run("shardwright", "build", folder, "--data-dir=gs://bucket/out", *flags)
    assert "A plain generator cannot be distributed, so test runs on this machine" in done.stderr
    assert gcs.contents("gs://bucket/out/remote/small/1.2.0") == samples.contents(local["path"])
    assert not [name for name in gcs.objects if "unfinished" in name]
    (job,) = dataflow.jobs
    assert job.counters["encoded"] == 50
    wheel = next(each["location"] for each in job.pool["packages"] if each["name"].endswith(".whl"))
    with zipfile.ZipFile(dataflow.fetch(wheel, tmp_path)) as archive:
        metadata = next(name for name in archive.namelist() if name.endswith("METADATA"))
        assert b"Requires-Dist: tensorflow==" in archive.read(metadata)


@pytest.mark.slow
def test_a_beam_builder_is_updated_on_dataflow(dataflow, tmp_path):
    flags = [
        "--data-dir=gs://bucket/out",
        "--no-throughput",
        f"--download-dir={tmp_path}",
        "--json",
    ]
    for count, more in [(5, []), (8, ["--update", "--version=1.3.0", *dataflow.flags])]:
        splits = f'{{"train": self._generate_examples({count})}}'
        folder = write_builder(tmp_path, "grows", splits=splits)
        staged = f"--stage={folder}/names.txt"
        done = samples.run("shardwright", "build", folder, staged, *flags, *more)
        report = json.loads(done.stdout)
    assert (report["changes"]["added"], report["splits"]["train"]["examples"]) == (3, 8)
    assert len(dataflow.jobs) == 1
    assert cli.main(["verify", report["path"]]) == 0
