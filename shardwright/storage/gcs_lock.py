"""A lock on GCS: an object that its holder keeps rewriting, and that anyone may take once stale.

It compares generations, not clocks, so the machines' times need not agree.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwright.storage.gcs import GcsStorage

_LOG = logging.getLogger(__name__)
_RENEW_SECONDS = 2  # GCS allows one write a second to an object.
_STALE_SECONDS = 8
_WATCH_SECONDS = 0.25


@contextlib.contextmanager
def held(files: GcsStorage, fail_fast: GcsStorage, path: str) -> Iterator[Callable[[], bool]]:
    """It is freed through `fail_fast`, so that an outage cannot hold up a build that is ending."""
    token = uuid.uuid4().hex.encode()

    def generation() -> int:
        try:
            return files.described(path).generation
        except FileNotFoundError:
            return 0

    def is_mine(through: GcsStorage = files) -> bool:
        try:
            return through.read(path) == token
        except FileNotFoundError:
            return False

    def claim(expected: int) -> bool:
        try:
            files.upload(path, token, if_generation_match=expected)
        except FileExistsError:
            return is_mine()  # A retried request can trip over its own first try.
        return True

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            try:
                current = generation()
                if not (is_mine() and claim(current)):
                    return
            except OSError as error:  # If the lock is lost by this, the commit finds out.
                _LOG.warning("Could not renew the lock %s: %s", path, error)

    seen = generation()
    stale_at = time.monotonic() + _STALE_SECONDS
    while seen and time.monotonic() < stale_at:
        time.sleep(_WATCH_SECONDS)
        if generation() != seen:
            raise BlockingIOError(path)
    if not claim(seen):
        raise BlockingIOError(path)
    released = threading.Event()
    renewer = threading.Thread(target=renew, name="shardwright-lock", daemon=True)
    renewer.start()
    try:
        yield is_mine
    finally:
        released.set()
        renewer.join(_RENEW_SECONDS)  # A renewal that comes later fails its precondition.
        try:
            if is_mine(fail_fast):
                fail_fast.remove(path)
        except OSError as error:  # It must not hide how the build ended.
            _LOG.warning("Could not free the lock %s, which will go stale: %s", path, error)
