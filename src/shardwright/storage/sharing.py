"""Lets a few processes that all want the same bytes download them only once."""

import contextlib
import fcntl
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from shardwright.util import terminal

# A file begins with a byte for each process that has visited it.
_VISITS = 4096
_MIN_OPEN_BYTES = 1 << 20  # Smaller content is copied, so that descriptors stay few.


class SharedBytes:
    """Content in a file that may no longer have a name. It is sliced as bytes are."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, which: slice) -> bytes:
        start, stop, _ = which.indices(self._size)
        return os.pread(self._file.fileno(), stop - start, _VISITS + start)

    def __del__(self) -> None:
        self._file.close()


class Team(NamedTuple):
    """Processes that share a temporary folder. A file goes once they have all opened it."""

    folder: str
    size: int

    def get(self, name: str, fetch: Callable[[], bytes]) -> bytes | SharedBytes:
        """Returns what `fetch` returns to whichever process asks for `name` first."""
        try:
            file = self._open_locked(name)
        except OSError as error:
            self._give_up(error)
            return fetch()
        with contextlib.ExitStack() as unless_kept:
            unless_kept.enter_context(file)
            visits = file.read(_VISITS).count(1)
            fetched = None if visits else fetch()
            try:
                self._visit(name, file, visits, fetched)
            except OSError as error:
                self._give_up(error)
                if fetched is not None:
                    self._remove(name)
                return fetch() if fetched is None else fetched
            shared = SharedBytes(file, max(0, os.fstat(file.fileno()).st_size - _VISITS))
            if len(shared) < _MIN_OPEN_BYTES:
                return shared[:]
            fcntl.flock(file, fcntl.LOCK_UN)
            unless_kept.pop_all()
            return shared

    def leave(self) -> None:
        """The last process to leave removes what is left."""
        try:
            with self._open_locked("left") as file:
                visits = file.read(_VISITS).count(1)
                self._visit("left", file, visits, None)
        except OSError as error:
            self._give_up(error)
            visits = self.size
        if visits + 1 >= self.size:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _open_locked(self, name: str) -> BinaryIO:
        for folder in (os.path.dirname(self.folder), self.folder):
            os.makedirs(folder, 0o700, exist_ok=True)
        descriptor = os.open(os.path.join(self.folder, name), os.O_RDWR | os.O_CREAT, 0o600)
        file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)  # It is released even if its holder is killed.
        return file

    def _visit(self, name: str, file: BinaryIO, visits: int, content: bytes | None) -> None:
        """The mark comes after the content, so a file without one is written again."""
        left, offset = memoryview(content or b""), _VISITS
        while left:
            written = os.pwrite(file.fileno(), left, offset)
            left, offset = left[written:], offset + written
        os.pwrite(file.fileno(), b"\1", visits)
        if visits + 1 == self.size:
            self._remove(name)

    def _remove(self, name: str) -> None:
        pathlib.Path(self.folder, name).unlink(missing_ok=True)

    def _give_up(self, error: OSError) -> None:
        if self.folder not in _REPORTED:
            _REPORTED.add(self.folder)
            terminal.tell(
                f"Each DataLoader worker downloads for itself, since they cannot share "
                f"{self.folder}: {error.strerror}. Set TMPDIR to a folder with room."
            )


_REPORTED: set[str] = set()
