"""Sends objects to workers that cannot import the code that defines them.

The user's modules are pickled by value, so nothing at their top level runs again on a worker.
Their files are sent too, for imports inside functions. If the user stages other files, workers
import the modules instead, so that `__file__` leads to those files.
"""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import io
import json
import operator
import os
import pathlib
import pickle
import sys
import tempfile
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.runners import lazy_imports, user_code, versions
from shardwright.runners.user_code import UserCode

Content = TypeVar("Content", covariant=True)

_VERSIONS, _PICKLE, _CODE = "versions.json", "content.pickle", "code/"
_open_lock = threading.Lock()
_shared: dict[str, Any] = {}
_called: set[str] = set()

# A worker imports this module before it imports TFDS.
lazy_imports.confine_to_their_thread()


class WorkerPayload(abc.ABC, Generic[Content]):
    """A handle that is small enough to go in a job's graph."""

    @abc.abstractmethod
    def open(self) -> Content: ...


@dataclasses.dataclass(frozen=True)
class InProcessPayload(WorkerPayload[Any]):
    """Serves workers that are threads of this process. Beam pickles only its key."""

    key: str

    def open(self) -> Any:
        return _shared[self.key]


@dataclasses.dataclass(frozen=True)
class StagedPayload(WorkerPayload[Any]):
    path: str

    def open(self) -> Any:
        with _open_lock:
            return _fetch(self.path)


@dataclasses.dataclass(frozen=True)
class InlinePayload(WorkerPayload[Any]):
    """Travels in the graph itself, for a pipeline that has no launcher to stage it."""

    content: Any
    launched_with: Mapping[str, str] = dataclasses.field(default_factory=versions.installed)

    def open(self) -> Any:
        versions.require_same(self.launched_with)
        return self.content


@dataclasses.dataclass(frozen=True)
class _Call:
    """Is pickled as a call, which then runs wherever the pickle is loaded."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def with_every_pickle(
    code: UserCode, prepare: Callable[[], None], folder: str
) -> contextlib.AbstractContextManager[None]:
    """Lets workers load a user's own transforms, which Beam pickles by the name of their module.

    While the block runs, each of Beam's pickles starts by installing the user's files and calling
    `prepare`. Unlike a staged package, this also reaches a worker pool or a local process.
    """
    return _before_every_pickle(_open_and_call, stage(prepare, code, folder))


def with_variables(variables: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Sets environment variables on the workers of a pipeline, for which Beam has no option."""
    if not variables:
        return contextlib.nullcontext()
    return _before_every_pickle(_set_variables, variables)


@contextlib.contextmanager
def _before_every_pickle(function: Callable[[Any], None], argument: Any) -> Iterator[None]:
    """A worker calls `function` once, as it loads the first pickle that Beam made in the block."""
    from apache_beam.internal import cloudpickle_pickler

    launch = uuid.uuid4().hex
    call = _Call(_call_once, (function, argument, launch))
    dumps = cloudpickle_pickler.dumps

    def dumps_with_call(value: Any, *arguments: Any, **options: Any) -> bytes:
        return dumps(_Call(operator.getitem, ((call, value), 1)), *arguments, **options)

    _called.add(launch)  # Beam loads its pickles on the launcher too.
    cloudpickle_pickler.dumps = dumps_with_call
    try:
        yield
    finally:
        cloudpickle_pickler.dumps = dumps


def _call_once(function: Callable[[Any], None], argument: Any, launch: str) -> None:
    if launch not in _called:
        function(argument)
        _called.add(launch)


def _open_and_call(payload: StagedPayload) -> None:
    payload.open()()


def _set_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


@contextlib.contextmanager
def share(content: object) -> Iterator[InProcessPayload]:
    key = uuid.uuid4().hex
    _shared[key] = content
    try:
        yield InProcessPayload(key)
    finally:
        del _shared[key]


def stage(content: object, code: UserCode, folder: str) -> StagedPayload:
    packed = pack(content, code)
    path = storage.join(folder, f"{hashlib.sha256(packed).hexdigest()[:16]}-payload.zip")
    storage.write(path, packed)
    return StagedPayload(path)


def self_contained(content: object, code: UserCode) -> object:
    """Returns a value whose plain pickle loads as `content`, even where the user's code is not."""
    return _Call(unpack, (pack(content, code),))


def pack(content: object, code: UserCode) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_VERSIONS, json.dumps(versions.installed()))
        archive.writestr(_PICKLE, _pickled(content, code))
        for path, data in code.for_workers().items():
            archive.writestr(_CODE + path, data)
    return out.getvalue()


def unpack(packed: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        # A pickle from another version of Python can crash the interpreter.
        versions.require_same(json.loads(archive.read(_VERSIONS)))
        if code := [name for name in archive.namelist() if name.startswith(_CODE)]:
            folder = _code_folder(hashlib.sha256(packed).hexdigest())
            archive.extractall(folder.name, code)
            sys.path.insert(0, str(pathlib.Path(folder.name, _CODE)))
            importlib.invalidate_caches()
        return pickle.loads(archive.read(_PICKLE))


@functools.cache
def _code_folder(key: str) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the folder until the worker exits."""
    return tempfile.TemporaryDirectory(prefix="shardwright-code-")


@functools.lru_cache(maxsize=8)  # A job has several payloads.
def _fetch(path: str) -> Any:
    return unpack(storage.read(path))


@contextlib.contextmanager
def _pickling_by_value(code: UserCode) -> Iterator[None]:
    from apache_beam.internal.cloudpickle import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [m for m in user_code.loaded_modules(code) if m.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _pickled(content: object, code: UserCode) -> bytes:
    from apache_beam.internal.cloudpickle import cloudpickle

    # If some global cannot be pickled, workers can still import its module.
    unpicklable = contextlib.suppress(pickle.PicklingError, TypeError, RecursionError)
    if not code.staged:
        with unpicklable, _pickling_by_value(code):
            return cloudpickle.dumps(content)
    try:
        return cloudpickle.dumps(content)
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise BuildError(
            f"The builder's source cannot be sent to workers: {error}. Keep open files and "
            "connections out of it, and open them in `load`."
        ) from error
