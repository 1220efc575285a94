"""Divides epochs among ranks and DataLoader workers, and resumes them from a saved state.

An epoch's order is cut into a share for each rank, and a share into a lane for each worker. A pass
is one iteration over the loader.
"""

import contextlib
import dataclasses
import itertools
import math
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, cast

import numpy as np

from shardwright.errors import UsageError
from shardwright.loaders import processes
from shardwright.loaders.order import EpochOrder, EvenRanks, divide, rank_share
from shardwright.readers.view import DatasetView
from shardwright.util.options import check_int

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Item = TypeVar("Item")
Batch = dict[str, Any]

# A run is a few Avro or gzip blocks, since part of the blocks at its two ends is wasted.
_RUN_BYTES = 128 << 10
_BUFFER_BYTES = 64 << 20
_BUFFER_EXAMPLES = 1 << 17
_MIN_RUNS_IN_BUFFER = 128
_MAX_RUNS_IN_BUFFER = 1024
_MIN_RUNS_FOR_RANK = 256

_PASSES_REMEMBERED = 8
# The passes are kept outside the loaders, since those are pickled.
_PASSES: weakref.WeakKeyDictionary["Epochs", weakref.WeakSet[Generator]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochOptions:
    """The arguments that every loader has. `ImageLoader` describes them."""

    seed: int
    shuffle: bool
    rank: int | None
    world_size: int | None
    even_ranks: EvenRanks | None

    def __post_init__(self) -> None:
        check_int("seed", self.seed, least=0)
        if self.even_ranks not in (None, "pad", "drop"):
            raise UsageError(f'even_ranks must be "pad", "drop" or None; got {self.even_ranks!r}')
        if (self.rank is None) != (self.world_size is None):
            raise UsageError("Give both rank and world_size, or neither")
        if self.rank is not None and self.world_size is not None:
            check_int("world_size", self.world_size)
            check_int("rank", self.rank, least=0)
            if self.rank >= self.world_size:
                raise UsageError(
                    f"rank must be below world_size, {self.world_size}; got {self.rank}"
                )


class _Position(NamedTuple):
    epoch: int
    done: Sequence[int] = ()  # The examples taken from each lane.
    turn: int = 0  # The lane that gives the next batch.

    def for_lanes(self, count: int) -> "_Position":
        if not any(self.done):
            return _Position(self.epoch, [0] * count)
        if len(self.done) != count:
            raise UsageError(
                f"The state was saved in mid-epoch with {len(self.done)} reading processes, and "
                f"cannot resume with {count}; give the DataLoader the same num_workers"
            )
        return _Position(self.epoch, list(self.done), self.turn)


class Epochs(Generic[Item]):
    """The base class of the loaders. A subclass implements `_read`."""

    _item_size = 1  # The examples in each item but the last.
    _multiple = 1  # Lanes are cut at multiples of this.
    _drop_remainder = False  # Whether to drop the examples that do not fill an item.

    def __init__(self, dataset: DatasetView, options: EpochOptions) -> None:
        self._dataset = dataset
        self._seed = options.seed
        self._shuffle = bool(options.shuffle)
        self._even_ranks = options.even_ranks
        self._finds_rank = options.rank is None
        self._known_rank = processes.Rank(options.rank or 0, options.world_size or 1)
        self._fingerprint = dataset.fingerprint()
        # "next" is where the next pass starts. "begun" counts the passes that workers have begun,
        # and "passes" describes the latest of them.
        self._shared = processes.SharedState({"next": _Position(0), "begun": 0, "passes": []})
        self._passes_counted = 0  # The begun passes that this process knows the outcome of.
        self._passes_joined = 0  # The passes that this process has joined as a worker.
        self._current: _Position | None = None
        self._loaded_in_worker: _Position | None = None

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Item, None, None]:
        """Yields the items of a range of the epoch's order, skipping its first `done` examples."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """Returns what a saved state depends on. It omits the rank, so any rank can save it."""
        return {
            "dataset": self._fingerprint,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "world_size": self._rank().world_size,
            "even_ranks": self._even_ranks,
        }

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass.

        Args:
          epoch: its number, from 0. A different epoch discards any restored position.
        """
        check_int("epoch", epoch, least=0)
        with self._locked() as shared:
            if _Position(*shared["next"]).epoch != epoch:
                shared["next"] = _Position(epoch)
            self._current = None
            self._passes_counted = shared["begun"]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last item that was yielded, as a small JSON dict."""
        with self._locked() as shared:
            if shared["begun"] > self._passes_counted and not processes.worker():
                raise UsageError(
                    "A DataLoader's workers read ahead, so the position in this epoch is unknown. "
                    "Loop over `track(loader)`, or between epochs call `set_epoch` first"
                )
            position = self._current or self._loaded_in_worker or _Position(*shared["next"])
        return {**position._asdict(), "done": list(position.done), "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from where `state_dict` was called.

        Args:
          state: what `state_dict` returned, for the same dataset and the same arguments.
        """
        try:
            position = _Position(state["epoch"], list(state["done"]), state["turn"])
            saved = dict(state["settings"])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"This is not what state_dict returns: {state!r}") from error
        for count in (position.epoch, position.turn, *position.done):
            check_int("Each count in a state", count, least=0)
        # A loader may omit a setting that is at its default.
        for name, value in {**dict.fromkeys(saved), **self._settings()}.items():
            if name not in saved or saved[name] != value:
                raise UsageError(
                    f"The state was saved with another {name}: {saved.get(name)!r}, not {value!r}"
                )
        self._current = None
        if processes.worker():  # StatefulDataLoader gives each worker its own state.
            self._loaded_in_worker = position
            return
        with self._locked() as shared:
            shared["next"] = position
            self._passes_counted = shared["begun"]

    def track(self, loader: "DataLoader") -> Iterator[Any]:
        """Iterates once over a PyTorch DataLoader of this dataset, and keeps `state_dict` exact.

        Workers read ahead of the loop, so this counts the batches that the loop has really
        received.

        Args:
          loader: a DataLoader whose dataset is this object, and which keeps its batches in order.
        """
        if getattr(loader, "dataset", None) is not self or not getattr(loader, "in_order", True):
            raise UsageError("track takes a DataLoader of this same dataset, with in_order=True")
        lanes = self._lanes(loader.num_workers or 1)
        step = self._item_size * (loader.batch_size or 1)
        min_left = step - self._item_size + 1 if loader.drop_last else 1
        with self._locked() as shared:
            self._current = _Position(*shared["next"]).for_lanes(len(lanes))
            self._passes_counted = shared["begun"] + 1
        epoch, done, turn = self._current.epoch, list(self._current.done), self._current.turn
        for batch in loader:
            # A DataLoader takes from its workers in turn, and skips those that have ended.
            turns = (number % len(lanes) for number in range(turn, turn + len(lanes)))
            lane = next(each for each in turns if len(lanes[each]) - done[each] >= min_left)
            # It may pass the lane's end, since another rank's lane may be longer.
            done[lane] += step
            turn = (lane + 1) % len(lanes)
            self._current = _Position(epoch, done, turn)
            yield batch
        self._current = None

    def __len__(self) -> int:
        return math.ceil(len(self._share()) / self._item_size)

    def __iter__(self) -> Generator[Item, None, None]:
        self._current = None
        worker = processes.worker()
        if worker:
            # It joins immediately, since StatefulDataLoader asks for a state before the first item.
            self._current = position = self._join_pass(worker)
            return self._counted(position, (worker.id + position.turn) % worker.num_workers)
        one_pass = self._pass_in_this_process()
        _PASSES.setdefault(self, weakref.WeakSet()).add(one_pass)
        return one_pass

    def close(self) -> None:
        """Ends any unfinished passes and their threads, and closes the shards."""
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
        with self._locked() as shared:
            self._current = position = _Position(*shared["next"]).for_lanes(1)
            shared["next"] = _Position(position.epoch + 1)
            self._passes_counted = shared["begun"]
        yield from self._counted(position, 0)
        self._current = None

    def _join_pass(self, worker: processes.Worker) -> _Position:
        """The first worker to arrive begins a pass, and the others of its DataLoader join it."""
        # The key has a count, since a persistent worker can begin a pass before another joins the
        # last.
        loader_key = [worker.seed - worker.id, worker.num_workers, self._passes_joined]
        self._passes_joined += 1
        loaded, self._loaded_in_worker = self._loaded_in_worker, None
        with self._locked() as shared:
            latest = next((each for each in shared["passes"] if each["key"] == loader_key), None)
            if latest and worker.id not in latest["joined"]:
                latest["joined"].append(worker.id)
            else:
                latest = {
                    "key": loader_key,
                    "place": loaded or shared["next"],
                    "joined": [worker.id],
                }
                shared["passes"] = [latest, *shared["passes"]][:_PASSES_REMEMBERED]
                shared["next"] = _Position(_Position(*latest["place"]).epoch + 1)
                shared["begun"] += 1
            return (loaded or _Position(*latest["place"])).for_lanes(worker.num_workers)

    def _counted(self, position: _Position, number: int) -> Generator[Item, None, None]:
        """Yields the items of a lane, and counts them in the list that `state_dict` reads."""
        done = cast(list[int], position.done)
        lane = self._lanes(len(done))[number]
        if done[number] < len(lane):
            with contextlib.closing(self._read(position.epoch, lane, done[number])) as items:
                for item in items:
                    done[number] += self._item_size
                    yield item

    def _locked(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self._shared.locked(processes.training_process())

    def _rank(self) -> processes.Rank:
        if self._finds_rank:
            self._known_rank = processes.distributed_rank() or self._known_rank
        return self._known_rank

    def _share(self) -> range:
        rank = self._rank()
        share = rank_share(len(self._dataset), rank.number, rank.world_size, self._even_ranks)
        if self._drop_remainder:
            return share[: len(share) - len(share) % self._item_size]
        return share

    def _lanes(self, count: int) -> list[range]:
        return divide(self._share(), count, self._multiple)

    def _order(self, epoch: int, run: int = 1) -> EpochOrder:
        random = np.random.default_rng([self._seed, epoch, 0]) if self._shuffle else None
        return EpochOrder(len(self._dataset), run, random)


class BatchedEpochs(Epochs[Batch]):
    """Epochs of batches. A DataLoader can iterate over them, although they need no PyTorch."""

    def _set_batch_size(self, batch_size: int, drop_remainder: bool) -> None:
        check_int("batch_size", batch_size)
        self._item_size = batch_size
        self._multiple = batch_size
        self._drop_remainder = bool(drop_remainder)
        processes.mark_as_iterable_dataset(type(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        processes.mark_as_iterable_dataset(type(self))  # This may be a spawned rank.

    def _settings(self) -> dict[str, Any]:
        own = {"batch_size": self._item_size, "drop_remainder": self._drop_remainder}
        return {**super()._settings(), **own}


class WindowedEpochs(Epochs[Item]):
    """A window is runs of consecutive examples from all over the dataset, shuffled together."""

    def __init__(
        self, dataset: DatasetView, options: EpochOptions, shuffle_buffer: int | None
    ) -> None:
        super().__init__(dataset, options)
        example_size = dataset.mean_example_size()
        self._max_run = max(1, _RUN_BYTES // example_size)
        if shuffle_buffer is None:
            runs = _MAX_RUNS_IN_BUFFER if options.shuffle else _MIN_RUNS_IN_BUFFER
            fitting = max(1, _BUFFER_BYTES // example_size)
            shuffle_buffer = min(_BUFFER_EXAMPLES, fitting, runs * self._max_run)
        check_int("shuffle_buffer", shuffle_buffer)
        self._buffer = shuffle_buffer

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "shuffle_buffer": self._buffer}

    def _windows(self, epoch: int, lane: range, done: int) -> Iterator[np.ndarray]:
        """Yields the indexes of each window's examples. Only the last can end with a short item."""
        run = min(
            self._max_run,
            self._buffer // _MIN_RUNS_IN_BUFFER,
            len(self._dataset) // self._rank().world_size // _MIN_RUNS_FOR_RANK,
        )
        order = self._order(epoch, max(1, run))
        # The windows have even sizes, since a small last one would shuffle badly.
        items = math.ceil(len(lane) / self._item_size)
        count = math.ceil(items / max(1, self._buffer // self._item_size))
        cuts = [items * number // count * self._item_size for number in range(count + 1)]
        for start, stop in itertools.pairwise(cuts):
            if stop > done:
                window = lane[start:stop]
                indexes = order.positions(window.start, window.stop)
                if self._shuffle:
                    np.random.default_rng([self._seed, epoch, window.start + 1]).shuffle(indexes)
                yield indexes[max(0, done - start) :]
