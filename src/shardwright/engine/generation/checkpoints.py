"""Lets a rerun skip the splits that an interrupted build finished.

A generator may do more than yield examples. A checkpoint restores what it did to the dataset's
metadata and class names. A generator that changes any other state that we can see gets no
checkpoint, since the splits after it could depend on that state.
"""

import contextlib
import inspect
import pathlib
import pickle
import random
import tempfile
import types
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from shardwright import storage
from shardwright.formats.tfds.description import read_files
from shardwright.readers import integrity
from shardwright.writer.job import find_receipt
from shardwright.writer.keyed.job import KeyedJob
from shardwright.writer.workspace import Workspace

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError)


class Checkpoints:
    def __init__(
        self, builder: Any, splits: Mapping[str, Any], job: KeyedJob, workspace: Workspace
    ) -> None:
        self._builder, self._splits, self._job, self._workspace = builder, splits, job, workspace

    def finished_shards(self, split: str) -> int:
        """Returns the number of the split's shards if all are written and valid, or else 0."""
        workspace = self._workspace
        plan = self._job.find_plan(split, workspace)
        fingerprinted, count = set(workspace.names("fingerprints")), 0
        for task in plan.tasks if plan else ():
            receipt = find_receipt(workspace, task.name, task.digest)
            if not receipt or task.name not in fingerprinted:
                return 0
            if integrity.file_problems(workspace.output, receipt.shards[0]):
                return 0
            count += receipt.shards[0].examples > 0
        return count

    def restore(self, split: str) -> bool:
        """Repeats the effects of a generator that has run. Returns False if it must run again."""
        try:
            metadata, feature_files = pickle.loads(storage.read(self._path(split)))
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            return False
        info = self._builder.info
        if metadata is not None:
            dict.clear(info.metadata)
            info.metadata.update(pickle.loads(metadata))
        if feature_files is not None:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in feature_files.items():
                    pathlib.Path(folder, name).write_bytes(data)
                info.features.load_metadata(folder, None)
        return True

    @contextlib.contextmanager
    def recording(self, split: str) -> Iterator[None]:
        """Writes a checkpoint after the block, which runs the split's generator."""
        self._workspace.files.remove(self._path(split))
        names, generator = list(self._splits), self._splits[split]
        later = names[names.index(split) + 1 :]
        shared = [value for name in later for value in _arguments(self._splits[name])]
        # An iterator has no state to compare, so one that two splits share counts as changed.
        iterators = {id(value) for value in shared if isinstance(value, Iterator)}
        shares_iterator = not iterators.isdisjoint(map(id, _arguments(generator)))
        frame = getattr(generator, "gi_frame", None)
        scope, used = (frame.f_globals, frame.f_code.co_names) if frame else ({}, ())
        state, effects = self._other_state([*shared, *map(scope.get, used)]), self._effects()
        yield
        is_same = state == self._other_state([*shared, *map(scope.get, used)])
        metadata = self._builder.info.metadata
        if is_same and not shares_iterator and (metadata is None or _pickled(metadata)):
            pairs = zip(effects, self._effects(), strict=True)
            changed = [None if new == old else new for old, new in pairs]
            storage.write(self._path(split), pickle.dumps(changed))

    def _path(self, split: str) -> str:
        return self._workspace.path("checkpoints", split)

    def _effects(self) -> tuple[bytes | None, dict[str, bytes]]:
        info = self._builder.info
        with tempfile.TemporaryDirectory() as folder:
            info.features.save_metadata(folder, None)
            feature_files = read_files(folder)
        return _pickled(info.metadata), feature_files

    def _other_state(self, watched: Iterable[Any]) -> list[int | None]:
        builder = self._builder
        attributes = [
            value
            for name, value in sorted(vars(builder).items())
            if not isinstance(inspect.getattr_static(type(builder), name, None), cached_property)
        ]
        features = map(vars, _users_features(builder.info.features))
        generators = random.getstate(), np.random.get_state()
        return list(map(_digest, [*watched, *attributes, *features, *generators]))


def _arguments(examples: Any) -> list[Any]:
    frame = getattr(examples, "gi_frame", None)
    return [examples, *frame.f_locals.values()] if frame else [examples]


def _users_features(feature: Any) -> Iterator[Any]:
    if not type(feature).__module__.startswith("tensorflow_datasets."):
        yield feature
    own = vars(feature)
    for child in [own["_feature"]] if "_feature" in own else own.get("_feature_dict", {}).values():
        yield from _users_features(child)


def _pickled(metadata: Any) -> bytes | None:
    try:
        return pickle.dumps(dict(metadata)) if isinstance(metadata, dict) else None
    except _UNPICKLABLE:
        return None


def _digest(value: Any) -> int | None:
    """Returns None for a value whose state cannot be seen."""
    digest = xxhash.xxh3_64()
    pickler = pickle.Pickler(types.SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump(value)
    except _UNPICKLABLE:
        return None
    return digest.intdigest()
