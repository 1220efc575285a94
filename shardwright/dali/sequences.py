"""An external source of clips, for the records that DALI's own reader cannot see into."""

from typing import Any

import numpy as np

import shardwright
from shardwright.errors import UsageError
from shardwright.readers.dataset import Dataset
from shardwright.schema import Example, Field
from shardwright.settings import require_choice, require_whole

_ARRAY_TYPES = {"int": np.int64, "float": np.float32, "double": np.float64, "bool": np.bool_}


class SequenceSource:
    """A clip from each video, for DALI, which cannot see the lists of a SequenceExample.

    Call `outputs()` within a pipeline's definition. An epoch has each video once, over all shards.

    Args:
      dataset: whose top-level lists have an element for each frame.
      frames: the length of a clip. A shorter video repeats its last frame.
      start: where a clip starts: at "random", or at the "first" frame.
      shard_id, num_shards: which of so many processes this is.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        frames: int,
        *,
        start: str = "random",
        shuffle: bool = True,
        seed: int = 0,
        shard_id: int = 0,
        num_shards: int = 1,
    ) -> None:
        for name, value in {
            "batch_size": batch_size,
            "frames": frames,
            "num_shards": num_shards,
        }.items():
            require_whole(name, value)
        require_whole("seed", seed, least=0)
        require_choice("shard_id", str(shard_id), list(map(str, range(num_shards))))
        require_choice("start", start, ("random", "first"))
        steps = [field for field in dataset._fields if field.packing == "steps"]
        self._lists = [f.name for f in steps or dataset._fields if f.kind == "list"]
        if not self._lists:
            raise UsageError(f"{dataset.path} has no lists of frames")
        self._dataset, self._batch_size, self._frames = dataset, batch_size, frames
        self._start, self._shuffle, self._seed = start, shuffle, seed
        self._share = slice(shard_id, None, num_shards)
        self._fields = [field for field in dataset._fields if self._width(field)]

    def outputs(self, **options: Any) -> dict[str, Any]:
        """The nodes of `fn.external_source`, which takes the `options`, by feature.

        Encoded frames are a list of nodes. A list of numbers for each frame is its values and the
        number of them in each frame. Lists of strings for each frame, and nulls, are left out.
        """
        from nvidia.dali import fn

        count = sum(map(self._width, self._fields))
        nodes = iter(fn.external_source(self, count, batch=True, batch_info=True, **options))
        found = {}
        for field in self._fields:
            its = [next(nodes) for _ in range(self._width(field))]
            is_one = (
                field.kind != "list"
                or field.element.held_as in _ARRAY_TYPES
                or field.name not in self._lists
            )
            found[field.name] = its[0] if is_one else its
        return found

    def __call__(self, batch: Any) -> list[list[np.ndarray]]:
        order = np.arange(len(self._dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, batch.epoch_idx]).shuffle(order)
        first = batch.iteration * self._batch_size
        chosen = order[self._share][first : first + self._batch_size].tolist()
        if not chosen:
            raise StopIteration
        samples = [self._sample(index, batch.epoch_idx) for index in chosen]
        return list(map(list, zip(*samples, strict=True)))

    def _width(self, field: Field) -> int:
        """How many outputs it has."""
        value = field.element if field.kind == "list" else field
        leaf = value.element if value.kind == "list" else value
        if (
            field.nullable
            or value.nullable
            or leaf.nullable
            or leaf.children
            or leaf.kind == "tensor"
        ):
            return 0
        if leaf.held_as in _ARRAY_TYPES:
            return 2 if value is not leaf and field.name in self._lists else int(value is leaf)
        is_per_frame = field.name in self._lists and value is leaf
        return self._frames if is_per_frame else int(field is leaf)

    def _sample(self, index: int, epoch: int) -> list[np.ndarray]:
        video: Example = self._dataset._stored(index)
        lengths = {len(video[f.name]) for f in self._fields if f.name in self._lists}
        if len(lengths) != 1 or not min(lengths):
            problem = shardwright.BadInputError("its lists are empty, or differ in length")
            raise self._dataset._undecodable(index, problem)
        (count,) = lengths
        room = max(0, count - self._frames) if self._start == "random" else 0
        start = int(np.random.default_rng([self._seed, epoch, index]).integers(room + 1))
        places = [min(place, count - 1) for place in range(start, start + self._frames)]
        arrays = []
        for field in self._fields:
            value = video[field.name]
            arrays += _arrays(
                field, [value[p] for p in places] if field.name in self._lists else value
            )
        return arrays


def _arrays(field: Field, value: Any) -> list[np.ndarray]:
    element = field.element if field.kind == "list" else field
    if element.kind == "list":
        flat = [each for frame in value for each in frame]
        counts = np.array(list(map(len, value)), np.int64)
        return [np.array(flat, _ARRAY_TYPES[element.element.held_as]), counts]
    if element.held_as in _ARRAY_TYPES:
        return [np.array(value, _ARRAY_TYPES[element.held_as])]
    strings = value if field.kind == "list" else [value]
    return [np.frombuffer(s.encode() if isinstance(s, str) else s, np.uint8) for s in strings]
