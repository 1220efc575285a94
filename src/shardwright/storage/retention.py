"""Works in a bucket that refuses to delete or replace objects, as a retention policy makes it do.

Credentials that may only create and read objects have the same effect.
"""

import contextlib
import logging
from collections.abc import Iterator

from shardwright.storage.base import Storage
from shardwright.storage.checksums import ChecksumWriter

_LOG = logging.getLogger(__name__)


class Discarding(contextlib.AbstractContextManager["Discarding"]):
    """Surrounds the removal of files that are merely useless. A bucket's refusal ends the block."""

    def __init__(self, files: Storage) -> None:
        self._files = files
        self.was_refused = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.was_refused = self._files.remote and isinstance(error, PermissionError)
        if self.was_refused:
            _LOG.info("The bucket keeps a file that is no longer needed: %s", error)
        return self.was_refused


def holds(files: Storage, path: str, size: int, crc32c: int) -> bool:
    """Whether a bucket has an object with this content, so that it need not be replaced."""
    try:
        return files.remote and files.size_and_crc32c(path) == (size, crc32c)
    except (FileNotFoundError, PermissionError):
        return False


@contextlib.contextmanager
def create(files: Storage, path: str) -> Iterator[ChecksumWriter]:
    """Is like `Storage.create`, but a refusal to replace an object by an equal one is no error."""
    refusals: list[PermissionError] = []
    is_whole = False

    def forward(data: bytes | memoryview) -> None:
        try:
            if not refusals:
                write(data)
        except PermissionError as error:  # Only the rest of the data shows whether it matters.
            refusals.append(error)

    out = ChecksumWriter(forward)
    try:
        with files.create(path) as write:
            yield out
            is_whole = True
            if refusals:
                raise refusals[0]
    except PermissionError:
        if not (is_whole and holds(files, path, out.size, out.crc)):
            raise
