"""Hugging Face Datasets, on an image folder and on Parquet, under a PyTorch DataLoader."""

import glob
import os
import pathlib
from typing import Any

import datasets

from .job import Epoch, Job
from .torch_tools import Transform, batches_of


def load(job: Job) -> Epoch:
    common = {"split": "train", "cache_dir": job.scratch}
    if job.loader == "hf-folder":
        pattern = os.path.join(glob.escape(job.path), "*", "*")
        rows = datasets.load_dataset("imagefolder", data_files=pattern, drop_labels=False, **common)
    else:
        files = list(map(glob.escape, job.files))
        rows = datasets.load_dataset("parquet", data_files=files, **common)
    # Its own decoding, with Pillow, is slower than the transform's.
    rows = rows.select_columns(["image", "label"])
    rows = rows.cast_column("image", datasets.Image(decode=False))
    transform = Transform(job).of_bytes

    def prepare(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        stored = (
            each["bytes"] or pathlib.Path(each["path"]).read_bytes() for each in batch["image"]
        )
        return {"image": list(map(transform, stored)), "label": batch["label"]}

    return batches_of(rows.with_transform(prepare), job)
