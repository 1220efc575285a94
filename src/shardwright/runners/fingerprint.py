"""Fingerprints the user's code and the values that it uses, so that a build notices a change.

Besides files, that covers options and globals, and code that is in no file, as in a notebook or in
a module that was edited after its import. Only hashes leave this module.
"""

import argparse
import contextlib
import dataclasses
import datetime
import decimal
import dis
import enum
import fractions
import functools
import hashlib
import importlib
import inspect
import json
import logging
import os
import pathlib
import pickle
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardwright.errors import BuildError
from shardwright.runners import versions
from shardwright.runners.user_code import UserCode, is_user_module
from shardwright.storage import checksums

_LOG = logging.getLogger(__name__)
_HASHED_BY_REPR = (
    *(type(None), int, float, complex, bytes, bytearray, range, slice, np.generic, np.dtype),
    *(decimal.Decimal, fractions.Fraction, datetime.date, datetime.time, datetime.timedelta),
)
_CACHE = type(functools.cache(len))
# The attributes to hash, by type.
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    _CACHE: ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    enum.Enum: ("name", "value"),
}
_METHODS = (types.FunctionType, *(kind for kind in _PARTS if kind not in (re.Pattern, enum.Enum)))

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# TFDS's constructor sets these on each builder.
_SET_BY_TFDS = {"_original_state", "_version", "_data_dir", "_data_dir_root", "_builder_config"}
_MIN_BULK_LENGTH = 1000
# The generators behind functions such as `random.shuffle`. Each process seeds them differently.
_PYTHON_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_NUMPY_GENERATOR = np.random.rand.__self__  # type: ignore[attr-defined]

# Maps the digest of the values after each build of this process to the one before it.
_before: dict[str, str] = {}
# The digests of values that a build of this process changed before it failed.
_half_used: set[str] = set()


class Fingerprint(NamedTuple):
    """Identifies a builder's code.

    Attributes:
      hashes: one for each of the user's files, and one for the values that the code uses.
      is_users: whether the user's own code makes the examples.
      is_complete: whether every value that should be covered could be read.
    """

    hashes: Sequence[str]
    is_users: bool
    is_complete: bool = True


class State(NamedTuple):
    """The content of everything that some code can reach, at one moment.

    Attributes:
      is_complete: whether all of it could be read. That of a connection, say, cannot.
      may_hide_changes: whether the code can also change something that it does not hold, such as
        the generator of the module `random`.
    """

    digest: str
    is_complete: bool
    may_hide_changes: bool


@contextlib.contextmanager
def of_source(
    source: Any, code: UserCode, has_changed: Callable[[], bool] | None = None
) -> Iterator[Fingerprint]:
    """Yields the fingerprint of a source, for the length of a build. A built-in one has no hash.

    `has_changed` says whether making examples has changed the code's state. It is None for code
    that is declared to be stateless.
    """
    attributes = _attributes(source)
    load = attributes.get("load")
    has_own_load = load is not None and not _module_of(load).startswith("shardwright.builders.")
    if _is_copy_of_built_in(code):
        yield Fingerprint([], is_users=False)
    elif not (has_own_load or is_user_module(type(source).__module__, code)):
        yield Fingerprint(hashes_of_files(code), is_users=False)
    else:

        def digest() -> str:
            return _Walk(code, source.root).of_owner(source, [load])

        with _unaffected(digest, has_changed) as values:
            yield Fingerprint(_with_values(code, values), is_users=True)


@contextlib.contextmanager
def of_builder(
    builder: Any, code: UserCode, declared: Callable[[], object], is_stateless: bool
) -> Iterator[Fingerprint]:
    """Yields the fingerprint of a stock TFDS builder, for the length of a build.

    `declared` describes its features, which may come from a file, as the names of classes do.
    """
    walks: list[_DeepWalk] = []

    def digest() -> str:
        own = {
            name: value
            for name, value in vars(builder).items()
            if name not in _SET_BY_TFDS and not _is_cached_property(type(builder), name)
        }
        walks.append(_DeepWalk(code))
        values = [builder.builder_config, declared(), *sorted(own.items())]
        return walks[-1].of_owner(builder, values, {})

    with _unaffected(digest, None if is_stateless else lambda: True) as values:
        yield Fingerprint(_with_values(code, values), True, not walks[0].has_unread_value)


