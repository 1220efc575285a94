"""Grain on threads, reading an uncompressed ArrayRecord file of raw labels and images."""

import itertools
import pathlib
from collections.abc import Iterator

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from .job import Batch, Epoch, Job
from .opencv_tools import labeled_files, transform

_LABEL_SIZE = 8


def load(job: Job) -> Epoch:
    def decode(record: bytes) -> tuple[np.ndarray, int]:
        return transform(memoryview(record)[_LABEL_SIZE:], job), int.from_bytes(
            record[:_LABEL_SIZE]
        )

    source = grain.sources.ArrayRecordDataSource(str(_records(job)))
    options = grain.ReadOptions(num_threads=job.workers, prefetch_buffer_size=2 * job.workers)
    seeds = itertools.count()

    def epoch() -> Iterator[Batch]:
        examples = grain.MapDataset.source(source).shuffle(next(seeds)).map(decode)
        # Batching first gives each thread a whole batch, which is faster than single examples.
        return iter(examples.batch(job.batch_size).to_iter_dataset(options))

    return epoch


def _records(job: Job) -> pathlib.Path:
    path = pathlib.Path(job.scratch, "images.array_record")
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        writer = ArrayRecordWriter(str(unfinished), "group_size:1,uncompressed")
        for file, label in labeled_files(job):
            writer.write(label.to_bytes(_LABEL_SIZE) + file.read_bytes())
        writer.close()
        unfinished.rename(path)
    return path
