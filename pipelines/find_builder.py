"""Finds the builder that a command names: a built-in one, a user's, or one of TFDS's catalog."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import pathlib
import pkgutil
import sys
import traceback
import types
from typing import Any

from tensorflow_datasets.core import dataset_builder, naming, registered

from shardwright.errors import BuildError, UsageError

_BUILT_IN = "shardwright.builders"


def built_in_names() -> list[str]:
    package = importlib.import_module(_BUILT_IN)
    return sorted(module.name for module in pkgutil.iter_modules(package.__path__))


def find_builder(name_or_path: str) -> type[Any]:
    built_in = built_in_names()
    if name_or_path in built_in:
        return _only_builder(importlib.import_module(f"{_BUILT_IN}.{name_or_path}"), name_or_path)
    given = pathlib.Path(name_or_path).expanduser()
    # These are the forms that `tfds build` accepts.
    stem = given.resolve().name
    in_folder = given / f"{stem}_dataset_builder.py", given / f"{stem}.py"
    for path in (given, *in_folder, pathlib.Path(f"{given}.py")):
        if path.is_file() and path.suffix == ".py":
            return _only_builder(_import_file(path.resolve()), str(path))
    top, dot, _ = name_or_path.partition(".")
    if dot and top.isidentifier() and importlib.util.find_spec(top) and given.suffix != ".py":
        return _only_builder(_import(name_or_path, name_or_path), name_or_path)
    if name := _catalog_name(name_or_path)[0]:
        with contextlib.suppress(registered.DatasetNotFoundError):
            return registered.imported_builder_cls(name)
    raise UsageError(
        f"{name_or_path} is not a built-in builder ({', '.join(built_in)}), a Python file, an "
        "installed package's module or a dataset of TFDS's catalog"
    )


def catalog_arguments(name_or_path: str, builder: type[Any]) -> dict[str, Any]:
    """Returns the config and the version in a name such as `coco/2017:1.1.0`."""
    is_in_catalog = builder.__module__.startswith("tensorflow_datasets.")
    return _catalog_name(name_or_path)[1] if is_in_catalog else {}


def _catalog_name(text: str) -> tuple[str | None, dict[str, Any]]:
    try:
        name, arguments = naming.parse_builder_name_kwargs(text)
    except ValueError:
        return None, {}
    # A namespace names a community dataset, whose code TFDS would download.
    return None if name.namespace else name.name, arguments


def _import_file(path: pathlib.Path) -> types.ModuleType:
    """Imports a file from the folder above its top package, so that its own imports work."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if len(parts) == 1 and _import_as_package(path.parent):
        parts.insert(0, path.parent.name)
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))  # Under `tfds build`, it can import its neighbors by name.
    module = _import(".".join(parts), str(path))
    if getattr(module, "__file__", None) != str(path):
        raise UsageError(f"Python already has a module named {module.__name__}; rename {path}")
    return module


def _import_as_package(folder: pathlib.Path) -> bool:
    """Makes a plain folder a package, as `tfds build` does, unless its name is taken.

    TFDS finds a builder's README, citation and checksums through its package.
    """
    name = folder.name
    if not name or "." in name:
        return False
    if name in sys.modules:
        return str(folder) in getattr(sys.modules[name], "__path__", ())
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder.parent)])
    taken = importlib.util.find_spec(name)
    if not spec or spec.origin or (taken and taken.origin):  # A namespace package has no origin.
        return False
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return True


def _import(name: str, where: str) -> types.ModuleType:
    try:
        with registered.skip_registration():  # Its name may be one that TFDS already has.
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == where]
        place = where + "".join(lines[-1:])
        raise BuildError(f"Cannot import {place}: {type(error).__name__}: {error}") from error


def _only_builder(module: types.ModuleType, where: str) -> type[Any]:
    found = {
        member
        for member in vars(module).values()
        if inspect.isclass(member)
        and issubclass(member, dataset_builder.DatasetBuilder)
        and member.__module__ == module.__name__
        and not inspect.isabstract(member)
    }
    found -= {base for member in found for base in member.__mro__[1:]}
    if len(found) != 1:
        raise UsageError(
            f"{where} must define one subclass of shardwright.Builder or of a TFDS builder; "
            f"it defines {len(found)}"
        )
    return found.pop()
