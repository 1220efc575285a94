"""The transform and the DataLoader that PyTorch, Hugging Face, Ray and MosaicML share."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import io as image_io
from torchvision.transforms import v2

from .job import AREA, ASPECT_RATIO, Epoch, Job


class Transform:
    """Works on uint8 tensors, which is torchvision's fast path."""

    def __init__(self, job: Job) -> None:
        size = (job.size, job.size)
        crop = v2.RandomResizedCrop(size, AREA, ASPECT_RATIO, antialias=False)
        self._steps = (
            [crop, v2.RandomHorizontalFlip()]
            if job.workload == "crop"
            else [v2.Resize(size, antialias=False)]
        )

    def of_pixels(self, image: torch.Tensor) -> torch.Tensor:
        """The channels come first in both the argument and the result."""
        for step in self._steps:
            image = step(image)
        return image

    def of_bytes(self, data: bytes) -> torch.Tensor:
        return self.of_pixels(_decode(data))


def _decode(data: bytes) -> torch.Tensor:
    # torchvision's decoder is quicker than Pillow's, but is due to be removed.
    if hasattr(image_io, "decode_image"):
        return image_io.decode_image(torch.frombuffer(data, dtype=torch.uint8), mode="RGB")
    return torch.from_numpy(np.array(Image.open(io.BytesIO(data)).convert("RGB"))).permute(2, 0, 1)


def batches_of(dataset: Any, job: Job, shuffle: bool = True) -> Epoch:
    """`dataset` gives dicts of "image" and "label"."""
    loader = torch.utils.data.DataLoader(
        dataset,
        job.batch_size,
        shuffle=shuffle,
        num_workers=job.workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: ((batch["image"], batch["label"]) for batch in loader)
