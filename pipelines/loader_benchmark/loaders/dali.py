"""NVIDIA DALI on the CPU, reading TFRecords by their indexes and decoding only the crop."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .job import AREA, ASPECT_RATIO, Batch, Epoch, Job

# DALI is imported by name, since its type stubs reject calls that its manual shows.
dali = importlib.import_module("nvidia.dali")
fn, tfrecord = dali.fn, importlib.import_module("nvidia.dali.tfrecord")


def load(job: Job) -> Epoch:
    @dali.pipeline_def(batch_size=job.batch_size, num_threads=job.workers, device_id=None)
    def images_and_labels() -> Any:
        example = fn.readers.tfrecord(
            path=job.files,
            index_path=[f"{job.path}/index/{os.path.basename(file)}.idx" for file in job.files],
            features={
                "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
                "label": tfrecord.FixedLenFeature((), tfrecord.int64, -1),
            },
            random_shuffle=True,
            initial_fill=4 * job.batch_size,
            pad_last_batch=True,  # This keeps an epoch from running into the next.
        )
        return _transform(example["image"], job), example["label"]

    pipeline = images_and_labels()
    pipeline.build()

    def epoch() -> Iterator[Batch]:
        for left in range(pipeline.epoch_size().popitem()[1], 0, -job.batch_size):
            images, labels = pipeline.run()
            yield np.asarray(images.as_tensor())[:left], labels.as_array()[:left]

    return epoch


def _transform(data: Any, job: Job) -> Any:
    linear = {"interp_type": dali.types.INTERP_LINEAR, "antialias": False}
    if job.workload != "crop":
        return fn.resize(fn.decoders.image(data), size=[job.size, job.size], **linear)
    crop = fn.decoders.image_random_crop(
        data, random_area=list(AREA), random_aspect_ratio=list(ASPECT_RATIO), num_attempts=10
    )
    image = fn.resize(crop, size=[job.size, job.size], **linear)
    return fn.flip(image, horizontal=fn.random.coin_flip())
