"""Records what a TFDS builder's dataset was built from: its code, and the files in its SOURCE.

Such a builder opens its inputs itself, so every file in SOURCE counts.
"""

import logging
import os

from shardwright import formats, storage
from shardwright.engine.from_tfds.request import TfdsRequest
from shardwright.storage import Entry, checksums
from shardwright.storage.input_file import locate
from shardwright.util import concurrency

_LOG = logging.getLogger(__name__)
_MIN_THREADS = 2


class SourceFiles:
    """Lists SOURCE at once, and reads it on other threads while the builder runs."""

    def __init__(self, request: TfdsRequest) -> None:
        # A sample is quicker to generate again, and compare, than its SOURCE is to read.
        is_sample = bool(request.settings.max_examples_per_split)
        self._root, self._is_closed = None if is_sample else request.manual_dir, False
        self._entries = _list(request) if self._root else None
        self._digest = concurrency.in_background(self._read)

    def digest(self) -> str | None:
        """Returns None if there is no SOURCE, or if its content at the listing is not known."""
        return concurrency.interruptibly(self._digest.result)

    def close(self) -> None:
        self._is_closed = True

    def _read(self) -> str | None:
        if not self._root or self._entries is None:
            return None
        requests = max(_MIN_THREADS, storage.get_filesystem(self._root).parallel_requests)
        try:
            found = list(concurrency.ordered_map(self._checksum, self._entries, requests))
        except OSError as error:  # The builder reports it, if it needs that file.
            _LOG.info("A rerun will have to generate the examples to compare them: %s", error)
            return None
        named = zip(self._entries, found, strict=True)
        return checksums.digest([(entry.path, entry.size, crc) for entry, crc in named])

    def _checksum(self, entry: Entry) -> int | None:
        if entry.crc32c is not None or entry.version is None or self._is_closed:
            return entry.crc32c
        path = locate(self._root or "", entry.path)
        files = storage.get_filesystem(path)
        _, crc = files.size_and_crc32c(path)
        if files.version(path) != entry.version:
            raise OSError(f"{path} changed during the build")
        return crc


def _list(request: TfdsRequest) -> list[Entry] | None:
    """Leaves out what builds write, since the datasets may lie inside SOURCE."""
    root, data_dir = request.manual_dir or "", request.data_dir
    files = storage.get_filesystem(root)
    homes = (request.builder.name, "downloads", *formats.NAMES)
    outputs = [data_dir, *(storage.join(data_dir, name) for name in homes)]
    if request.download_dir:
        outputs.append(storage.absolute(request.download_dir))
    inside = tuple(f"{path[len(root) + 1 :]}/" for path in outputs if path.startswith(f"{root}/"))
    try:
        if os.path.isfile(root):
            return [Entry("", os.path.getsize(root), version=files.version(root))]
        entries = files.walk(root, hidden=lambda name: name in ("__pycache__", ".git"))
        return sorted(e for e in entries if not e.path.startswith(inside) and e.path[-1] != "/")
    except OSError as error:  # The builder reports it, if it needs that folder.
        _LOG.info("Cannot list %s: %s", root, error)
        return None
