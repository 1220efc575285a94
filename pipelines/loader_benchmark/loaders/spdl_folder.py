"""An SPDL pipeline on threads, reading an image folder."""

import pathlib
import random
from collections.abc import Iterator

import numpy as np
from spdl.pipeline import PipelineBuilder

from .job import Batch, Epoch, Job
from .opencv_tools import labeled_files, transform


def load(job: Job) -> Epoch:
    files = list(labeled_files(job))

    def load_batch(batch: list[tuple[pathlib.Path, int]]) -> Batch:
        images = [transform(path.read_bytes(), job) for path, _ in batch]
        return np.stack(images), np.array([label for _, label in batch])

    def epoch() -> Iterator[Batch]:
        # A task is a whole batch, since the event loop would otherwise run for each image.
        order = random.sample(files, len(files))
        batches = (order[at : at + job.batch_size] for at in range(0, len(order), job.batch_size))
        stages = PipelineBuilder().add_source(batches).pipe(load_batch, concurrency=job.workers)
        pipeline = stages.add_sink(2 * job.workers).build(num_threads=job.workers)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch
