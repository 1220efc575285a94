"""Decides where each pass over a loader starts, for a training process and its DataLoader workers.

A lone process moves to the next epoch with every pass. Ranks must agree on the epoch, but cannot
see each other. So for them a finished pass counts, a peek at one batch does not, and anything else
is an error at the next pass, unless `set_epoch` has settled it.
"""

import contextlib
import dataclasses
import os
import secrets
import shutil
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shardwright.errors import UsageError
from shardwright.loaders import processes
from shardwright.loaders.ranks import Batching
from shardwright.loaders.state import Position

_PASSES_REMEMBERED = 8
_LOADERS_REMEMBERED = 32
# A peek may come before a pass. After two, the program wants a new batch from each.
_MAX_PEEKS = 2


class Start(NamedTuple):
    position: Position
    batching: Batching | None  # It is set if a tracked DataLoader decides it.
    folder: str = ""  # The workers of the pass share their downloads there.


@dataclasses.dataclass
class _Shared:
    """What the processes share, as JSON. So a named tuple comes back as a list."""

    upcoming: Any  # The `Position` of the next pass.
    seed: int = 0
    tracked: Any = None  # The `Batching` of the DataLoader that is being tracked.
    peeks: int = 0  # The passes since the last one that counted, if there are several ranks.
    is_unsettled: bool = False  # Whether other ranks may have another `upcoming`.
    begun: int = 0  # The passes that workers have begun.
    of_workers: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # The latest.


# For each dataset and rank, the seed of the last loader that was given none.
_LAST_SEEDS: dict[Hashable, int] = {}
# The passes of the latest such loaders of ranks. Each holds a descriptor.
_LAST_PASSES: dict[Hashable, "Passes"] = {}


