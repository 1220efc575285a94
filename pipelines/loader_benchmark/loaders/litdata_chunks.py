"""LitData on local chunks of the images' own bytes, under its DataLoader."""

import pathlib
import random
import shutil
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache

from .job import Epoch, Job
from .opencv_tools import labeled_files, transform


class _Images(StreamingDataset):
    def __init__(self, job: Job) -> None:
        super().__init__(str(_chunks(job)), shuffle=True, drop_last=False)
        self._job = job

    def __getitem__(self, index: Any) -> Any:
        data, label = super().__getitem__(index)
        return transform(data, self._job), label


def load(job: Job) -> Epoch:
    loader = StreamingDataLoader(
        _Images(job),
        batch_size=job.batch_size,
        num_workers=job.workers,
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    return lambda: loader


def _chunks(job: Job) -> pathlib.Path:
    folder = pathlib.Path(job.scratch, "chunks")
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        cache, files = Cache(str(unfinished), chunk_bytes="64MB"), list(labeled_files(job))
        for number, (file, label) in enumerate(random.Random(0).sample(files, len(files))):
            cache[number] = file.read_bytes(), label
        cache.done()
        cache.merge()
        unfinished.rename(folder)
    return folder
