"""A lease: an object that its holder keeps rewriting, and that others may take once it is stale.

It compares versions of the object and not times, so the machines' clocks need not agree.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Protocol

from shardwright.storage import retention
from shardwright.storage.base import Storage

_LOG = logging.getLogger(__name__)
_RENEW_SECONDS = 2  # GCS allows one write a second to an object.
_STALE_SECONDS = 8
_WATCH_SECONDS = 0.25


class VersionedStorage(Storage, Protocol):
    def upload(self, path: str, data: bytes, if_version: int | None = None) -> None: ...


@contextlib.contextmanager
def hold(files: VersionedStorage, fail_fast: Storage, path: str) -> Iterator[Callable[[], bool]]:
    """Holds the lease. It is released through `fail_fast`, so that an outage cannot delay exit."""
    token = uuid.uuid4().hex.encode()

    def version() -> int:
        try:
            return files.version(path)
        except FileNotFoundError:
            return 0

    def is_mine(through: Storage = files) -> bool:
        try:
            return through.read(path).startswith(token)
        except FileNotFoundError:
            return False

    def claim(expected: int) -> bool:
        try:
            # On S3, only new content makes a new version.
            files.upload(path, token + uuid.uuid4().hex.encode(), if_version=expected)
        except FileExistsError:
            return is_mine()  # A retry can conflict with its own first attempt.
        return True

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            try:
                current = version()
                if not (is_mine() and claim(current)):
                    return
            except PermissionError as error:  # As under a retention policy.
                _LOG.info("The bucket does not let the lock %s be renewed: %s", path, error)
            except OSError as error:  # If the lock is lost as a result, the commit notices.
                _LOG.warning("Could not renew the lock %s: %s", path, error)

    seen = version()
    stale_at = time.monotonic() + _STALE_SECONDS
    while seen and time.monotonic() < stale_at:
        time.sleep(_WATCH_SECONDS)
        if version() != seen:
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
            with retention.Discarding(fail_fast):
                if is_mine(fail_fast):
                    fail_fast.remove(path)
        except OSError as error:  # It must not hide how the build ended.
            _LOG.warning("Could not release the lock %s, which will go stale: %s", path, error)
