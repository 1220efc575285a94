"""Imports a slow module on a thread, while this one waits for files or for code without the GIL."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from concurrent import futures
from types import ModuleType

_running: set[futures.Future[ModuleType]] = set()


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Imports `module` during the block, whose end waits for it.

    The block must not run a user's code. Two threads that enter one package by different modules
    can make either import fail, and only our own imports are known.
    """
    with futures.ThreadPoolExecutor(1, f"import {module}") as pool:
        imported = pool.submit(importlib.import_module, module)
        _running.add(imported)
        imported.add_done_callback(_running.discard)
        yield
    imported.result()


def _wait_for_imports() -> None:
    """A forked process would have half of a module, and the locks of a thread that it lacks."""
    futures.wait(list(_running))


os.register_at_fork(before=_wait_for_imports)
