"""Hands the result of a call from a worker to the launcher, through a file.

Others may be able to write to the bucket, so reading such a file runs no code that it names.
"""

import io
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright import storage
from shardwright.errors import BuildError, ResourceError, ShardwrightError

# Besides our own classes, a result may hold only these, such as the values of a table's labels.
_PLAIN_DATA = {
    __name__: {"_array"},
    "array": {"array", "_array_reconstructor"},
    "builtins": {"range", "set", "frozenset", "bytearray"},
    "collections": {"Counter"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
}


def write(call: Callable[[], object], path: str) -> None:
    """Makes the call, and writes its result. It is idempotent if the call is."""
    try:
        outcome = call()
    except ResourceError:
        raise
    except ShardwrightError as error:  # A retry would end the same way, and blur the message.
        outcome = error
    out = io.BytesIO()
    _DataPickler(out, pickle.HIGHEST_PROTOCOL).dump(outcome)
    storage.write(path, zlib.compress(out.getbuffer()))


def read(path: str) -> Any:
    """Returns the result of a call, or raises its error. An error is not kept."""
    try:
        outcome = _DataUnpickler(io.BytesIO(zlib.decompress(storage.read(path)))).load()
    except FileNotFoundError:
        outcome = BuildError(
            f"{path} was not written. The workers and the launcher must see the same storage."
        )
    except (pickle.UnpicklingError, zlib.error) as error:
        outcome = BuildError(f"{path} is not the result of a worker ({error}); run the job again")
    if isinstance(outcome, ShardwrightError):
        storage.discard(path)
        raise outcome
    return outcome


class _DataPickler(pickle.Pickler):
    """NumPy's own way to load an array can make objects of any bytes, so it is not allowed."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _array, (value.tobytes(), value.dtype.str, value.shape)
        return NotImplemented


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_plain = name in _PLAIN_DATA.get(module, ())
        if is_plain or (module.startswith("shardwright.") and "." not in name):
            found = super().find_class(module, name)
            if is_plain or _is_data(found):
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _is_data(found: Any) -> bool:
    if not (isinstance(found, type) and found.__module__.startswith("shardwright.")):
        return False
    return issubclass(found, tuple | ShardwrightError) or hasattr(found, "__dataclass_fields__")
