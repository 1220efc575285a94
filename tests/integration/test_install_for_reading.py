"""`pip install ./reading torch` gives all that reads, with neither TensorFlow nor Beam."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

from shardwright import storage
from shardwright.pipelines.find_builder import find_builder
from tests.support import inputs, samples
from tests.support.cloud import installed, workers
from tests.support.cloud.workers import REPOSITORY
from tests.support.tfds_builders import F, builder_class, by_stock_tfds

PROGRAM = """
import contextlib, importlib.util, io, json, sys
import torch
import shardwright
from shardwright.pipelines import cli

heavy = ["apache_beam", "tensorflow", "tensorflow_datasets", "keras", "etils"]
assert not list(filter(importlib.util.find_spec, heavy))
paths = json.loads(sys.argv[1])
for path in paths["images"]:
    ds = shardwright.open(path, "train[:50%]+train[50%:]", cache_dir="cache")
    assert len(list(ds)) == len(list(ds.to_torch())) == 6 and ds[5]["image"]
    assert [len(batch["label"]) for batch in ds.batches(4)] == [4, 2]
    loader = shardwright.ImageLoader(shardwright.mix([ds, ds], [1, 1]), 12, 8)
    assert [batch["image"].shape for batch in shardwright.TorchLoader(loader)] == [(12, 8, 8, 3)]
assert len(list(shardwright.AudioLoader(shardwright.open(paths["audio_folder"]), 3))) == 2
assert len(list(shardwright.VideoLoader(shardwright.open(paths["video_sequences"]), 3, 2, 8))) == 2
assert [row["x"] for row in shardwright.open(paths["table"])] == [0.5, None] * 3
assert shardwright.open(paths["stock"], decode=True)[0]["image"].shape == (4, 4, 3)

def refusal(function):
    try:
        function()
    except shardwright.UsageError as error:
        return str(error)

assert "pip install tensorflow" in refusal(ds.to_tf)
for name in ("Builder", "WriteDataset"):
    assert "`pip install .`" in refusal(lambda: getattr(shardwright, name))
assert "`pip install .`" in refusal(lambda: ds.features)
path = paths["images"][0]
for command in (["inspect"], ["verify"], ["throughput", "--seconds=0.01"]):
    assert cli.main([*command, path]) == 0
for command in (["build", "image_folder", "."], ["convert", path, "--format=avro"]):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        assert cli.main([*command, "--data-dir=out"]) == 2
    assert "`pip install .`" in printed.getvalue(), printed.getvalue()
"""


@pytest.fixture
def datasets(gcs, s3, tmp_path):
    def build(name, **options):
        source = samples.write_files(tmp_path / name, inputs.FILES[name]())
        return samples.build(source, tmp_path / "built", find_builder(name), **options).path

    paths = {name: build(name) for name in ("audio_folder", "video_sequences", "table")}
    paths["images"] = [build("image_folder")]
    for url, config in {"gs://bucket/d": "avro", "s3://bucket/d": "array_record"}.items():
        for name, data in samples.contents(build("image_folder", config=config)).items():
            storage.write(f"{url}/{name}", data)
        paths["images"].append(url)
    example = {"image": np.zeros((4, 4, 3), np.uint8)}
    kind = builder_class({"image": F.Image()}, lambda *_: {"train": iter([(0, example)])})
    paths["stock"] = str(by_stock_tfds(kind, tmp_path / "stock").data_dir)
    return json.dumps(paths)


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "*.so", "benchmarks", "tests")
    return shutil.copytree(REPOSITORY, tmp_path / "checkout", ignore=ignored)


@pytest.mark.slow
def test_its_dependencies_are_enough(own_wheel, checkout, datasets, tmp_path):
    """This environment borrows exactly those from ours, and so needs no registry."""
    samples.run("python", "setup.py", "-q", "egg_info", cwd=checkout / "reading")
    described = (checkout / "reading/shardwright.egg-info/PKG-INFO").read_text()
    wanted = re.findall(r"(?m)^Requires-Dist: (.*)", described)
    packages = installed.needed_for([*wanted, "torch"])
    python = workers.environment_with(tmp_path / "env", own_wheel, packages=packages)
    samples.run(python, "-c", PROGRAM, datasets, cwd=tmp_path)


@pytest.mark.install
def test_the_command_in_the_manual(checkout, datasets, tmp_path):
    page = (REPOSITORY / "docs/frameworks.md").read_text()
    (command,) = re.findall(r"(?m)^pip install .*", page)
    samples.run(sys.executable, "-m", "venv", tmp_path / "env")
    # PYTHONPATH holds the guard that would keep pip from the registry.
    online = {**os.environ, "PYTHONPATH": "", "PIP_NO_COMPILE": "0"}
    python = tmp_path / "env/bin/python"
    samples.run(python, "-m", *command.split(), cwd=checkout, env=online, timeout=1800)
    samples.run(python, "-m", "pip", "check")
    assert "C extension" not in samples.run(python, "-c", PROGRAM, datasets, cwd=tmp_path).stderr
    shutil.rmtree(tmp_path / "env")  # Gigabytes.
