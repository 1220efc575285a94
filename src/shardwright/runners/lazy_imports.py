"""Lets one thread of a worker import TFDS while the others run.

TFDS defers its own imports with `epy.lazy_imports`, which replaces `__import__` in the whole
process. Another thread that imports a function just then gets a stand-in that cannot be called.
"""

import builtins
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from etils import epy
from etils.epy import lazy_imports_utils

_lock = threading.RLock()


def confine_to_their_thread() -> None:
    if hasattr(lazy_imports_utils, "_lazy_import"):  # Any later etils may be installed.
        epy.lazy_imports = _lazy_in_this_thread


@contextlib.contextmanager
def _lazy_in_this_thread(
    *, error_callback: Any = None, success_callback: Any = None
) -> Iterator[None]:
    thread = threading.get_ident()

    def choose(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return usual(*arguments, **options)
        return lazy_imports_utils._lazy_import(  # noqa: SLF001
            *arguments, **options, error_callback=error_callback, success_callback=success_callback
        )

    with _lock:  # Blocks that overlapped would restore each other's function.
        usual, builtins.__import__ = builtins.__import__, choose
        try:
            yield
        finally:
            builtins.__import__ = usual