def state_of(values: Sequence[object], code: UserCode, root: str) -> State:
    """Reads all that these functions and objects can reach. `root` is the source's folder."""
    walk = _DeepWalk(code, root, may_import=True)
    digest = walk.of_values(values)
    return State(digest, not (walk.has_unread_value or walk.has_cache), walk.may_hide_changes)


def of_object(value: object) -> str:
    """Hashes the user's methods of an object, and the attributes and globals that they name."""
    return _DeepWalk(UserCode()).of_owner(value, [])


def hashes_of_files(code: UserCode) -> list[str]:
    # Names are omitted, since `tfds build PATH` imports a file under another name.
    texts = (*code.files.values(), *code.staged.values())
    return sorted(checksums.sha256(text) for text in texts if text)


def _with_values(code: UserCode, values: str) -> list[str]:
    return sorted([*hashes_of_files(code), checksums.sha256(bytes.fromhex(values))])


@contextlib.contextmanager
def _unaffected(digest: Callable[[], str], has_changed: Callable[[], bool] | None) -> Iterator[str]:
    """Yields the digest as it was before any build of this process, say, filled a cache."""
    start = digest()
    if has_changed and start in _half_used:
        raise BuildError(
            "An earlier build in this process failed after the builder's code had changed a global "
            "or an attribute. A build from that state could lose examples, as with a set of those "
            "already seen. Reset it, or restart Python. If it is only a cache, pass processes=True "
            "or set PROCESSES = True."
        )
    original, has_failed = _before.get(start, start), True
    try:
        yield original
        has_failed = False
    finally:
        end = digest()
        _before[end] = original
        if has_failed and end != start and has_changed and has_changed():
            _half_used.add(end)


def _is_copy_of_built_in(code: UserCode) -> bool:
    """`tfds build builders/image_folder` imports a built-in builder as if it were the user's."""
    texts = set(filter(None, code.files.values()))
    folder = versions.package_folders()["shardwright.builders"]
    return bool(texts) and texts <= {path.read_bytes() for path in folder.glob("*.py")}