class Passes:
    """A DataLoader's workers share it with their parent. Any other copy is independent."""

    def __init__(self, epochs_differ: bool) -> None:
        self._epochs_differ = epochs_differ  # Otherwise ranks need not agree on the epoch.
        self._shared = processes.SharedState(vars(_Shared(Position(0))))
        self.is_made_in_worker = processes.worker() is not None  # Then no other one shares it.
        self._may_repeat = False  # Whether it could give the order of the last epoch's workers.
        self._known = 0  # The passes of workers whose outcome this process knows.
        self._joined = 0  # The passes that this process has joined as a worker.
        # `tempfile` would raise if no folder is writable, which a local dataset does not need.
        temporary = os.environ.get("TMPDIR") or "/tmp"
        self._folder = os.path.join(temporary, f"shardwright-{secrets.token_hex(8)}")
        # A killed worker leaves its downloads behind.
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def take_seed(self, data: Hashable, world_size: int) -> None:
        """Takes the seed after that of the last loader of `data` that was given none.

        One rank may make a loader that the others do not, to peek or to ask for its length. So with
        several ranks, a seed is used up only by a pass that counts.
        """
        is_used_up, earlier = True, _LAST_PASSES.pop(data, None)
        if earlier:
            with earlier._locked() as before, self._locked() as shared:  # noqa: SLF001
                shared.is_unsettled, shared.peeks = before.is_unsettled, before.peeks
                is_used_up = Position(*before.upcoming).epoch > 0
        if world_size > 1:
            _LAST_PASSES[data] = self
            if len(_LAST_PASSES) > _LOADERS_REMEMBERED:
                del _LAST_PASSES[next(iter(_LAST_PASSES))]
        seed, worker = _LAST_SEEDS.get(data, -1) + is_used_up, processes.worker()
        if worker and world_size == 1:
            # Each epoch's workers start afresh, but their DataLoader draws a new seed for them.
            seed = max(seed, worker.seed - worker.id)
        self._may_repeat = bool(worker) and world_size > 1  # Each rank draws another.
        self.adopt_seed(data, seed)

    def adopt_seed(self, data: Hashable, seed: int) -> None:
        with self._locked() as shared:
            shared.seed = _LAST_SEEDS[data] = seed

    def seed(self) -> int:
        """A persistent worker must learn of the seed that a state has brought."""
        with self._locked() as shared:
            return shared.seed

    def upcoming(self) -> Position:
        return self.peek().position

    def peek(self) -> Start:
        with self._locked() as shared:
            return _start_of(shared.upcoming, shared.tracked)

    def move_to(self, position: Position) -> None:
        with self._locked() as shared:
            shared.upcoming, shared.peeks, shared.is_unsettled = position, 0, False
            self._known, self._may_repeat = shared.begun, False

    def are_workers_ahead(self) -> bool:
        with self._locked() as shared:
            return shared.begun > self._known

    def begin(self, world_size: int) -> None:
        """Notes that this process has begun the upcoming pass itself."""
        with self._locked() as shared:
            self._known = shared.begun
            if world_size == 1:
                shared.upcoming = _after(shared.upcoming)
            else:
                self._check_settled(shared)
                shared.peeks += 1

    def note_second_batch(self, position: Position) -> None:
        with self._locked() as shared:
            if shared.peeks:
                shared.upcoming, shared.peeks, shared.is_unsettled = _after(position), 0, True

    def note_end(self, position: Position) -> None:
        with self._locked() as shared:
            if shared.peeks:
                shared.upcoming = _after(position)
            shared.peeks, shared.is_unsettled = 0, False

    @contextlib.contextmanager
    def tracking(self, batching: Batching, has_workers: bool) -> Iterator[Position]:
        """Yields the start of a pass whose batches this process counts."""
        with self._locked() as shared:
            shared.tracked, position = batching, Position(*shared.upcoming)
            self._known = shared.begun + has_workers
        try:
            yield position
        finally:
            with self._locked() as shared:
                shared.tracked = None

    def join(self, worker: processes.Worker, world_size: int, loaded: Position | None) -> Start:
        """The first worker to arrive begins a pass, and the others of its DataLoader join it."""
        if self._may_repeat:
            raise UsageError(
                "A loader that is created in a DataLoader's worker cannot know the epoch, so every "
                "epoch would have the same order. Create it before the workers start, or call its "
                "set_epoch"
            )
        # The key has a count, since a persistent worker can begin a pass before another joins the
        # last.
        key = [worker.seed - worker.id, worker.num_workers, self._joined]
        self._joined += 1
        with self._locked() as shared:
            latest = next((each for each in shared.of_workers if each["key"] == key), None)
            if not latest or worker.id in latest["joined"]:
                latest = self._begin_for_workers(shared, world_size, loaded)
                latest["key"] = key
            latest["joined"].append(worker.id)
        start = _start_of(loaded or latest["position"], latest["tracked"])
        return start._replace(folder=latest["folder"])

    def note_worker_end(self, start: Start, workers: int) -> None:
        with self._locked() as shared:
            latest = shared.of_workers[0]
            if latest["folder"] == start.folder and not latest["tracked"]:
                latest["ended"] += 1
                if latest["ended"] == workers:
                    shared.is_unsettled = False

    def _begin_for_workers(
        self, shared: _Shared, world_size: int, loaded: Position | None
    ) -> dict[str, Any]:
        position = loaded or shared.upcoming
        if world_size > 1 and not loaded:
            self._check_settled(shared)
        if world_size > 1 and shared.tracked:
            shared.peeks += 1
        else:  # Workers read ahead, so they cannot tell a peek from the start of an epoch.
            shared.upcoming, shared.peeks, shared.is_unsettled = _after(position), 0, world_size > 1
        shared.begun += 1
        folder = os.path.join(self._folder, secrets.token_hex(8))
        begun = {"position": position, "tracked": shared.tracked, "folder": folder}
        shared.of_workers = [{**begun, "joined": [], "ended": 0}, *shared.of_workers]
        del shared.of_workers[_PASSES_REMEMBERED:]
        return shared.of_workers[0]

    def _check_settled(self, shared: _Shared) -> None:
        if self._epochs_differ and (shared.is_unsettled or shared.peeks >= _MAX_PEEKS):
            raise UsageError(
                "This rank left a pass over the data unfinished, so the ranks might now read "
                "different epochs. Call the loader's set_epoch on every rank before each pass"
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_Shared]:
        with self._shared.locked(processes.training_process()) as values:
            shared = _Shared(**values)
            yield shared
            values.update(vars(shared))


def _start_of(position: Any, batching: Any) -> Start:
    found = Position(*position)
    found = found._replace(read_whole=tuple(found.read_whole))
    return Start(found, Batching(*batching) if batching else None)


def _after(position: Any) -> Position:
    return Position(Position(*position).epoch + 1)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
