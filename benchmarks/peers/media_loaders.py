"""The contenders of benchmarks/loaders.py that `shardwright throughput --loaders` lacks.

The harness of that command runs this script. The peers read the files from which the dataset was
built, in the folder `$SOURCES/<workload>`.
"""

import os
import pathlib
import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import av
import cv2
import numpy as np
import soundfile
from av.video.reformatter import VideoReformatter

import shardwright
from shardwright.media.image import crops

FRAMES = 16
Epoch = Callable[[], Iterable[tuple[Any, Any]]]


def load(job: Any) -> Epoch:
    cv2.setNumThreads(0)
    return _ours(job) if job.loader.startswith("ours") else _on_threads(job)


def _ours(job: Any) -> Epoch:
    dataset, size = shardwright.open(job.path), job.batch_size
    loader: Iterable[dict[str, Any]]
    if job.workload == "crop":
        name, loader = "image", shardwright.ImageLoader(dataset, size, job.size, antialias=True)
    elif job.workload == "audio":
        seconds = 1.0 if job.loader == "ours-windows" else None
        name, loader = "audio", shardwright.AudioLoader(dataset, size, seconds=seconds)
    else:
        name, loader = "video", shardwright.VideoLoader(dataset, size, FRAMES, job.size)
    return lambda: ((batch[name], job.label and batch[job.label]) for batch in loader)


def _on_threads(job: Any) -> Epoch:
    """Each thread makes whole batches, as ours do."""
    files = sorted(map(str, pathlib.Path(os.environ["SOURCES"], job.workload).iterdir()))
    make = {"soundfile": _padded, "soundfile-windows": _windows, "pyav": _clips}[job.loader]
    pool = ThreadPoolExecutor(job.workers)

    def epoch() -> Iterable[tuple[Any, Any]]:
        order = random.sample(files, len(files))
        batches = (order[at : at + job.batch_size] for at in range(0, len(order), job.batch_size))
        return pool.map(lambda paths: (make(paths, job), None), batches)

    return epoch


def _padded(paths: list[str], job: Any) -> np.ndarray:
    files = [soundfile.SoundFile(path) for path in paths]
    batch = np.zeros((len(files), max(file.frames for file in files)), np.float32)
    for row, file in zip(batch, files, strict=True):
        with file:
            file.read(out=row[: file.frames])
    return batch


def _windows(paths: list[str], job: Any) -> np.ndarray:
    batch = np.zeros((len(paths), 16_000), np.float32)
    for row, path in zip(batch, paths, strict=True):
        with soundfile.SoundFile(path) as file:
            file.seek(random.randint(0, max(0, file.frames - len(row))))
            file.read(out=row)
    return batch


def _clips(paths: list[str], job: Any) -> np.ndarray:
    batch = np.empty((len(paths), FRAMES, job.size, job.size, 3), np.uint8)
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
                cv2.resize(pixels[top:bottom, left:right], (job.size, job.size), out)
                if flip:
                    cv2.flip(out, 1, out)
    return batch
