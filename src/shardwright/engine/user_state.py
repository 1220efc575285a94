"""Reads the values that a user's `examples` can reach, in the process that calls it.

A build needs them twice. What `setup` gave is part of the plan's fingerprint. And work can be kept
for a later run, or divided among processes, only if `examples` has changed none of them.
"""

import dataclasses
import pickle
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import BuildError
from shardwright.runners import fingerprint
from shardwright.runners.fingerprint import State
from shardwright.runners.user_code import UserCode, is_user_module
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
      planned_digest: that of the values which `setup` left in the process that ran it first.
    """

    loader: Loader
    code: UserCode
    root: str
    is_shared: bool
    planned_digest: str | None = None
    _first: _Snapshot | None = None
    _has_changed: bool = False

    def after_setup(self) -> State:
        """Returns the values as they are before the first item."""
        return self._first_snapshot().values

    def start(self) -> None:
        if self.planned_digest not in (None, self.after_setup().digest):
            raise BuildError(
                "The builder's `setup` gives another result in each process, as it does if it "
                "numbers the members of a set. Sort them, and seed what is random. If the "
                "difference cannot reach the examples, pass --processes or set PROCESSES = True."
            )

    def has_changed(self) -> bool:
        """Returns whether the values differ from those before the first item."""
        if self._first and not self._has_changed:
            try:
                is_same = self._snapshot() == self._first
            except RuntimeError:  # Another thread has changed a dict or a set as it was read.
                is_same = False
            self._has_changed |= not is_same
        return self._has_changed

    def keeps_state(self) -> bool:
        first = self._first_snapshot()
        if self.has_changed() and self.is_shared:
            raise BuildError(
                "The builder's code changes a global, an attribute, the result of `setup` or the "
                "generator of `np.random` as it makes examples, and other processes give examples "
                "to this dataset too. Values that depend on that state would repeat. If it is only "
                "a cache, pass --processes or set PROCESSES = True. Otherwise build with "
                "--overwrite on the local runner."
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


@dataclasses.dataclass
class FeatureState:
    """Is the `StateWatch` of a Beam split, each of whose workers has a copy of the features."""

    features: Any
    _first: list[str] | None = None

    def start(self) -> None:
        self._first = self._digests()

    def keeps_state(self) -> bool:
        for feature, first, now in zip(
            self._own(), self._first or (), self._digests(), strict=True
        ):
            if now != first:
                raise BuildError(
                    f"The feature {type(feature).__name__} changes its state as it encodes, and "
                    "each worker of a Beam split has its own copy. Values that depend on that "
                    "state would repeat. If it is only a cache, pass --processes or set PROCESSES "
                    "= True. Otherwise yield the examples from a plain generator."
                )
        return False

    def _digests(self) -> list[str]:
        return [fingerprint.of_object(feature) for feature in self._own()]

    def _own(self) -> list[object]:
        """Returns the features whose classes are the user's."""
        found, waiting = [], [self.features]
        while waiting:
            feature = waiting.pop()
            if is_user_module(type(feature).__module__, UserCode()):
                found.append(feature)
            # TFDS's containers keep their members in one of these two attributes.
            attributes = getattr(feature, "__dict__", {})
            waiting += attributes.get("_feature_dict", {}).values()
            if "_feature" in attributes:
                waiting.append(attributes["_feature"])
        return found
