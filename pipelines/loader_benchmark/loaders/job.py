"""What a loader is asked to do. Only the input differs between loaders."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

AREA = (0.05, 1.0)
ASPECT_RATIO = (0.75, 1.33)
AUDIO_SAMPLES = 16_000
VIDEO_FRAMES = 8

# A batch is the data, with the labels if there are any.
Batch = tuple[Any, Any]
Epoch = Callable[[], Iterable[Batch]]


class Job(NamedTuple):
    loader: str
    workload: str  # "resize" or "crop" for images; else "audio", "video" or "table".
    batch_size: int
    size: int
    workers: int
    examples: int
    feature: str  # The feature that holds the media.
    label: str | None
    all_jpeg: bool
    path: str  # The input's folder.
    split: str | None
    files: list[str]
    scratch: str  # A folder that only this loader uses.
