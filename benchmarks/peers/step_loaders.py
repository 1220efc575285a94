"""Reads one epoch of windows of robot steps, and prints its seconds. benchmarks.steps runs it."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

BATCH_SIZE = 64
CAMERAS = ("observation/image", "observation/wrist_image")
OFFSETS = {**dict.fromkeys((*CAMERAS, "observation/state"), range(-1, 1)), "action": range(8)}

Batches = Callable[[str, str, str], Iterable[dict[str, Any]]]


def step_loader() -> Batches:
    from shardwright import StepLoader, open

    def batches(path: str, split: str, cache: str) -> Iterable[dict[str, Any]]:
        return StepLoader(open(path, split, cache_dir=cache), OFFSETS, BATCH_SIZE)

    return batches


def tf_data() -> Batches:
    """Episodes with their frames still encoded, a gather, a shuffle and a parallel decode."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def windows(episode: dict[str, Any]) -> dict[str, Any]:
        steps = episode["steps"]
        steps = {"action": steps["action"]} | {
            f"observation/{name}": values for name, values in steps["observation"].items()
        }
        length = tf.shape(steps["action"])[0]
        found = {}
        for name, offsets in OFFSETS.items():
            wanted = tf.range(length)[:, None] + list(offsets)
            present = tf.clip_by_value(wanted, 0, length - 1)
            found[name] = tf.gather(steps[name], present)
            found[f"{name}_is_pad"] = wanted != present
        return found

    def decode(window: dict[str, Any]) -> dict[str, Any]:
        for name in CAMERAS:
            files = tf.unstack(window[name], len(OFFSETS[name]))
            frames = [tf.io.decode_image(each, 3, expand_animations=False) for each in files]
            window[name] = tf.stack(frames)
        return window

    def batches(path: str, split: str, cache: str) -> Iterable[dict[str, Any]]:
        episodes = tfds.builder_from_directory(path).as_dataset(
            split, shuffle_files=True, decoders={"steps": tfds.decode.SkipDecoding()}
        )
        steps = episodes.map(windows, tf.data.AUTOTUNE).unbatch().shuffle(10_000)
        decoded = steps.map(decode, tf.data.AUTOTUNE, deterministic=False)
        return decoded.batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE)

    return batches


if __name__ == "__main__":
    make_batches = {"step_loader": step_loader, "tf_data": tf_data}[sys.argv[1]]()
    started = time.perf_counter()
    for batch in make_batches(*sys.argv[2:]):
        assert tuple(batch[CAMERAS[0]].shape[1:]) == (2, 128, 128, 3)
    print(time.perf_counter() - started)
