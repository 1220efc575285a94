"""PyTorch's ImageFolder."""

import pathlib
from typing import Any

from torchvision.datasets import ImageFolder

from .job import Epoch, Job
from .torch_tools import Transform, batches_of


class _Folder(ImageFolder):
    def __getitem__(self, index: int) -> dict[str, Any]:
        image, label = super().__getitem__(index)
        return {"image": image, "label": label}


def load(job: Job) -> Epoch:
    transform = Transform(job).of_bytes
    return batches_of(
        _Folder(job.path, transform, loader=lambda path: pathlib.Path(path).read_bytes()), job
    )
