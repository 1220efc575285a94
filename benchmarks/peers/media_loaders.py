"""Prints the seconds of one epoch of a loader. Usage: media_loaders LOADER PATH [NUMBER]

Our loaders and tf.data read a dataset. The other peers read the files from which it was built. Each
has a thread for every core, and each thread of theirs makes whole batches, as ours do.
"""

import glob
import os
import random
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import shardwright
from shardwright.media.image import crops

BATCH, SMALL_IMAGE_BATCH, CLIP_BATCH = 32, 256, 8
FRAMES, CLIP_SIZE, CLIP_EPOCHS = 16, 112, 4
SAMPLE_RATE = 16_000
Epoch = Callable[[], Iterable[Any]]


def time_epochs(epoch: Epoch, examples: int, epochs: int = 1) -> float:
    next(iter(epoch()))  # The first use loads code.
    started = time.perf_counter()
    count = sum(len(batch) for _ in range(epochs) for batch in epoch())
    seconds = time.perf_counter() - started
    if count != examples * epochs:
        raise SystemExit(f"The loader gave {count} examples, and not {examples * epochs}")
    return seconds / epochs


def _image_batch(size: int) -> int:
    return BATCH if size > 64 else SMALL_IMAGE_BATCH


def image_loader(path: str, size: int) -> float:
    dataset = shardwright.open(path, features=["image", "label"])
    loader = shardwright.ImageLoader(dataset, _image_batch(size), size)
    return time_epochs(lambda: (batch["image"] for batch in loader), len(dataset))


def tf_data(path: str, size: int) -> float:
    """It parses in batches, and one parallel map decodes only the crop of a JPEG."""
    import tensorflow as tf

    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    is_png = shardwright.open(path)[0]["image"].startswith(b"\x89PNG")

    def random_box(shape: Any) -> Any:
        return tf.image.sample_distorted_bounding_box(
            shape, tf.zeros([0, 0, 4]), min_object_covered=0, use_image_if_no_bounding_boxes=True
        )[:2]

    def decode(example: dict[str, Any]) -> Any:
        if is_png:
            whole = tf.io.decode_png(example["image"], channels=3)
            image = tf.slice(whole, *random_box(tf.shape(whole)))
        else:
            start, extent = random_box(tf.io.extract_jpeg_shape(example["image"]))
            window = tf.concat([start[:2], extent[:2]], 0)
            image = tf.io.decode_and_crop_jpeg(example["image"], window, channels=3)
        image = tf.image.resize(tf.image.random_flip_left_right(image), (size, size))
        return image, example["label"]

    auto = tf.data.AUTOTUNE
    batches = (
        tf.data.TFRecordDataset(glob.glob(f"{path}/*.tfrecord-*"), num_parallel_reads=auto)
        .shuffle(1_000)
        .batch(_image_batch(size))
        .map(lambda records: tf.io.parse_example(records, features), auto)
        .unbatch()
        .map(decode, auto, deterministic=False)
        .batch(_image_batch(size))
        .prefetch(auto)
    )
    return time_epochs(lambda: (images for images, _ in batches), len(shardwright.open(path)))


def audio_loader(path: str, seconds: int) -> float:
    dataset = shardwright.open(path)
    loader = shardwright.AudioLoader(dataset, BATCH, seconds=seconds or None)
    return time_epochs(lambda: (batch["audio"] for batch in loader), len(dataset))


def video_loader(path: str) -> float:
    dataset = shardwright.open(path)
    loader = shardwright.VideoLoader(dataset, CLIP_BATCH, FRAMES, CLIP_SIZE)
    return time_epochs(lambda: (batch["video"] for batch in loader), len(dataset), CLIP_EPOCHS)


def _on_threads(files: list[str], batch_size: int, make: Callable[[list[str]], Any]) -> Epoch:
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def epoch() -> Iterable[Any]:
        order = random.sample(files, len(files))
        return pool.map(
            make, (order[at : at + batch_size] for at in range(0, len(order), batch_size))
        )

    return epoch


def soundfile_threads(folder: str, seconds: int) -> float:
    import soundfile

    def make(paths: list[str]) -> np.ndarray:
        opened = [soundfile.SoundFile(path) for path in paths]
        length = seconds * SAMPLE_RATE or max(file.frames for file in opened)
        batch = np.zeros((len(opened), length), np.float32)
        for row, file in zip(batch, opened, strict=True):
            with file:
                if file.frames > length:
                    file.seek(random.randint(0, file.frames - length))
                file.read(out=row[: file.frames])
        return batch

    files = glob.glob(f"{folder}/**/*.flac", recursive=True)
    return time_epochs(_on_threads(files, BATCH, make), len(files))


def pyav_threads(folder: str) -> float:
    """It seeks in the files, and converts only the clip's frames."""
    import cv2

    cv2.setNumThreads(0)
    files = glob.glob(f"{folder}/*.mp4")
    return time_epochs(_on_threads(files, CLIP_BATCH, _clips), len(files), CLIP_EPOCHS)


def _clips(paths: list[str]) -> np.ndarray:
    import av
    import cv2
    from av.video.reformatter import VideoReformatter

    batch = np.empty((len(paths), FRAMES, CLIP_SIZE, CLIP_SIZE, 3), np.uint8)
    for clip, path in zip(batch, paths, strict=True):
        with av.open(path) as file:
            stream: Any = file.streams.video[0]
            stream.codec_context.thread_count = 1
            period = stream.duration // stream.frames
            start = stream.start_time + period * random.randint(0, stream.frames - FRAMES)
            file.seek(start, stream=stream)
            frames = (frame for frame in file.decode(video=0) if (frame.pts or 0) >= start)
            draws = [random.random() for _ in range(crops.DRAWS)]
            left, top, right, bottom = crops.random_box(draws, stream.width, stream.height)
            flip, reformatter = random.random() < 0.5, VideoReformatter()
            for out in clip:
                pixels = reformatter.reformat(next(frames), format="rgb24", threads=1).to_ndarray()
                cv2.resize(pixels[top:bottom, left:right], (CLIP_SIZE, CLIP_SIZE), out)
                if flip:
                    cv2.flip(out, 1, out)
    return batch


if __name__ == "__main__":
    loader_name, where, *numbers = sys.argv[1:]
    print(globals()[loader_name](where, *map(int, numbers)))
