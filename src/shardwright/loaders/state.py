"""A loader's position, and the saved state that holds it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.errors import UsageError
from shardwright.util import terminal
from shardwright.util.options import check_int

# The order within an epoch depends on these, so they may change between epochs.
_MID_EPOCH_SETTINGS = ("shuffle_buffer", "order")
_LASTING_SETTINGS = ("dataset", "seed", "shuffle")


class Position(NamedTuple):
    """Where a pass starts. An epoch keeps the order with which it began, wherever it resumes."""

    epoch: int
    done: int = 0  # The examples that all ranks together have taken.
    steps: int = 0  # The batches to skip after that, whose size is known only with the ranks.
    # These two are set once the epoch has begun.
    first_step_size: int = 0  # The global batch size then.
    read_whole: Sequence[int] = ()  # The parts whose units were not read alone.


class WorkerProgress(NamedTuple):
    """What one of a StatefulDataLoader's workers has given since the position."""

    given: int
    world_size: int
    batch_size: int
    num_workers: int


class State(NamedTuple):
    position: Position
    size: int  # The examples in an epoch.
    settings: dict[str, Any]
    worker: WorkerProgress | None = None

    def to_dict(self) -> dict[str, Any]:
        position = self.position
        saved: dict[str, Any] = {"epoch": position.epoch, "done": position.done, "size": self.size}
        saved["settings"] = self.settings
        if position.done or self.worker:
            saved["first_step_size"] = position.first_step_size
            saved["read_whole"] = list(position.read_whole)
        if self.worker:
            saved["worker"] = self.worker._asdict()
        return saved


def parse(saved: Mapping[str, Any], size: int, settings: Mapping[str, Any]) -> State:
    """Reads what `State.to_dict` returned, and checks that it fits a loader.

    Args:
      saved: the state.
      size: the examples in the loader's epoch.
      settings: those of the loader's settings that the state must have.
    """
    try:
        found = dict(saved["settings"])
        if "turn" in saved:
            _compare(found, settings, [name for name in _LASTING_SETTINGS if name in settings])
            return State(_earlier_position(saved, size), size, found)
        begun = saved.get("first_step_size", 0), list(saved.get("read_whole", ()))
        position = Position(saved["epoch"], saved["done"], 0, *begun)
        worker = WorkerProgress(**saved["worker"]) if "worker" in saved else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"This is not what state_dict returns: {saved!r}") from error
    for count in (*position[:-1], *position.read_whole, *(worker or ())):
        check_int("Each count in a state", count, least=0)
    # A loader may omit a setting that is at its default, and a state always has a seed.
    names = [*settings, *(name for name in found if name != "seed")]
    if not 0 < position.done < size and not worker:
        names = [name for name in names if name not in _MID_EPOCH_SETTINGS]
    _compare(found, settings, names)
    if position.done > size:
        raise UsageError(f"The state has done {position.done} examples, of an epoch of {size}")
    return State(position, size, found, worker)


def _compare(saved: Mapping[str, Any], settings: Mapping[str, Any], names: list[str]) -> None:
    for name in names:
        if saved.get(name) != settings.get(name):
            raise UsageError(
                f"The state was saved with another {name}: {saved.get(name)!r}, not "
                f"{settings.get(name)!r}"
            )


def _earlier_position(saved: Mapping[str, Any], size: int) -> Position:
    """Commit 0917ea5 counted what each of a rank's workers had taken, in another order."""
    epoch, taken, settings = saved["epoch"], list(saved["done"]), saved["settings"]
    for count in (epoch, *taken):
        check_int("Each count in a state", count, least=0)
    if not any(taken):
        return Position(epoch)
    world_size, even_ranks = settings["world_size"], settings["even_ranks"]
    batch_size = settings.get("batch_size") or settings["loader_batch_size"]
    share = size // world_size if even_ranks == "drop" else -(-size // world_size)
    if settings.get("drop_remainder"):
        share -= share % batch_size
    if sum(taken) >= share and min(taken) >= share // batch_size // len(taken) * batch_size:
        return Position(epoch, size)
    terminal.tell(
        f"An earlier release saved this state in the middle of epoch {epoch}. The order has "
        "changed since then, so that epoch starts again."
    )
    return Position(epoch)
