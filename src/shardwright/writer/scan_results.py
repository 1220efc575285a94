"""Keeps the result of each batch of scans in a file, which is named for the batch's fingerprint.

That is how a worker hands a result to the launcher. The fingerprint covers the version of each
object that was read, so a rerun or a resumed build can use the same file.
"""

import hashlib
import io
import pickle
import zlib
from typing import Any

import numpy as np

from shardwright import storage
from shardwright.errors import BuildError, ResourceError, ShardwrightError
from shardwright.storage.scanning import Batch, Threads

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


def serialize(batch: Batch) -> bytes:
    return zlib.compress(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL), 1)


def name_of(batch: Batch, version: str) -> str:
    pickler = _NamePickler(out := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # With a memo of shared objects, equal batches could give other bytes.
    pickler.dump((version, batch))
    return hashlib.sha256(out.getbuffer()).hexdigest()[:32]


def write(serialized: bytes, path: str) -> None:
    """Runs a batch, and writes its results. It is idempotent."""
    try:
        outcome: list[Any] | ShardwrightError = [*pickle.loads(zlib.decompress(serialized)).run()]
    except ResourceError:
        raise
    except ShardwrightError as error:  # A retry would end the same way, and blur the message.
        outcome = error
    _DataPickler(out := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(outcome)
    storage.write(path, zlib.compress(out.getbuffer()))


def read(path: str) -> list[Any]:
    """Returns the results of a batch, or raises its error. An error is not kept."""
    try:
        outcome = _DataUnpickler(io.BytesIO(zlib.decompress(storage.read(path)))).load()
    except FileNotFoundError:
        outcome = BuildError(
            f"{path} was not written. The workers and the launcher must see the same storage."
        )
    except (pickle.UnpicklingError, zlib.error) as error:
        outcome = BuildError(f"{path} is not the result of a scan ({error}); run the build again")
    if isinstance(outcome, ShardwrightError):
        storage.get_filesystem(path).remove(path)
        raise outcome
    return outcome


class _NamePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Threads, ()) if isinstance(value, Threads) else NotImplemented


class _DataPickler(pickle.Pickler):
    """NumPy's own way to load an array can make objects of any bytes, so it is not allowed."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _array, (value.tobytes(), value.dtype.str, value.shape)
        return NotImplemented


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


class _DataUnpickler(pickle.Unpickler):
    """Others may be able to write to the bucket, and must not run code on the launcher by that."""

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
