"""Times `shardwright adopt` against reading the same files, from a cold disk.

Stock TFDS builds one shard of each dataset, and copies of it make up the rest.
"""

import argparse
import contextlib
import io
import json
import os
import pathlib
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from benchmarks import measure
from shardwright.storage import local

MAX_RATIO = 2
STEPS = 100
COMMAND = pathlib.Path(sys.executable).with_name("shardwright")
PLAIN_READ = """
import sys
from concurrent.futures import ThreadPoolExecutor
def read(path):
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass
list(ThreadPoolExecutor().map(read, sys.argv[1:]))
"""
# It checks each record's checksum, and parses nothing.
RECORD_READ = """
import sys, tensorflow as tf
records = tf.data.TFRecordDataset(sys.argv[1:], None, 1 << 20, tf.data.AUTOTUNE)
records.batch(16).map(tf.size).reduce(0, tf.add)
"""


def photos(files: list[pathlib.Path]) -> tuple[Mapping[str, Any], Iterable[Any]]:
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=10)}
    return features, ({"image": file, "label": n % 10} for n, file in enumerate(files))


def episodes(files: list[pathlib.Path]) -> tuple[Mapping[str, Any], Iterable[Any]]:
    from PIL import Image

    frames = []
    for file in files[:STEPS]:
        frame = io.BytesIO()
        Image.open(file).convert("RGB").resize((128, 128)).save(frame, "PNG")
        frames.append(frame.getvalue())
    action = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    step = {"image": tfds.features.Image(shape=(128, 128, 3)), "action": action}
    steps = [{"image": frame, "action": np.ones(7, np.float32)} for frame in frames]
    return {"steps": tfds.features.Dataset(step)}, [{"steps": steps}] * 20


def build(folder: str, features: Mapping[str, Any], examples: Iterable[Any], size: int) -> str:
    """Returns the folder of a stock dataset of about `size` bytes."""

    class Stock(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> tfds.core.DatasetInfo:
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager: object) -> dict[str, Iterator[Any]]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator[Any]:
            return enumerate(examples)

    builder = Stock(data_dir=folder)
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=1))
    path = pathlib.Path(builder.data_dir)
    (shard,) = path.glob("*-of-00001")
    count = max(2, size // shard.stat().st_size)
    for number in range(count):
        shutil.copy(shard, path / f"stock-train.tfrecord-{number:05}-of-{count:05}")
    shard.unlink()
    info = json.loads((path / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] *= count
    (path / "dataset_info.json").write_text(json.dumps(info))
    os.sync()
    return str(path)


def cold_seconds(command: list[object], shards: list[pathlib.Path]) -> float:
    for shard in shards:
        local.evict(str(shard))
    return measure.run(command).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=pathlib.Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of each dataset")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # noqa: SLF001
    tfds.disable_progress_bar()
    found = options.photos.rglob("*")
    files = sorted(file for file in found if file.suffix.lower() in (".jpg", ".jpeg"))[:500]
    for make in (photos, episodes):
        with tempfile.TemporaryDirectory() as folder:
            path = build(folder, *make(files), int(options.gigabytes * 1e9))
            shards = sorted(pathlib.Path(path).glob("*-of-*"))
            commands: dict[str, list[object]] = {
                "adopt": [COMMAND, "adopt", path, "--overwrite"],
                "a plain read": [sys.executable, "-c", PLAIN_READ, *shards],
                "tf.data's read": [sys.executable, "-c", RECORD_READ, *shards],
            }
            seconds: dict[str, list[float]] = {name: [] for name in commands}
            for _ in range(options.rounds):
                for name, command in commands.items():
                    seconds[name].append(cold_seconds(command, shards))
        for name, its in seconds.items():
            print(f"{make.__name__}, {name}: {measure.median_and_range(its)} s")
        ours = statistics.median(seconds.pop("adopt"))
        for name, its in seconds.items():
            ratio = ours / statistics.median(its)
            claim = f"{make.__name__}: adopting takes at most {MAX_RATIO}x as long as {name}"
            measure.print_target(claim, ratio, ratio <= MAX_RATIO)


if __name__ == "__main__":
    main()
