"""Reads the values that a user's `examples` can reach, in the process that calls it.

A build needs them twice. What `setup` gave is part of the plan's fingerprint. And work can be kept
for a later run, or divided among processes, only if `examples` has changed none of them.
"""

import dataclasses
import pickle
from typing import NamedTuple

import numpy as np

from shardwright.errors import BuildError
from shardwright.runners import fingerprint
from shardwright.runners.fingerprint import State
from shardwright.runners.user_code import UserCode
from shardwright.sources.base import Loader, without_blocks
from shardwright.sources.functions import FunctionSource, setup_of
from shardwright.util import concurrency

_LOCK = concurrency.ProcessLock()


class _Snapshot(NamedTuple):
    values: State
    numpy_generator: bytes  # Each process seeds it differently, so it is no part of `values`.


@dataclasses.dataclass
class UserState:
    """Is the `StateWatch` of a recipe. Each process has its own.

    Attributes:
      is_shared: whether other processes also give examples to the dataset. None of them would
        see a change, so a change is then an error.
    """

    loader: Loader
    code: UserCode
    root: str
    is_shared: bool
    _first: _Snapshot | None = None
    _has_changed: bool = False

    def after_setup(self) -> State:
        """Returns the values as they are before the first item."""
        return self._first_snapshot().values

    def start(self) -> None:
        self._first_snapshot()

    def keeps_state(self) -> bool:
        first = self._first_snapshot()
        if not self._has_changed:
            try:
                is_same = self._snapshot() == first
            except RuntimeError:  # Another thread has changed a dict or a set as it was read.
                is_same = False
            self._has_changed |= not is_same
        if self._has_changed and self.is_shared:
            raise BuildError(
                "The builder's code changes a global, an attribute or the result of `setup` as it "
                "makes examples, and other processes give examples to this dataset too. Values "
                "that depend on that state would repeat. If it is only a cache, pass --processes "
                "or set PROCESSES = True. Otherwise build with --overwrite on the local runner."
            )
        return self._has_changed or first.values.may_hide_changes or not first.values.is_complete

    def _first_snapshot(self) -> _Snapshot:
        with _LOCK.get():
            self._first = self._first or self._snapshot()
            return self._first

    def _snapshot(self) -> _Snapshot:
        own, setup = without_blocks(self.loader), setup_of(self.loader)
        reached: list[object] = [own.load if isinstance(own, FunctionSource) else own]
        if setup:
            reached.append(setup.result())
        values = fingerprint.state_of(reached, self.code, self.root)
        return _Snapshot(values, pickle.dumps(np.random.get_state()))
