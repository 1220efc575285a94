"""The base class of the loaders, which knows where each pass starts and how far it has come.

A pass is one iteration over a loader. It takes the steps of one epoch's order, from the start or
from a restored position. Each rank has a batch in every step, and its workers take steps in turn.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import types
import weakref
from collections.abc import Container, Generator, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, get_args

import numpy as np

from shardwright.errors import UsageError
from shardwright.loaders import frameworks, processes, state
from shardwright.loaders.order import EpochOrder, PartPlan, Units, plan_parts
from shardwright.loaders.passes import Passes, Start
from shardwright.loaders.ranks import Batching, EvenRanks, Steps, cut_steps
from shardwright.loaders.reading import Reading, Turns
from shardwright.loaders.source import DataSource
from shardwright.loaders.state import Position, State, WorkerProgress
from shardwright.readers.view import DatasetView
from shardwright.storage import checksums
from shardwright.storage.sharing import Team
from shardwright.util.options import check_int

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Item = TypeVar("Item")
Batch = dict[str, Any]

# The passes are kept outside the loaders, since those are pickled.
_OPEN_PASSES: weakref.WeakKeyDictionary["Epochs", weakref.WeakSet[Generator]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochOptions:
    """The arguments that every loader has. `ImageLoader` describes them."""

    seed: int | None  # None continues from the last such loader of the same data.
    shuffle: bool
    rank: int | None
    world_size: int | None
    even_ranks: EvenRanks | None
    shuffle_buffer: int | None = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_int("seed", self.seed, least=0)
        if self.shuffle_buffer is not None:
            check_int("shuffle_buffer", self.shuffle_buffer)
        if self.even_ranks not in (None, *get_args(EvenRanks)):
            raise UsageError(
                f'even_ranks must be "pad", "drop", "uneven" or None; got {self.even_ranks!r}'
            )
        if (self.rank is None) != (self.world_size is None):
            raise UsageError("Give both rank and world_size, or neither")
        if self.rank is not None and self.world_size is not None:
            check_int("world_size", self.world_size)
            check_int("rank", self.rank, least=0)
            if self.rank >= self.world_size:
                raise UsageError(
                    f"rank must be below world_size, {self.world_size}; got {self.rank}"
                )


@dataclasses.dataclass
class _Pass:
    """What one process gives in one pass."""

    position: Position
    steps: Steps
    batching: Batching
    rank: processes.Rank
    items_per_step: int
    turns: Turns = dataclasses.field(default_factory=Turns)
    given: int = 0  # The items so far.

    @functools.cached_property
    def length(self) -> int:
        """The items that the rank gives in all."""
        if self.items_per_step == 1:
            return self.steps.count_batches(self.rank)
        return self.steps.count_examples(self.rank)

    @property
    def is_peek(self) -> bool:
        """Whether it has given no more than a first batch."""
        return self.given <= self.items_per_step

    def progress(self) -> WorkerProgress:
        world_size = self.rank.world_size
        return WorkerProgress(self.given, world_size, self.batching.size, self.turns.workers)

    def reached(self, size: int) -> Position:
        """Returns the position after the items that were given, in an epoch of `size`."""
        steps, within = divmod(self.given, self.items_per_step)
        if self.given >= self.length:
            return self.position._replace(done=size)
        if within and self.rank.world_size > 1:
            raise UsageError(
                "With several ranks, save the state after a whole batch of loader_batch_size, "
                f"{self.batching.size}; this rank is {within} examples into one"
            )
        return self.position._replace(done=min(size, self.steps.bound(steps) + within))


class Epochs(Generic[Item]):
    """Each iteration is one epoch. A subclass implements `_read`, and may count its own units."""

    _gives_batches = True  # Otherwise each item is one example, except for a `TorchLoader`.
    _reads_windows = False  # Whether `_read` uses `Reading.windows`, and not `Reading.batches`.

    def __init__(self, source: DataSource, options: EpochOptions, batching: Batching) -> None:
        self._source, self._dataset = source, source.view
        self._options, self._batching = options, batching
        self._given_rank = None
        if options.rank is not None and options.world_size is not None:
            self._given_rank = processes.Rank(options.rank, options.world_size)
        self._found_rank: processes.Rank | None = None
        self._fingerprint = source.fingerprint()
        self._passes = Passes(options.shuffle or len(source.parts) > 1 or source.size is not None)
        if options.seed is None and options.shuffle:
            rank = self._given_rank or processes.distributed_rank() or processes.Rank(0, 1)
            self._passes.take_seed(self._data, rank.world_size)
        self._current: _Pass | None = None
        self._loaded_in_worker: State | None = None
        self._lightning = frameworks.LightningEpochs()

    def _read(self, reading: Reading) -> Generator[Item, None, None]:
        """Yields the items of this process, which it reads from `reading.dataset`."""
        raise NotImplementedError

    def _count_units(self, records: DatasetView) -> np.ndarray | None:
        """Returns the units in each record of one part, if an epoch does not order the records."""
        return None

    def _reads_whole_records(self, records: DatasetView) -> bool:
        """Whether a unit is not worth reading without the others of its record."""
        return False

    def _order(self, position: Position) -> EpochOrder:
        return EpochOrder(self._plan(position.read_whole), self._seed, position.epoch)

    def _settings(self) -> dict[str, Any]:
        """Returns what a saved state depends on, which is never the ranks or the batch size."""
        return {
            "dataset": self._fingerprint,
            "seed": self._seed,
            "shuffle": bool(self._options.shuffle),
            "shuffle_buffer": self._options.shuffle_buffer,
            "order": checksums.digest([repr(part.shuffle) for part in self._parts])[:8],
        }

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Sets where the next pass starts.

        Args:
          epoch: its number, from 0. A different epoch discards any restored position.
          step: the number of its batches to skip, for a framework that saves only this count.
        """
        check_int("epoch", epoch, least=0)
        check_int("step", step, least=0)
        self._refuse_second_division()
        kept, current = self._passes.upcoming(), self._current
        if kept.epoch != epoch and current and current.position.done and current.is_peek:
            kept = current.position
        if step or kept.epoch != epoch:
            self._passes.move_to(Position(epoch, steps=step))
        else:
            self._passes.move_to(kept)
        self._current = None

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last item that was yielded, as a small JSON dict.

        It is the same on every rank, if they take their steps together.
        """
        return self._state_dict(self._batching)

    def _state_dict(self, batching: Batching) -> dict[str, Any]:
        if self._passes.are_workers_ahead() and not processes.worker():
            raise UsageError(
                "A DataLoader's workers read ahead, so the position in this epoch is unknown. "
                "Loop over `track(loader)`, or between epochs call `set_epoch` first"
            )
        current, progress = self._current, None
        if current and current.turns.workers > 1:
            position, progress = current.position, current.progress()
        elif current:
            position = current.reached(self._size)
        elif self._loaded_in_worker:
            return self._loaded_in_worker.to_dict()
        else:
            position = self._passes.upcoming()
            if position.steps:
                position = self._begin(Start(position, batching)).position
        return State(position, self._size, self._settings(), progress).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass resume from where `state_dict` was called.

        Args:
          state_dict: what it returned for the same examples, wherever they are stored. The ranks,
            the workers and the batch size may differ.
        """
        settings = self._settings()
        if self._options.seed is None:
            del settings["seed"]
        loaded = state.parse(state_dict, self._size, settings)
        if loaded.worker and not processes.worker():
            raise UsageError("This is one worker's state. Load it with its StatefulDataLoader")
        check_int("The seed in a state", loaded.settings.get("seed"), least=0)
        self._current = None
        if processes.worker():  # StatefulDataLoader gives each worker its own state.
            self._loaded_in_worker = loaded
        else:
            self._passes.move_to(loaded.position)
        if self._options.seed is None and self._options.shuffle:
            self._passes.adopt_seed(self._data, loaded.settings["seed"])

    def track(self, loader: "DataLoader") -> Iterator[Any]:
        """Iterates once over a PyTorch DataLoader of this dataset, and keeps `state_dict` exact.

        Workers read ahead of the loop, so this counts the batches that the loop has really
        received.

        Args:
          loader: a DataLoader whose dataset is this object, and which keeps its batches in order.
        """
        if getattr(loader, "dataset", None) is not self or not getattr(loader, "in_order", True):
            raise UsageError("track takes a DataLoader of this same dataset, with in_order=True")
        batching = self._batching
        if not self._gives_batches and loader.batch_size:
            batching = batching._replace(size=loader.batch_size, drop_remainder=loader.drop_last)
        elif not self._gives_batches and loader.num_workers > 1:
            batching = batching._replace(size=1)  # It takes one example from each worker in turn.
        elif (loader.batch_size or 1) > 1:
            raise UsageError("This loader makes batches, so give its DataLoader batch_size=None")
        yield from self._track(loader, batching)

    def _track(self, loader: "DataLoader", batching: Batching) -> Generator[Any, None, None]:
        with self._passes.tracking(batching, loader.num_workers > 0) as position:
            current = self._begin(Start(position, batching))
            if loader.batch_size:
                current.items_per_step = 1
            for batch in loader:
                current.given += 1
                self._current = current
                self._note_progress(current)
                yield batch
            self._passes.note_end(position)
            self._current = None

    @property
    def sampler(self) -> types.SimpleNamespace:
        """Lightning calls `sampler.set_epoch` on every rank before each pass."""
        return types.SimpleNamespace(set_epoch=self._set_lightnings_epoch)

    def __len__(self) -> int:
        self._refuse_second_division()
        self._catch_up_with_lightning()
        if self._gives_batches:
            return self._count_batches(self._batching)
        # `track` may yet learn a batch size that suits the ranks.
        rank, even_ranks = self._rank(), self._options.even_ranks or "uneven"
        steps = cut_steps(0, self._size, self._batching, rank.world_size, even_ranks)
        return steps.count_examples(rank)

    def _count_batches(self, batching: Batching) -> int:
        rank, even_ranks = self._rank(), self._options.even_ranks
        return cut_steps(0, self._size, batching, rank.world_size, even_ranks).count_batches(rank)

    def __iter__(self) -> Generator[Item, None, None]:
        self._current = None
        worker = processes.worker()
        if worker:
            # It joins immediately, since StatefulDataLoader asks for a state before the first item.
            return self._join_pass(worker)
        one_pass = self._pass_in_this_process()
        _OPEN_PASSES.setdefault(self, weakref.WeakSet()).add(one_pass)
        return one_pass

    def close(self) -> None:
        """Ends any unfinished passes and their threads, and closes the shards."""
        for one_pass in list(_OPEN_PASSES.pop(self, ())):
            one_pass.close()
        self._dataset.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot ask torch.distributed.
        self._found_rank = processes.distributed_rank() or self._found_rank
        self._refuse_second_division()
        return self.__dict__

    def _plan(self, read_whole: Container[int]) -> list[PartPlan]:
        units = [
            None if counts is None else Units(counts, number in read_whole)
            for number, counts in enumerate(self._unit_counts)
        ]
        shuffle, buffer = self._options.shuffle, self._options.shuffle_buffer
        return plan_parts(self._source, units, shuffle, buffer, self._reads_windows)

    @functools.cached_property
    def _unit_counts(self) -> list[np.ndarray | None]:
        return [self._count_units(part.view) for part in self._source.parts]

    @functools.cached_property
    def _parts(self) -> list[PartPlan]:
        """This plan is the same wherever the data is stored."""
        return self._plan(range(len(self._source.parts)))

    @property
    def _seed(self) -> int:
        return self._passes.seed() if self._options.seed is None else self._options.seed

    @property
    def _data(self) -> Hashable:
        return self._fingerprint, self._given_rank

    @property
    def _size(self) -> int:
        return sum(part.share for part in self._parts)

    def _rank(self) -> processes.Rank:
        if self._given_rank:
            return self._given_rank
        self._found_rank = processes.distributed_rank() or self._found_rank
        return self._found_rank or processes.lone_rank()

    def _refuse_second_division(self) -> None:
        if frameworks.is_divided_by_accelerate() and self._rank().world_size > 1:
            raise UsageError(frameworks.SECOND_DIVISION)

    def _set_lightnings_epoch(self, epoch: int) -> None:
        upcoming = None if self._current else self._passes.upcoming()
        self.set_epoch(self._lightning.translate(epoch, upcoming, self._size))

    def _catch_up_with_lightning(self) -> None:
        """Moves a new loader in a plain DataLoader to where a resumed run is."""
        progress = frameworks.lightning_progress(self)
        if not progress or self._passes.upcoming() != Position(0):
            return
        steps = progress.step
        if steps and not self._gives_batches and progress.batch_size != self._batching.size:
            steps, rest = divmod(steps * (progress.batch_size or 1), self._batching.size)
            if rest or progress.workers > 1:
                raise UsageError(
                    "To resume in mid-epoch, to_torch must know the DataLoader's batch size. Give "
                    f"it loader_batch_size={progress.batch_size or 1}, or use TorchLoader"
                )
        self.set_epoch(progress.epoch, steps)

    def _begin(self, start: Start) -> _Pass:
        """Every pass begins here, in the training process and in each worker."""
        self._refuse_second_division()
        rank, even_ranks = self._rank(), self._options.even_ranks
        position, batching = start.position, start.batching or self._batching
        steps = cut_steps(position.done, self._size, batching, rank.world_size, even_ranks)
        if position.steps:
            done = steps.bound(position.steps) if position.steps < len(steps) else self._size
            skipped = position._replace(done=min(done, self._size), steps=0)
            return self._begin(start._replace(position=skipped))
        if not position.first_step_size:
            parts = enumerate(self._source.parts)
            whole = [number for number, part in parts if self._reads_whole_records(part.view)]
            position = position._replace(first_step_size=steps.size, read_whole=whole)
        items_per_step = 1 if batching.can_borrow else batching.size
        return _Pass(position, steps, batching, rank, items_per_step)

    def _pass_in_this_process(self) -> Generator[Item, None, None]:
        start = self._passes.peek()
        self._current = current = self._begin(start)
        self._passes.begin(current.rank.world_size)
        with contextlib.closing(self._items(current)) as items:
            for item in items:
                self._current = current  # The loop may have peeked at another pass meanwhile.
                if current.rank.world_size > 1 and not start.batching:
                    self._note_progress(current)
                yield item
        self._passes.note_end(current.position)
        if self._current is current:
            self._current = None

    def _note_progress(self, current: _Pass) -> None:
        """A loop may take the last batch, and never ask for another."""
        if current.is_peek:
            return
        if current.given == current.length:
            self._passes.note_end(current.position)
        elif current.given == current.items_per_step + 1:
            self._passes.note_second_batch(current.position)

    def _join_pass(self, worker: processes.Worker) -> Generator[Item, None, None]:
        loaded, self._loaded_in_worker = self._loaded_in_worker, None
        start = self._passes.join(worker, self._rank().world_size, loaded and loaded.position)
        self._current = current = self._begin(start)
        is_team = worker.num_workers > 1 and not self._passes.is_made_in_worker
        team = Team(start.folder, worker.num_workers) if is_team else None
        current.turns = Turns(worker.id, worker.num_workers, team)
        if loaded and loaded.worker:
            current.given = loaded.worker.given
            if loaded.worker != current.progress():
                raise UsageError(
                    "A StatefulDataLoader with several workers resumes only with the same ranks, "
                    "workers and batch size. To change them, save the state of the dataset, and "
                    "loop over its `track(loader)`"
                )
        return self._pass_in_worker(current, start)

    def _pass_in_worker(self, current: _Pass, start: Start) -> Generator[Item, None, None]:
        yield from self._items(current)
        self._passes.note_worker_end(start, current.turns.workers)

    def _items(self, current: _Pass) -> Generator[Item, None, None]:
        """Yields the items that the pass has not given yet, and counts them."""
        if not current.steps:
            return
        steps, within = divmod(current.given, current.items_per_step)
        turns = current.turns._replace(first=current.turns.first + steps * current.turns.workers)
        order, process = self._order(current.position), os.getpid()
        reading = Reading(self._dataset, order, current.steps, current.rank, turns)
        with contextlib.closing(reading), contextlib.closing(self._read(reading)) as items:
            for item in itertools.islice(items, within, None):
                current.given += 1
                yield item
                if process != os.getpid():
                    raise UsageError(
                        "A forked process cannot continue its parent's pass, since the threads "
                        "that read ahead are not forked. Start a new loop over the loader"
                    )


class BatchedEpochs(Epochs[Batch]):
    """Epochs of batches. A DataLoader can iterate over them, although they need no PyTorch."""

    def __init__(
        self, source: DataSource, options: EpochOptions, batch_size: int, drop_remainder: bool
    ) -> None:
        check_int("batch_size", batch_size)
        super().__init__(source, options, Batching(int(batch_size), bool(drop_remainder)))
        processes.mark_as_iterable_dataset(type(self))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        processes.mark_as_iterable_dataset(type(self))  # This may be a spawned rank.
