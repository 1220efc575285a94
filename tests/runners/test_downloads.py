"""Builders that have no source, since they download it, on the mock of Dataflow."""

import functools
import hashlib
import http.server
import importlib.metadata
import json

import pytest

import shardwright
from tests.support import samples
from tests.support.cloud.fixtures import in_background
from tests.support.cloud.flags import IMAGE, OUT

OURS = """
import hypothesis
import shardwright
import tensorflow as tf
import tensorflow_datasets as tfds


class Words(shardwright.Builder):
    FEATURES = {"text": tfds.features.Text()}

    def items(self, root):
        assert hypothesis.__version__  # Only the launcher needs it.
        return shardwright.find_files(self.dl_manager.download("URL"))

    @staticmethod
    def examples(item, files):
        yield {"text": tf.strings.upper(files[0].read()).numpy().decode()}
"""
STOCK = """
import io, zipfile
import apache_beam as beam
import tensorflow_datasets as tfds


class Words(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(dl_manager.download("URL"))}

    def _generate_examples(self, path):
        def read(name):
            archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
            return name, {"text": archive.read(name).decode().upper()}

        return beam.Create(["a.txt", "b.txt"]) | beam.Map(read)
"""


@pytest.fixture
def write_builder(tmp_path):
    archive = samples.archive(tmp_path / "www/words.zip", {"a.txt": b"one", "b.txt": b"two"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with in_background(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        url, data = f"http://127.0.0.1:{server.server_port}/words.zip", archive.read_bytes()

        def write(text):
            checksum = f"{url}\t{len(data)}\t{hashlib.sha256(data).hexdigest()}\twords.zip\n"
            files = {"words.py": text.replace("URL", url), "checksums.tsv": checksum}
            samples.write_files(tmp_path / "words", {n: t.encode() for n, t in files.items()})
            return tmp_path / "words/words.py"

        yield write


def build(builder, *flags, data_dir=OUT):
    arguments = [builder, "--data-dir", data_dir, "--no-throughput", "--json", *flags]
    path = json.loads(samples.run("shardwright", "build", *arguments).stdout)["path"]
    return sorted(example["text"] for example in shardwright.open(path))


@pytest.mark.slow
def test_a_builder_that_downloads_and_uses_tensorflow_runs(write_builder, dataflow, tmp_path):
    builder = write_builder(OURS)
    checked = samples.run("shardwright", "preflight", builder, *dataflow.flags, IMAGE)
    assert "The builder's files import hypothesis, tensorflow, and" in checked.stdout
    assert build(builder, *dataflow.flags) == ["ONE", "TWO"]
    (wheel,) = (each for each in dataflow.jobs[-1].pool["packages"] if ".whl" in each["name"])
    (staged,) = importlib.metadata.distributions(path=[dataflow.fetch(wheel["location"], tmp_path)])
    names = {text.partition("==")[0] for text in staged.requires}
    assert names >= {"tensorflow", "hypothesis"}


@pytest.mark.parametrize("text", [OURS, STOCK], ids=["ours", "stock"])
@pytest.mark.slow
def test_for_a_dataset_on_s3_the_downloads_stay_here(
    text, write_builder, s3, tmp_path, monkeypatch
):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "default"))
    monkeypatch.delenv("EPATH_USE_TF")
    assert build(write_builder(text), data_dir="s3://bucket/out") == ["ONE", "TWO"]
    assert [path.name for path in (tmp_path / "default").iterdir()] == ["downloads"]


@pytest.mark.slow
def test_a_stock_builder_that_downloads_runs_on_our_image(write_builder, dataflow):
    assert build(write_builder(STOCK), *dataflow.flags, IMAGE) == ["ONE", "TWO"]
