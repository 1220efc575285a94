"""Epochs that ranks and DataLoader workers share out, and that resume from a saved state.

An epoch's order is cut into a share for each rank, and a share into a lane for each worker.
"""

import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from shardwright.errors import UsageError
from shardwright.options import check_int
from shardwright.readers import torch_context
from shardwright.readers.epoch_order import EpochOrder, divide, rank_share
from shardwright.readers.shared_state import SharedState
from shardwright.readers.view import DatasetView

Item = TypeVar("Item")

_PASSES_REMEMBERED = 8
# Beside the readers, which are pickled.
_PASSES: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class _Place(NamedTuple):
    epoch: int
    done: Sequence[int] = ()  # The examples taken from each lane.
    turn: int = 0  # The lane that gives the next batch.

    def for_lanes(self, count: int) -> "_Place":
        if not any(self.done):
            return _Place(self.epoch, [0] * count)
        if len(self.done) != count:
            raise UsageError(
                f"The state was saved in mid-epoch with {len(self.done)} reading processes, and "
                f"cannot resume with {count}; give the DataLoader the same num_workers"
            )
        return _Place(self.epoch, list(self.done), self.turn)


class Epochs(Generic[Item]):
    """The base of the streaming readers. A subclass gives `_read`."""

    _item_size = 1  # The examples in each item but the last.
    _multiple = 1  # Lanes are cut at multiples of this.
    _whole_items = False  # Leave out the examples that do not fill an item.

    def __init__(
        self,
        dataset: DatasetView,
        seed: int,
        shuffle: bool,
        rank: int | None,
        world_size: int | None,
        even_ranks: str | None,
    ) -> None:
        check_int("seed", seed, least=0)
        if even_ranks not in (None, "pad", "drop"):
            raise UsageError(f'even_ranks must be "pad", "drop" or None; got {even_ranks!r}')
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither")
        if rank is not None and world_size is not None:
            check_int("world_size", world_size)
            check_int("rank", rank, least=0)
            if rank >= world_size:
                raise UsageError(f"rank must be below world_size, {world_size}; got {rank}")
        self._dataset, self._seed, self._shuffle = dataset, seed, bool(shuffle)
        self._even_ranks = even_ranks
        self._finds_rank = rank is None
        self._known_rank = rank or 0, world_size or 1
        self._fingerprint = dataset.fingerprint()
        # Where the next pass starts, and the passes that workers have begun.
        self._note = SharedState({"next": _Place(0), "begun": 0, "passes": []})
        self._passes_counted = 0
        self._passes_joined = 0  # By this process, as a worker.
        self._current: _Place | None = None
        self._loaded_in_worker: _Place | None = None

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Item, None, None]:
        """The items of a stretch of the epoch's order, less its first `done` examples."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """All that a saved state depends on. Not the rank, so one rank can save for all."""
        return {
            "dataset": self._fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "world_size": self._rank()[1],
            "even_ranks": self._even_ranks,
        }

    def set_epoch(self, epoch: int) -> None:
        """Sets which epoch the next pass is, from 0. A state loaded for that epoch is kept."""
        check_int("epoch", epoch, least=0)
        with self._locked() as note:
            if _Place(*note["next"]).epoch != epoch:
                note["next"] = _Place(epoch)
            self._current, self._passes_counted = None, note["begun"]

    def state_dict(self) -> dict[str, Any]:
        """The place after the last item handed out, as a small dict that JSON can hold."""
        with self._locked() as note:
            if note["begun"] > self._passes_counted and not torch_context.worker():
                raise UsageError(
                    "A DataLoader's workers read ahead, so the place in this epoch is unknown. "
                    "Loop over `track(loader)`, or between epochs call `set_epoch` first"
                )
            place = self._current or self._loaded_in_worker or _Place(*note["next"])
        return {**place._asdict(), "done": list(place.done), "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state_dict` was called."""
        try:
            place = _Place(state["epoch"], list(state["done"]), state["turn"])
            saved = dict(state["settings"])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"This is not what state_dict returns: {state!r}") from error
        for count in (place.epoch, place.turn, *place.done):
            check_int("Each count in a state", count, least=0)
        for name, value in self._settings().items():
            if name not in saved or saved[name] != value:
                raise UsageError(
                    f"The state was saved with another {name}: {saved.get(name)!r}, not {value!r}"
                )
        self._current = None
        if torch_context.worker():  # StatefulDataLoader gives each worker its own state.
            self._loaded_in_worker = place
            return
        with self._locked() as note:
            note["next"], self._passes_counted = place, note["begun"]

    def track(self, loader: Any) -> Iterator[Any]:
        """One pass over a PyTorch DataLoader of this dataset, with `state_dict` kept exact.

        Workers read ahead of the loop, so this counts the batches that the loop has really had.
        """
        if getattr(loader, "dataset", None) is not self or not getattr(loader, "in_order", True):
            raise UsageError("track takes a DataLoader of this very dataset, with in_order=True")
        lanes = self._lanes(loader.num_workers or 1)
        step = self._item_size * (loader.batch_size or 1)
        least = step - self._item_size + 1 if loader.drop_last else 1
        with self._locked() as note:
            self._current = _Place(*note["next"]).for_lanes(len(lanes))
            self._passes_counted = note["begun"] + 1
        epoch, done, turn = self._current.epoch, list(self._current.done), self._current.turn
        for batch in loader:
            # A DataLoader takes from its workers in turn, and passes over those that have ended.
            turns = (number % len(lanes) for number in range(turn, turn + len(lanes)))
            lane = next(each for each in turns if len(lanes[each]) - done[each] >= least)
            done[lane] += step  # Even past the lane's end, which another rank's may outrun.
            turn = (lane + 1) % len(lanes)
            self._current = _Place(epoch, done, turn)
            yield batch
        self._current = None

    def __len__(self) -> int:
        return -(-len(self._share()) // self._item_size)

    def __iter__(self) -> Generator[Item, None, None]:
        self._current = None
        if worker := torch_context.worker():
            # At once, since StatefulDataLoader asks for a state before the first item.
            self._current = place = self._join_pass(worker)
            return self._counted(place, (worker.id + place.turn) % worker.num_workers)
        one_pass = self._pass_in_this_process()
        _PASSES.setdefault(self, weakref.WeakSet()).add(one_pass)
        return one_pass

    def close(self) -> None:
        """Ends the passes that were left halfway, with their threads, and closes the shards."""
        for one_pass in list(_PASSES.pop(self, ())):
            one_pass.close()
        self._dataset.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._rank()  # A spawned worker cannot ask torch.distributed.
        return self.__dict__

    def _pass_in_this_process(self) -> Generator[Item, None, None]:
        with self._locked() as note:
            self._current = place = _Place(*note["next"]).for_lanes(1)
            note["next"], self._passes_counted = _Place(place.epoch + 1), note["begun"]
        yield from self._counted(place, 0)
        self._current = None

    def _join_pass(self, worker: Any) -> _Place:
        """The first worker to arrive begins a pass, and the others of its DataLoader join it."""
        # With the count, since a persistent worker can begin a pass before another joins the last.
        loader_key = [worker.seed - worker.id, worker.num_workers, self._passes_joined]
        self._passes_joined += 1
        loaded, self._loaded_in_worker = self._loaded_in_worker, None
        with self._locked() as note:
            latest = next((each for each in note["passes"] if each["key"] == loader_key), None)
            if latest and worker.id not in latest["joined"]:
                latest["joined"].append(worker.id)
            else:
                latest = {"key": loader_key, "place": loaded or note["next"], "joined": [worker.id]}
                note["passes"] = [latest, *note["passes"]][:_PASSES_REMEMBERED]
                note["next"] = _Place(_Place(*latest["place"]).epoch + 1)
                note["begun"] += 1
            return (loaded or _Place(*latest["place"])).for_lanes(worker.num_workers)

    def _counted(self, place: _Place, number: int) -> Generator[Item, None, None]:
        done: Any = place.done  # The list that `state_dict` reads.
        lane = self._lanes(len(done))[number]
        if done[number] < len(lane):
            with contextlib.closing(self._read(place.epoch, lane, done[number])) as items:
                for item in items:
                    done[number] += self._item_size
                    yield item

    def _locked(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self._note.locked(torch_context.training_process())

    def _rank(self) -> tuple[int, int]:
        if self._finds_rank:
            self._known_rank = torch_context.rank_and_world_size() or self._known_rank
        return self._known_rank

    def _share(self) -> range:
        share = rank_share(len(self._dataset), *self._rank(), self._even_ranks)
        return share[: len(share) - len(share) % self._item_size] if self._whole_items else share

    def _lanes(self, count: int) -> list[range]:
        return divide(self._share(), count, self._multiple)

    def _order(self, epoch: int, run: int = 1) -> EpochOrder:
        random = np.random.default_rng([self._seed, epoch, 0]) if self._shuffle else None
        return EpochOrder(len(self._dataset), run, random)
