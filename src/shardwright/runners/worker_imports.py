"""Finds the packages that workers need, which may be fewer than the user's modules import.

Those modules are pickled by value, so a worker imports only what the pickle refers to, and what
the functions in it import.
"""

import dis
import io
import pickle
import sys
import types
from typing import Any

from apache_beam.internal.cloudpickle import cloudpickle

from shardwright.runners import payload
from shardwright.runners.user_code import UserCode, is_user_module

# These import TensorFlow on first use, and do not require it.
_USE_TENSORFLOW = frozenset({"keras", "tensorflow_datasets"})


def of_content(content: object, code: UserCode) -> frozenset[str]:
    """Returns the third-party top-level modules that a worker imports to load and run `content`."""
    pickler = _RecordingPickler(io.BytesIO())
    try:
        with payload.pickling_by_value(code):
            pickler.dump(content)
    except (pickle.PicklingError, TypeError, RecursionError):
        return code.imports  # The workers will import the user's modules instead.
    own = {name.partition(".")[0] for name in code.modules}
    found = _top_level(pickler.imported | pickler.named)
    if _top_level(pickler.imported) & (own | {""}):  # A module's file runs from its top.
        found |= code.imports
    if _top_level(pickler.imported | pickler.named) & _USE_TENSORFLOW:
        found.add("tensorflow")
    found |= _top_level({name for name in pickler.homes if not is_user_module(name, code)})
    return frozenset(found - own - {"", "apache_beam", "shardwright"} - sys.stdlib_module_names)


def _top_level(names: set[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


class _RecordingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named: set[str] = set()  # The modules that the code has as globals.
        self.imported: set[str] = set()  # Those that it imports inside functions.
        self.homes: set[str] = set()  # Those that define its classes and functions.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)  # isinstance would load a lazy module.
        if issubclass(kind, types.ModuleType):
            self.named.add(value.__name__)
        elif kind is types.CodeType:
            self.imported.update(_imports_of(value))
        elif kind.__name__ == "LazyModule":  # TFDS's builders import TensorFlow this way.
            self.named.add(vars(value).get("module_name", ""))
        elif callable(value) and isinstance(home := getattr(value, "__module__", None), str):
            self.homes.add(home)
        return super().reducer_override(value)


def _imports_of(code: types.CodeType) -> set[str]:
    """A relative import gives an empty name."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return {
        "" if level.argval else step.argval
        for level, step in zip(steps, steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    }
