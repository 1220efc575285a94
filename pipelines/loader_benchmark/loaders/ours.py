"""Shardwright's readers: ImageLoader for images, and `shardwright.open` for the rest."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

import shardwright
from shardwright import concurrency

from .job import AUDIO_SAMPLES, VIDEO_FRAMES, Batch, Epoch, Job


def load(job: Job) -> Epoch:
    if job.workload in ("resize", "crop"):
        return _images(job)
    dataset = shardwright.open(job.path, job.split, decode=True)
    if job.workload == "table":
        return lambda: _rows(dataset, job)
    cv2.setNumThreads(0)
    return lambda: _clips(dataset, job, _audio_clip if job.workload == "audio" else _video_clip)


def _images(job: Job) -> Epoch:
    loader = shardwright.ImageLoader(
        shardwright.open(job.path, job.split),
        job.batch_size,
        job.size,
        workers=job.workers,
        crop="random" if job.workload == "crop" else "none",
    )
    return lambda: ((batch[job.feature], job.label and batch[job.label]) for batch in loader)


def _rows(dataset: shardwright.Dataset, job: Job) -> Iterator[Batch]:
    examples = iter(dataset)
    while batch := list(itertools.islice(examples, job.batch_size)):
        yield batch, None


def _clips(
    dataset: shardwright.Dataset, job: Job, clip: Callable[[Any, Job], np.ndarray]
) -> Iterator[Batch]:
    def one(index: int) -> tuple[np.ndarray, Any]:
        example = dataset[index]
        return clip(example[job.feature], job), job.label and example[job.label]

    loaded = concurrency.ordered_map(one, range(len(dataset)), job.workers)
    while batch := list(itertools.islice(loaded, job.batch_size)):
        clips, labels = zip(*batch, strict=True)
        yield np.stack(clips), np.array(labels) if job.label else None


def _audio_clip(samples: np.ndarray, job: Job) -> np.ndarray:
    first_channel = samples if samples.ndim == 1 else samples[:, 0]
    start = random.randint(0, max(0, len(first_channel) - AUDIO_SAMPLES))
    window = first_channel[start : start + AUDIO_SAMPLES]
    return np.pad(window, (0, AUDIO_SAMPLES - len(window)))


def _video_clip(frames: Any, job: Job) -> np.ndarray:
    start = random.randint(0, max(0, len(frames) - VIDEO_FRAMES))
    chosen = (frames[min(start + n, len(frames) - 1)] for n in range(VIDEO_FRAMES))
    return np.stack([cv2.resize(frame, (job.size, job.size)) for frame in chosen])
