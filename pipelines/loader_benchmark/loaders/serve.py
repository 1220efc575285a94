"""Runs one loader for the benchmark. Usage: serve.py SCRIPT LIBRARY CORE...

Each line of standard input names a file with a request in JSON. The reply is a line of JSON.
"""

import collections
import gc
import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

_PACKAGE = "shardwright_loaders"


class _Loader:
    def __init__(self, script: str, library: str) -> None:
        self._script_path, self._library = script, library
        self._epochs: dict[str, Callable[[], Iterable[Any]]] = {}

    def start(self) -> dict[str, Any]:
        _import_file(_PACKAGE, os.path.join(os.path.dirname(__file__), "__init__.py"))
        name = os.path.splitext(os.path.basename(self._script_path))[0]
        self._script = _import_file(f"{_PACKAGE}.{name}", self._script_path)
        return {"version": importlib.import_module(self._library).__version__}

    def open(self, job: dict[str, Any]) -> dict[str, Any]:
        job_class = importlib.import_module(f"{_PACKAGE}.job").Job
        self._epochs[str(job)] = self._script.load(job_class(**job))
        return {}

    def epoch(self, job: dict[str, Any]) -> dict[str, Any]:
        labels: collections.Counter[int] = collections.Counter()
        result: dict[str, Any] = {"examples": 0, "largest_batch": 0, "seconds": 0.0}
        batches = self._epochs[str(job)]
        started = time.perf_counter()
        for data, batch_labels in batches():
            # Timing ends at the last batch, since tf.data can take seconds to stop its threads.
            result["seconds"] = time.perf_counter() - started
            if "first_batch_seconds" not in result:
                result["first_batch_seconds"] = result["seconds"]
                result["shape"] = list(getattr(data, "shape", ()))[1:]
                result["dtype"] = _type_name(data)
            result["examples"] += len(data)
            result["largest_batch"] = max(result["largest_batch"], len(data))
            if batch_labels is not None:
                array = batch_labels.numpy() if hasattr(batch_labels, "numpy") else batch_labels
                labels.update(array.reshape(-1).tolist())
        return {**result, "class_sizes": sorted(labels.values())}

    def close(self) -> dict[str, Any]:
        self._epochs.clear()
        gc.collect()
        return {}


def _type_name(data: Any) -> str | None:
    dtype = getattr(data, "dtype", None)
    return None if dtype is None else str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _import_file(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(script: str, library: str, *cores: str) -> None:
    os.sched_setaffinity(0, map(int, cores))  # This must precede any library's core count.
    # What a library or its children print or read must not get into the requests or replies.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    loader = _Loader(script, library)
    for line in requests:
        with open(line.rstrip("\n")) as file:
            request = json.load(file)
        try:
            reply = getattr(loader, request.pop("action"))(**request)
        except Exception as error:
            traceback.print_exc()
            reply = {
                "error": f"{type(error).__name__}: {error}",
                "missing": isinstance(error, ModuleNotFoundError),
            }
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
