"""MosaicML Streaming, on local MDS files, under a PyTorch DataLoader."""

from typing import Any

from streaming import StreamingDataset

from .job import Epoch, Job
from .torch_tools import Transform, batches_of


class _Images(StreamingDataset):
    def __init__(self, job: Job) -> None:
        super().__init__(local=job.path, shuffle=True, batch_size=job.batch_size)
        self._transform = Transform(job).of_bytes

    def get_item(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        sample = super().get_item(*arguments, **options)
        return {"image": self._transform(sample["image"]), "label": sample["label"]}


def load(job: Job) -> Epoch:
    return batches_of(_Images(job), job, shuffle=False)  # It shuffles by itself.
