"""Sends requests with the credentials that the process has now, or with none to a public bucket."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

# A bucket may refuse thousands of requests for another reason, such as a retention policy.
_EAGER_SEARCHES, _PAUSE_SECONDS = 5, 10


class Connection(Protocol):
    @property
    def identity(self) -> Hashable | None:
        """Tells one set of credentials from another. It is None if none were found."""


_Connection = TypeVar("_Connection", bound=Connection)
_Result = TypeVar("_Result")


class Connector(Generic[_Connection]):
    """Keeps one connection, and looks for credentials again whenever a request is refused.

    Args:
      connect: looks for credentials, and returns a connection that uses them.
      if_missing: says that there are no credentials, and how to get some.
    """

    def __init__(self, connect: Callable[[], _Connection], if_missing: str) -> None:
        self._connect, self._if_missing = connect, if_missing
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._looked_at = 0.0
        self._vain_searches = 0

    def send(
        self, path: str, request: Callable[[_Connection], _Result], writes: bool = False
    ) -> _Result:
        """Calls `request`, which must raise PermissionError if it is refused."""
        started = time.monotonic()
        connection = self._connection or self._look(started)
        try:
            return self._attempt(connection, path, request, writes)
        except PermissionError:
            renewed = self._look(started)
            if renewed.identity == connection.identity:
                raise
        return self._attempt(renewed, path, request, writes)

    def _look(self, since: float) -> _Connection:
        """A search can take seconds, so the threads that were refused together share one."""
        with self._lock:
            pause = _PAUSE_SECONDS if self._vain_searches >= _EAGER_SEARCHES else 0
            if self._connection and since < self._looked_at + pause:
                return self._connection
            found = self._connect()
            self._looked_at = time.monotonic()
            if self._connection and found.identity == self._connection.identity:
                self._vain_searches += 1
            else:
                self._connection, self._vain_searches = found, 0
            return self._connection

    def _attempt(
        self,
        connection: _Connection,
        path: str,
        request: Callable[[_Connection], _Result],
        writes: bool,
    ) -> _Result:
        if connection.identity is not None:
            return request(connection)
        if writes:
            raise PermissionError(f"{path}: {self._if_missing}")
        try:
            return request(connection)
        except PermissionError as error:
            raise PermissionError(f"{path}: it is not public, and {self._if_missing}") from error
