"""Runs a shard's work on a thread of its own, so that a stuck item can be named and left behind."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from shardwright import concurrency
from shardwright.errors import BuildError

Result = TypeVar("Result")

_LOOK_SECONDS = 0.1


class Activity:
    """What a shard's threads are at. They call it often, so it takes no lock."""

    def __init__(self, on_start: Callable[[str], None] | None = None) -> None:
        self.steps = 0
        self.abandoned = False
        self._on_start = on_start
        self._open: dict[int, Callable[[], str]] = {}

    def start(self, position: int, describe: Callable[[], str]) -> None:
        self._open[position] = describe
        if self._on_start:
            self._on_start(describe())

    def finish(self, position: int) -> None:
        self._open.pop(position, None)
        self.steps += 1

    def holding_up(self) -> str | None:
        """Examples are written in order, so it is the earliest open item."""
        unfinished = self._open.copy()
        return unfinished[min(unfinished)]() if unfinished else None


def supervise(
    work: Callable[[], Result],
    activity: Activity,
    seconds: float,
    look: Callable[[], None],
    name: str,
) -> Result:
    """Calls `look` now and then, and gives up if it raises, or if `seconds` pass with no step."""
    future = concurrency.in_background(work)
    steps, stuck = activity.steps, concurrency.Stopwatch()
    try:
        while not wait([future], _LOOK_SECONDS).done:
            look()
            if activity.steps != steps:
                steps = activity.steps
                stuck.reset()
            elif stuck.seconds() > seconds:
                raise BuildError(
                    f"{activity.holding_up() or name}: a worker has been stuck on it for "
                    f"{seconds:g} s. If it is only slow, raise --item-timeout."
                )
    except BaseException:
        activity.abandoned = True
        wait([future], 10 * _LOOK_SECONDS)  # Time to remove its draft, unless it is stuck.
        raise
    return future.result()
