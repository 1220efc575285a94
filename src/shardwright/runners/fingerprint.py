"""Fingerprints the user's code, so that a rerun detects a change in it.

Besides files, it covers the values that a source holds or uses, such as options and globals, and
code that is in no file, as in a notebook or in a module that was edited after its import.
"""

import argparse
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import json
import pathlib
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardwright.runners import versions
from shardwright.runners.user_code import UserCode, is_user_module

_HASHED_BY_REPR = (
    *(type(None), int, float, complex, bytes, bytearray, range, slice, np.generic, np.dtype),
    *(decimal.Decimal, fractions.Fraction, datetime.date, datetime.time, datetime.timedelta),
)
# The attributes to hash, by type.
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    enum.Enum: ("name", "value"),
}
_METHODS = (types.FunctionType, *(kind for kind in _PARTS if kind not in (re.Pattern, enum.Enum)))

_MIN_BULK_LENGTH = 1000

# Maps the fingerprint after each build of this process to the one before it.
_before: dict[str, str] = {}


@contextlib.contextmanager
def of_code(source: Any, code: UserCode) -> Iterator[list[str]]:
    """Yields the fingerprints of the user's files and values. A built-in source has none.

    A later build ignores changes that the block itself makes, such as filling a cache.
    """
    if _is_copy_of_built_in(code):
        yield []
        return
    found = _Walk(source, code).digest()
    if found is None:
        yield code.fingerprint()
        return
    found = _before.get(found, found)
    try:
        yield [*code.fingerprint(), found]
    finally:
        _before[_Walk(source, code).digest() or found] = found


def runs_users_code(loader: Any, code: UserCode) -> bool:
    """Whether the `load` that workers call is a user's own, and not that of a built-in builder."""
    load = loader.load
    is_users = isinstance(load, functools.partial) or is_user_module(
        getattr(load, "__module__", ""), code
    )
    return is_users and not _is_copy_of_built_in(code)


def _is_copy_of_built_in(code: UserCode) -> bool:
    """`tfds build builders/image_folder` imports a built-in builder as if it were the user's."""
    texts = set(filter(None, code.files.values()))
    folder = versions.package_folders()["shardwright.builders"]
    return bool(texts) and texts <= {path.read_bytes() for path in folder.glob("*.py")}


class _Walk:
    def __init__(self, source: Any, code: UserCode) -> None:
        self._source, self._code = source, code
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # The references prevent reuse of ids.
        self._named: set[str] = set()
        # Only attributes that the code names count: `args` also holds --overwrite and the like.
        self._unvisited: list[dict[str, Any]] = []
        # Moving a source or a project is not a change.
        folders = sorted({str(source.root), *code.folders} - {"/", ""}, key=len, reverse=True)
        self._folders = [json.dumps(folder)[:-1] for folder in folders]

    def digest(self) -> str | None:
        source, load = self._source, _attributes(self._source).get("load")
        is_built_in = load is None or str(getattr(load, "__module__", "")).startswith(
            "shardwright.builders."
        )
        if is_built_in and not self._is_user_class(type(source)):
            return None
        self._seen[id(source)] = 0, source
        self._unvisited.append(_attributes(source))
        waiting = [type(source), load]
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