class _Walk:
    """Hashes the user's code and values. Of another library's object it takes only the type.

    Ledgers hold its digests, so a change in what it hashes makes every rerun report a change.
    """

    def __init__(self, code: UserCode, root: str = "") -> None:
        self._code = code
        self._hash: Any = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # The references prevent reuse of ids.
        self._named: set[str] = set()
        # Only attributes that the code names count: `args` also holds --overwrite and the like.
        self._unvisited: list[dict[str, Any]] = []
        # Moving a source or a project is not a change.
        known = {str(root), *code.folders, *_folders_here(code)}
        folders = sorted(known - {"/", ""}, key=len, reverse=True)
        self._folders = [json.dumps(folder)[:-1] for folder in folders]

    def of_owner(
        self, owner: object, values: Sequence[object], attributes: dict[str, Any] | None = None
    ) -> str:
        """Hashes an object's class, `values`, and those of its attributes that the code names."""
        self._seen[id(owner)] = 0, owner
        self._unvisited.append(_attributes(owner) if attributes is None else attributes)
        return self.of_values([type(owner), *values])

    def of_values(self, values: Sequence[object]) -> str:
        waiting = list(values)
        while waiting:
            while waiting:
                waiting += self._parts(waiting.pop())
            for number, attributes in enumerate(self._unvisited):
                for name in sorted(self._named & attributes.keys()):
                    waiting += [number, name, attributes.pop(name)]
        return self._hash.hexdigest()

    def _update(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _without_folders(self, as_json: str) -> str:
        for folder in self._folders:
            as_json = as_json.replace(folder, "\0")
        return as_json

    def _is_user_class(self, kind: type) -> bool:
        return is_user_module(kind.__module__, self._code)

    def _parts(self, value: Any) -> Iterable[Any]:
        """Hashes a value, and returns its children."""
        kind = type(value)  # isinstance would load a lazy module.
        if issubclass(kind, str | pathlib.PurePath):
            self._update(self._without_folders(json.dumps(str(value))))
            return ()
        if issubclass(kind, _HASHED_BY_REPR):
            self._update(value)
            return ()
        if kind not in (tuple, frozenset):  # Their identity is not deterministic.
            if id(value) in self._seen:
                self._update(self._seen[id(value)][0], "again")
                return ()
            self._seen[id(value)] = len(self._seen), value
        parts = self._children(value, kind)
        self._update(kind.__name__, len(parts))
        return parts

    def _children(self, value: Any, kind: type) -> list[Any]:
        if issubclass(kind, list | tuple | dict) and len(value) > _MIN_BULK_LENGTH:
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # This is a fast path.
                self._update(self._without_folders(json.dumps(value)))
                return []
        if issubclass(kind, list | tuple):
            return list(value)
        if issubclass(kind, set | frozenset):
            return sorted(value, key=repr)
        if issubclass(kind, dict | types.MappingProxyType):
            return list(value.items())
        if issubclass(kind, np.ndarray):
            return _array(value)
        if kind.__module__.startswith("pandas") and hasattr(kind, "to_csv"):
            return [value.to_csv()]
        for wrapper, names in _PARTS.items():
            if issubclass(kind, wrapper):
                return [getattr(value, name) for name in names]
        if kind is types.CodeType:
            return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.ModuleType and not is_user_module(value.__name__, self._code):
            return [value.__name__]
        if kind in (types.ModuleType, argparse.Namespace):
            self._unvisited.append(_attributes(value))
        elif (
            kind is types.SimpleNamespace
            or dataclasses.is_dataclass(kind)
            or self._is_user_class(kind)
        ):
            return [kind, *sorted(_attributes(value).items())]
        elif kind in (types.BuiltinFunctionType, types.MethodDescriptorType, np.ufunc):
            return [value.__name__]
        else:
            return self._library_object(value)
        return []

    def _library_object(self, value: object) -> list[Any]:
        return []

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        if not is_user_module(scope.get("__name__"), self._code):
            return [code.co_qualname, getattr(function, "__wrapped__", None)]
        names = {name for each in _nested(code) for name in each.co_names}
        self._named |= names
        self._named |= {c for each in _nested(code) for c in each.co_consts if type(c) is str}
        # Source text, unlike bytecode, is the same in every version of Python.
        parts = [code.co_qualname if code in self._in_files else code]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
        used = [(name, scope[name]) for name in sorted(names & scope.keys()) if name[:2] != "__"]
        return [*parts, function.__defaults__, function.__kwdefaults__, *used]

    def _class(self, kind: type) -> list[Any]:
        if not self._is_user_class(kind):
            return [kind.__name__]
        members = dict(vars(kind))
        methods = [
            (name, members.pop(name))
            for name, member in list(members.items())
            if issubclass(type(member), _METHODS) and not _is_generated(name, member)
        ]
        self._unvisited.append(_without_dunders(members))
        return [*methods, *filter(self._is_user_class, kind.__bases__)]

    @functools.cached_property
    def _in_files(self) -> set[types.CodeType]:
        files = self._code.files.items()
        modules = (compile(text, path, "exec", dont_inherit=True) for path, text in files)
        return {each for module in modules for each in _nested(module)}


class _DeepWalk(_Walk):
    """Also hashes the content of other libraries' objects, and notes what it cannot read."""

    def __init__(self, code: UserCode, root: str = "", may_import: bool = False) -> None:
        super().__init__(code, root)
        self._may_import = may_import
        self._hash = xxhash.xxh3_128()  # A model may have gigabytes.
        self.has_unread_value = self.has_cache = self.may_hide_changes = False

    def _children(self, value: Any, kind: type) -> list[Any]:
        self.may_hide_changes |= value is random or value is _PYTHON_GENERATOR
        self.has_cache |= kind is _CACHE and is_user_module(_module_of(value), self._code)
        # A logger has the name of its module, which depends on how the builder was imported.
        if value is _PYTHON_GENERATOR or value is _NUMPY_GENERATOR or kind is logging.Logger:
            return []
        if kind is np.ndarray and not value.dtype.hasobject:  # A table may hold a million.
            self._hash.update(f"{value.dtype.str}{value.shape}".encode())
            self._hash.update(value.ravel().view(np.uint8))
            return []
        if kind.__name__ == "LazyModule":  # TFDS's builders import TensorFlow this way.
            return [vars(value).get("module_name")]
        if issubclass(kind, set | frozenset) and {str, int}.issuperset(map(type, value)):
            return [sorted(value, key=repr)]  # A long list takes the fast path.
        if kind is types.BuiltinMethodType and type(value.__self__) is not types.ModuleType:
            return [value.__name__, value.__self__]
        if dataclasses.is_dataclass(kind) and not self._is_user_class(kind):
            return [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        return super()._children(value, kind)

    def _function(self, function: types.FunctionType) -> list[Any]:
        parts = super()._function(function)
        if not is_user_module(function.__globals__.get("__name__"), self._code):
            return parts
        imported = _imported_by(function.__code__)
        self.may_hide_changes |= "random" in imported
        # A module that is imported inside a function is no global, but it can hold state too.
        own = [
            name
            for name in sorted(self._code.modules)
            if self._may_import and not imported.isdisjoint({name, name.rpartition(".")[2]})
        ]
        return [*parts, _without_dunders(vars(function)), *map(self._module, own)]

    def _class(self, kind: type) -> list[Any]:
        """Sorts the methods, since a class that was pickled by value has them in another order."""
        return sorted(super()._class(kind), key=lambda part: part[0] if type(part) is tuple else "")

    def _module(self, name: str) -> types.ModuleType | None:
        try:
            return importlib.import_module(name)
        except Exception as error:  # The code reports it, if it reaches that import.
            _LOG.info("The values of the module %s cannot be read: %r", name, error)
            self.may_hide_changes = True
            return None

    def _library_object(self, value: object) -> list[Any]:
        pickler = _ContentPickler(self._hash.update, self._code)
        try:
            pickler.dump(value)
        except Exception as error:  # Each library refuses with an error of its own.
            _LOG.info("The content of a %s cannot be read: %r", type(value).__name__, error)
            self.has_unread_value = True
        return pickler.users_code


class _ContentPickler(pickle.Pickler):
    """Writes the same bytes for the same content in every process. Nothing loads them.

    Attributes:
      users_code: the user's functions and classes that it met, for the walk to follow.
    """

    def __init__(self, write: Callable[[bytes], object], code: UserCode) -> None:
        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._code = code
        self.users_code: list[object] = []

    def persistent_id(self, value: Any) -> object:
        """Returns what stands for a value that pickle would write differently each time."""
        kind = type(value)
        if kind is str:  # Pickle would write which equal strings are one object.
            return value.encode(errors="surrogatepass")
        if kind in (set, frozenset):
            return sorted(value, key=repr)
        if kind in _LOCKS:
            return kind.__name__
        if kind is types.FunctionType or issubclass(kind, type):
            if is_user_module(value.__module__, self._code):
                self.users_code.append(value)
            return value.__qualname__ if kind is types.FunctionType else None
        torch = sys.modules.get("torch")
        if torch and issubclass(kind, torch.Tensor):  # Its own pickle holds its address.
            flat = value.detach().cpu().reshape(-1).contiguous()
            return [str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy()]
        return None


def _module_of(value: object) -> str:
    return str(getattr(value, "__module__", ""))


def _is_cached_property(kind: type, name: str) -> bool:
    member = inspect.getattr_static(kind, name, None)
    return isinstance(member, functools.cached_property | property)


def _array(array: np.ndarray) -> list[Any]:
    if isinstance(array, np.memmap):  # It may be huge.
        return [array.filename, array.shape]
    if array.dtype.hasobject:
        return [array.tolist()]
    return [array.dtype, array.shape, hashlib.sha256(np.ravel(array).view("u1").data).digest()]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported_by(code: types.CodeType) -> set[str]:
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname.startswith("IMPORT_")}


def _folders_here(code: UserCode) -> set[str]:
    """A worker imports its copy of the user's modules from a temporary folder."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in code.modules)
    return {os.path.dirname(file) for file in files if file}


def _is_generated(name: str, member: Any) -> bool:
    """Detects, say, a dataclass's `__init__`."""
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    return name[:2] == "__" and getattr(code, "co_filename", None) == "<string>"


def _attributes(value: object) -> dict[str, Any]:
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    slots = [each.__name__ for each in members if type(each) is types.MemberDescriptorType]
    in_slots = {name: getattr(value, name, None) for name in slots}
    return _without_dunders({**in_slots, **getattr(value, "__dict__", {})})


def _without_dunders(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name[:2] != "__"}
