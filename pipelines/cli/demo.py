"""`shardwright demo`: builds, verifies and measures sample images, with no network or account."""

import argparse
import pathlib
import shlex
import tempfile

from shardwright import storage
from shardwright.builders.image_folder import ImageFolder
from shardwright.errors import UsageError
from shardwright.util.terminal import tell

from .. import saved_throughput, throughput, verify
from .report import Report
from .sample_images import draw_folder
from .summaries import throughput_report, verify_report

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
    for name in ("tfrecord", "avro"):
        tell(f"Building and reading {name}")
        builder = ImageFolder(data_dir=data_dir, name="demo", config=name, shard_size="8MB")
        result = builder.build(images, overwrite=True)
        verified = verify_report(verify.run(result.path))
        if verified.failure:
            return verified
        measured = throughput_report(throughput.run(result.path, "train", seconds=_SECONDS))
        saved_throughput.save(result.path, measured.data)
        texts.append(f"{name}: {result.path}\n{verified.text}\n{measured.text}")
        datasets[name] = {**result.to_dict(), "throughput": measured.data}
    return Report("\n\n".join([*texts, closing_line]), {"datasets": datasets})
