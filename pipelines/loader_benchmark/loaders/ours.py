"""Shardwright's readers: a loader for each kind of media, and `shardwright.open` for tables."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import shardwright

from .job import AUDIO_SAMPLES, VIDEO_FRAMES, Batch, Epoch, Job


def load(job: Job) -> Epoch:
    if job.workload == "table":
        dataset = shardwright.open(job.path, job.split, decode=True)
        return lambda: _rows(dataset, job)
    loader = _loader(shardwright.open(job.path, job.split), job)
    name = "video" if job.workload == "video" else job.feature
    return lambda: ((batch[name], job.label and batch[job.label]) for batch in loader)


def _loader(dataset: shardwright.Dataset, job: Job) -> Iterable[dict[str, Any]]:
    shared: dict[str, Any] = {"workers": job.workers, "feature": job.feature}
    if job.workload == "audio":
        shared |= {"shuffle": False, "seconds": 1, "sample_rate": AUDIO_SAMPLES, "mono": True}
        return shardwright.AudioLoader(dataset, job.batch_size, **shared)
    if job.workload == "video":
        shared |= {"shuffle": False, "start": "random", "crop": "none"}
        return shardwright.VideoLoader(dataset, job.batch_size, VIDEO_FRAMES, job.size, **shared)
    shared["crop"] = "random" if job.workload == "crop" else "none"
    return shardwright.ImageLoader(dataset, job.batch_size, job.size, **shared)


def _rows(dataset: shardwright.Dataset, job: Job) -> Iterator[Batch]:
    examples = iter(dataset)
    while batch := list(itertools.islice(examples, job.batch_size)):
        yield batch, None
