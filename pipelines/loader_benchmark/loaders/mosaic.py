"""MosaicML Streaming, on MDS files here or in a bucket, under a PyTorch DataLoader."""

import os
import tempfile
from collections.abc import Iterable
from typing import Any

from streaming import StreamingDataset

from .job import Batch, Epoch, Job
from .torch_tools import Transform, batches_of


class _Images(StreamingDataset):
    def __init__(self, job: Job, **places: str) -> None:
        super().__init__(**places, shuffle=True, batch_size=job.batch_size)
        self._transform = Transform(job).of_bytes

    def get_item(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        sample = super().get_item(*arguments, **options)
        return {"image": self._transform(sample["image"]), "label": sample["label"]}


def load(job: Job) -> Epoch:
    if "://" not in job.path:
        return batches_of(_Images(job, local=job.path), job, shuffle=False)  # It shuffles itself.
    if job.path.startswith("gs://") and os.environ.get("STORAGE_EMULATOR_HOST"):
        _do_without_credentials()
    images = _Images(job, remote=job.path, local=tempfile.mkdtemp())
    batches = batches_of(images, job, shuffle=False)

    def epoch() -> Iterable[Batch]:
        # It keeps what it has downloaded, so a later epoch would not stream.
        for shard in range(images.num_shards):
            images.evict_shard(shard)
        return batches()

    return epoch


def _do_without_credentials() -> None:
    """Unlike Google's client, MosaicML looks for credentials even if it is given an emulator."""
    import google.auth.credentials

    anonymous = google.auth.credentials.AnonymousCredentials()
    google.auth.default = lambda *_, **__: (anonymous, "emulator")
