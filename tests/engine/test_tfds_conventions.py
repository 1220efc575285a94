"""A `shardwright.Builder` follows TFDS's conventions: configs, descriptions and test cases."""

import dataclasses
import io
import json
import os
import pathlib
import unittest

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from shardwright import DatasetError, Item
from shardwright.builder import Config
from shardwright.pipelines import cli, convert
from tests.support import samples

F = tfds.features


@dataclasses.dataclass(eq=False)
class Counted(tfds.core.BuilderConfig):
    count: int = 0


class Described(shardwright.Builder):
    """Squares."""

    VERSION = "1.1.0"
    RELEASE_NOTES = {"1.1.0": "More squares."}
    BUILDER_CONFIGS = [
        Counted(name="few", description="Two of them.", count=2),
        Config("many", description="In two shards.", num_shards=2),
    ]
    FEATURES = {
        "area": F.Tensor(shape=(), dtype=np.float64, doc="In square metres."),
        "photo": F.Image(encoding_format="jpeg"),
    }

    def _info(self):
        texts = {"citation": "@misc{s}", "homepage": "https://example.test", "license": "CC0"}
        return tfds.core.DatasetInfo(builder=self, metadata=tfds.core.MetadataDict(), **texts)

    def items(self, root):
        self.info.metadata["files"] = len(shardwright.find_files(root))
        return [
            Item("train", str(n), (), n) for n in range(getattr(self.builder_config, "count", 5))
        ]

    @staticmethod
    def examples(item, files):
        yield {"area": item.meta**2, "photo": np.asarray(samples.picture(item.meta))}


@pytest.fixture
def source(tmp_path):
    return samples.write_files(tmp_path / "in", {"a.txt": b""})


def test_configs_work_as_in_tfds(source, tmp_path):
    few, many = (samples.build(source, tmp_path, Described, config=c) for c in (None, "many"))
    assert (few.path, few.splits["train"]["examples"]) == (f"{tmp_path}/described/few/1.1.0", 2)
    assert (many.splits["train"]["examples"], many.splits["train"]["shards"]) == (5, 2)
    assert len(tfds.load("described", split="train", data_dir=tmp_path, download=False)) == 2
    default = json.loads((tmp_path / "described/.config/metadata.json").read_text())
    assert default == {"default_config_name": "few"}
    avro = samples.build(source, tmp_path, Described, config="many", file_format="avro")
    assert avro.path == f"{tmp_path}/avro/described/many/1.1.0"
    assert samples.examples(avro) == samples.examples(many)


def test_a_build_and_a_conversion_keep_the_description(source, tmp_path):
    built = samples.build(source, tmp_path, Described)
    avro = convert.run(built.path, "avro", str(tmp_path / "a"))
    for path in (built.path, convert.run(avro.path, "tfrecord", str(tmp_path / "b")).path):
        info = tfds.builder_from_directory(path).info
        assert (info.description, info.citation) == ("Squares.", "@misc{s}")
        assert (info.homepage, info.redistribution_info.license) == ("https://example.test", "CC0")
        assert (info.release_notes, info.metadata["files"]) == (Described.RELEASE_NOTES, 1)
        assert info.features["area"].doc.desc == "In square metres."
    assert Described(data_dir=tmp_path).info.metadata == {"files": 1}
    assert Image.open(io.BytesIO(samples.examples(built)[0]["photo"])).format == "JPEG"


def test_a_limit_of_zero_generates_nothing_and_blocks_no_build(source, tmp_path):
    builder = Described(data_dir=tmp_path)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(max_examples_per_split=0)
    )
    assert os.listdir(builder.data_dir) == ["dataset_info.json"]
    assert samples.build(source, tmp_path, Described).shards_written == 1


def test_tfdss_test_case_passes(source):
    import tensorflow_datasets.testing

    class Case(tensorflow_datasets.testing.DatasetBuilderTestCase):
        DATASET_CLASS = Described
        EXAMPLE_DIR = source
        BUILDER_CONFIG_NAMES_TO_TEST = ["few"]
        SPLITS = {"train": 2}
        SKIP_TF1_GRAPH_MODE = True

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
    assert [text for _, text in result.errors + result.failures] == []
    assert result.testsRun >= 4


@pytest.mark.parametrize(
    "change",
    [{"format": "riegeli"}, {"compression": "brotli"}],
)
def test_an_unknown_format_needs_a_newer_release(change, source, tmp_path):
    path = pathlib.Path(samples.build(source, tmp_path, Described).path, "manifest.json")
    stored = json.loads(path.read_text())
    stored["settings"] |= change
    path.write_text(json.dumps(stored))
    with pytest.raises(DatasetError, match="needs a newer Shardwright"):
        shardwright.open(path.parent)


def test_the_command_takes_a_config_and_a_format(source, tmp_path, capsys):
    flags = ["--config=many", "--format=array_record", "--no-throughput", "--json"]
    assert cli.main(["build", __name__, str(source), f"--data-dir={tmp_path}", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["path"] == f"{tmp_path}/array_record/described/many/1.1.0"
    assert len(tfds.builder_from_directory(result["path"]).as_data_source("train")) == 5
