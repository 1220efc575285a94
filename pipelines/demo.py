"""`shardwright demo`: the whole job on sample images, with no network or account."""

import argparse
import pathlib
import shlex
import tempfile

from shardwright import formats, storage
from shardwright.errors import UsageError
from shardwright.terminal import tell

from . import last_throughput, throughput, verify
from .find_builder import find_builder
from .report import Report
from .sample_images import draw_folder

_PER_CLASS = {"train": 100, "test": 20}
_SECONDS = 1


def run(options: argparse.Namespace) -> Report:
    if not options.data_dir:
        with tempfile.TemporaryDirectory(prefix="shardwright-demo-") as folder:
            return _demo(folder, "The files were temporary; pass --data-dir to keep them.")
    if "://" in options.data_dir:
        raise UsageError("The demo runs on this machine alone; give a local --data-dir")
    folder = storage.absolute(options.data_dir)
    dataset = shlex.quote(storage.join(folder, "demo/tfrecord/1.0.0"))
    next_step = f"shardwright inspect {dataset} --html page.html"
    return _demo(folder, f"The images and both datasets are in {folder}. Next:\n  {next_step}")


def _demo(data_dir: str, closing_line: str) -> Report:
    images = pathlib.Path(data_dir, "demo_images")
    tell("Drawing sample images")
    draw_folder(images, _PER_CLASS)
    texts, datasets = [], {}
    for name in formats.NAMES:
        tell(f"Building and reading {name}")
        builder = find_builder("image_folder")(
            data_dir=data_dir, name="demo", config=name, shard_size="8MB"
        )
        result = builder.build(images, overwrite=True)
        checked = verify.check(result.path)
        if checked.failure:
            return checked
        rates = throughput.measure(result.path, "train", _SECONDS)
        last_throughput.keep(result.path, rates.data)
        texts.append(f"{name}: {result.path}\n{checked.text}\n{rates.text}")
        datasets[name] = {**result.to_dict(), "throughput": rates.data}
    return Report("\n\n".join([*texts, closing_line]), {"datasets": datasets})
