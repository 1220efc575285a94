"""Times an epoch of windows of robot steps, in `StepLoader` and in the usual tf.data pipeline.

A window has two frames of each of two cameras, two states and eight actions. Each run is a new
process with an empty cache, and its time includes opening the dataset and making the index.
"""

import argparse
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

import shardwright
from benchmarks import measure, workloads

STEPS, SIDE = 100, 128
_CAMERAS = ("image", "wrist_image")
_LEAST_RATIO, _MOST_MB = 2, 500


class Episodes(tfds.core.GeneratorBasedBuilder):
    """Each camera pans over a photo."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self, photos: Sequence[pathlib.Path], count: int, encoding: str, **options: Any
    ) -> None:
        self._photos, self._count, self._encoding = photos, count, encoding
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        features = tfds.features
        observation = {
            name: features.Image(shape=(SIDE, SIDE, 3), encoding_format=self._encoding)
            for name in _CAMERAS
        }
        step = {
            "observation": {**observation, "state": features.Tensor(shape=(10,), dtype=np.float32)},
            "action": features.Tensor(shape=(7,), dtype=np.float32),
            "reward": features.Scalar(dtype=np.float32),
            "is_first": features.Scalar(dtype=np.bool_),
            "is_last": features.Scalar(dtype=np.bool_),
            "language_instruction": features.Text(),
        }
        episode = features.FeaturesDict({"steps": features.Dataset(step)})
        return tfds.core.DatasetInfo(builder=self, features=episode)

    def _split_generators(self, dl_manager: object) -> dict[str, Iterator[tuple[int, object]]]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, object]]:
        for number in range(self._count):
            yield number, {"steps": list(self._steps(number))}

    def _steps(self, episode: int) -> Iterator[dict[str, object]]:
        random = np.random.default_rng(episode)
        scenes = {}
        for number, name in enumerate(_CAMERAS, len(_CAMERAS) * episode):
            with Image.open(self._photos[number % len(self._photos)]) as photo:
                scenes[name] = np.asarray(photo.convert("RGB").resize((232, 180)))
        for step in range(STEPS):
            part = slice(step // 2, step // 2 + SIDE), slice(step, step + SIDE)
            frames = {name: scene[part] for name, scene in scenes.items()}
            yield {
                "observation": {**frames, "state": random.standard_normal(10, np.float32)},
                "action": random.standard_normal(7, np.float32),
                "reward": float(step == STEPS - 1),
                "is_first": step == 0,
                "is_last": step == STEPS - 1,
                "language_instruction": "move the camera to the right",
            }


def run(contender: str, dataset: pathlib.Path, split: str = "train") -> measure.Run:
    """Returns a run whose seconds leave out the imports."""
    with tempfile.TemporaryDirectory() as cache:
        module = "benchmarks.peers.step_loaders"
        found = measure.run([sys.executable, "-m", module, contender, dataset, split, cache])
    return found._replace(seconds=float(found.output.split()[-1]))


def compare(dataset: pathlib.Path, encoding: str, windows: int, rounds: int) -> None:
    workloads.warm(dataset)
    runs: dict[str, list[measure.Run]] = {"step_loader": [], "tf_data": []}
    for _ in range(rounds):
        for contender, its_runs in runs.items():
            its_runs.append(run(contender, dataset))
    for contender, its_runs in runs.items():
        rates = measure.median_and_range([windows / each.seconds for each in its_runs], 0)
        peak = max(each.peak_mb for each in its_runs)
        print(f"{encoding}, {contender}: {rates} windows a second, in {peak:,.0f} MB")
    ours, theirs = (statistics.median(each.seconds for each in its) for its in runs.values())
    ratio, peak = theirs / ours, max(each.peak_mb for each in runs["step_loader"])
    measure.print_target(f"{encoding}, times tf.data's rate", ratio, ratio >= _LEAST_RATIO)
    measure.print_target(f"{encoding}, MB", peak, peak < _MOST_MB)
    quarter = run("step_loader", dataset, "train[:25%]").peak_mb
    print(f"{encoding}, step_loader on a quarter of the episodes: {quarter:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()
    for encoding in ("jpeg", "png"):
        data_dir = arguments.work.resolve() / f"episodes-{arguments.episodes}-{encoding}"
        dataset = data_dir / "episodes" / "1.0.0"
        if not dataset.exists():
            photos = workloads.photos(arguments.photos)
            shardwright.build(Episodes(photos, arguments.episodes, encoding, data_dir=data_dir))
        compare(dataset, encoding, arguments.episodes * STEPS, arguments.rounds)


if __name__ == "__main__":
    main()
