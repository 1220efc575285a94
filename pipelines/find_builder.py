"""Finds the builder that a command names: a built-in one, or that of a user's file or module."""

import importlib
import importlib.util
import inspect
import pathlib
import pkgutil
import sys
import traceback
import types

from tensorflow_datasets.core import registered

import shardwright
from shardwright.errors import BuildError, UsageError

_BUILT_IN = "shardwright.builders"


def built_in_names() -> list[str]:
    package = importlib.import_module(_BUILT_IN)
    return sorted(module.name for module in pkgutil.iter_modules(package.__path__))


def find_builder(name_or_path: str) -> type[shardwright.Builder]:
    built_in = built_in_names()
    if name_or_path in built_in:
        return _only_builder(importlib.import_module(f"{_BUILT_IN}.{name_or_path}"), name_or_path)
    given = pathlib.Path(name_or_path).expanduser()
    # These are the forms that `tfds build` accepts.
    for path in (given, given / f"{given.name}.py", pathlib.Path(f"{given}.py")):
        if path.is_file() and path.suffix == ".py":
            return _only_builder(_import_file(path.resolve()), str(path))
    top, dot, _ = name_or_path.partition(".")
    if dot and top.isidentifier() and importlib.util.find_spec(top) and given.suffix != ".py":
        return _only_builder(_import(name_or_path, name_or_path), name_or_path)
    raise UsageError(
        f"{name_or_path} is not a built-in builder ({', '.join(built_in)}), a Python file or an "
        "installed package's module"
    )


def _import_file(path: pathlib.Path) -> types.ModuleType:
    """Imports a file from the folder above its top package, so that its own imports work."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    module = _import(".".join(parts), str(path))
    if getattr(module, "__file__", None) != str(path):
        raise UsageError(f"Python already has a module named {module.__name__}; rename {path}")
    return module


def _import(name: str, where: str) -> types.ModuleType:
    try:
        with registered.skip_registration():  # Its name may be one that TFDS already has.
            return importlib.import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == where]
        place = where + "".join(lines[-1:])
        raise BuildError(f"Cannot import {place}: {type(error).__name__}: {error}") from error


def _only_builder(module: types.ModuleType, where: str) -> type[shardwright.Builder]:
    found = {
        member
        for member in vars(module).values()
        if inspect.isclass(member)
        and issubclass(member, shardwright.Builder)
        and member.__module__ == module.__name__
        and not inspect.isabstract(member)
    }
    found -= {base for member in found for base in member.__mro__[1:]}
    if len(found) != 1:
        raise UsageError(
            f"{where} must define one subclass of shardwright.Builder; it defines {len(found)}"
        )
    return found.pop()
