"""Implements `Storage` for Google Cloud Storage. `STORAGE_EMULATOR_HOST` redirects it."""

import base64
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import requests
import urllib3
from google.api_core import exceptions as api_errors
from google.auth import exceptions as auth_errors
from google.cloud.storage import exceptions as transfer_errors
from google.cloud.storage.retry import DEFAULT_RETRY

from shardwright import concurrency
from shardwright.errors import UsageError
from shardwright.storage import checksums, gcs_connection, gcs_lock
from shardwright.storage.base import Entry, publish_by_copy

_DEFAULT_REQUESTS = 32
# A chunk stays in memory until GCS confirms it. Its size must be a multiple of 256 KB.
_UPLOAD_CHUNK = 8 << 20
_GZIPPED = "it is stored with Content-Encoding: gzip; upload it again uncompressed"
_BINARY = "application/octet-stream"
# All of our writes are idempotent, so every request is retried.
_LONG_RETRY = DEFAULT_RETRY.with_delay(initial=0.25, maximum=30, multiplier=2).with_timeout(300)
_SHORT_RETRY = _LONG_RETRY.with_timeout(5)
_FAILURES = (
    api_errors.GoogleAPIError,
    auth_errors.GoogleAuthError,
    transfer_errors.InvalidResponse,
    transfer_errors.DataCorruption,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
)


class GcsFile:
    """Reads the generation of the object that it opened, and fails if that is gone."""

    def __init__(self, files: "GcsStorage", path: str) -> None:
        self._files, self._path = files, path
        blob = files.metadata(path)
        self.size: int = blob.size
        self.version = blob.generation

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        return self._files.download(self._path, self.version, (offset, stop))


class GcsStorage:
    remote = True
    read_size = 4 << 20

    def __init__(self, fail_fast: bool = False) -> None:
        self._retry = _SHORT_RETRY if fail_fast else _LONG_RETRY

    @property
    def parallel_requests(self) -> int:
        wanted = os.environ.get("SHARDWRIGHT_GCS_REQUESTS", str(_DEFAULT_REQUESTS))
        if not wanted.isdecimal() or int(wanted) < 1:
            raise UsageError(f"SHARDWRIGHT_GCS_REQUESTS must be at least 1; got {wanted!r}")
        return int(wanted)

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        # Other tools mark a folder with an empty object, whether or not the folder is empty.
        marked: set[str] = set()
        parents: set[str] = set()
        found = False
        for path, blob in self._list(root):
            found = True
            names = path.split("/")
            if not path or any(map(hidden, names)):
                continue
            depth = len(names) - path.endswith("/")
            parents.update("/".join(names[:count]) + "/" for count in range(1, depth))
            if path.endswith("/"):
                marked.add(path)
            else:
                problem = _GZIPPED if blob.content_encoding == "gzip" else None
                yield Entry(path, blob.size, _crc32c(blob), problem, version=blob.generation)
        if not found:
            raise FileNotFoundError(f"{root}: no object has this prefix")
        yield from map(Entry, marked - parents)

    def names(self, folder: str) -> list[str]:
        return sorted({path.split("/")[0] for path, _ in self._list(folder, delimiter="/")} - {""})

    def has_files(self, folder: str) -> bool:
        return any(path for path, _ in self._list(folder, page_size=2))

    def read(self, path: str) -> bytes:
        return self.download(path)

    def download(
        self, path: str, generation: int | None = None, span: tuple[int, int] | None = None
    ) -> bytes:
        with _as_os_errors(path):
            return self._retry(gcs_connection.shared().download)(*_split(path), generation, span)

    def open(self, path: str) -> GcsFile:
        return GcsFile(self, path)

    def version(self, path: str) -> int:
        return self.metadata(path).generation

    def metadata(self, path: str) -> Any:
        with _as_os_errors(path):
            blob = _blob(path)
            blob.reload(retry=self._retry)
        return blob

    def size_and_crc32c(self, path: str) -> tuple[int, int]:
        blob = self.metadata(path)
        crc = _crc32c(blob)
        if crc is None:
            crc, file = 0, self.open(path)
            for offset in range(0, file.size, self.read_size):
                crc = checksums.extend_crc32c(crc, file.read(offset, self.read_size))
        return blob.size, crc

    def look_up_bucket(self, path: str) -> None:
        with _as_os_errors(path):
            _blob(path).bucket.reload(retry=self._retry)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Callable[[bytes], object]]:
        """Uploads a small file in one request, and streams a large one in chunks.

        If GCS stores only part of a chunk, Google's client raises ValueError.
        """
        start = bytearray()
        stream = None

        def write(data: bytes) -> None:
            nonlocal stream
            if stream is None:
                start.extend(data)
                if len(start) <= _UPLOAD_CHUNK:
                    return
                options = {"content_type": _BINARY, "checksum": "crc32c", "retry": self._retry}
                stream = _blob(path).open("wb", _UPLOAD_CHUNK, ignore_flush=True, **options)
                data = bytes(start)
                start.clear()
            with _as_os_errors(path, ValueError):
                stream.write(data)

        try:
            yield write
            if stream is None:
                self.upload(path, bytes(start))
            else:
                with _as_os_errors(path, ValueError):
                    stream.close()
        finally:
            if stream is not None and not stream.closed:
                _abandon(stream)

    def upload(self, path: str, data: bytes, if_generation_match: int | None = None) -> None:
        with _as_os_errors(path):
            blob = _blob(path)
            blob.cache_control = "no-store"  # A public bucket would serve a stale lock or manifest.
            blob.upload_from_string(
                data,
                _BINARY,
                checksum="crc32c",
                if_generation_match=if_generation_match,
                retry=self._retry,
            )

    def copy(self, path: str, new_path: str) -> None:
        with _as_os_errors(path):
            source, copy, token = _blob(path), _blob(new_path), None
            while token := copy.rewrite(source, token, retry=self._retry)[0]:
                continue

    def move(self, path: str, new_path: str) -> None:
        self.copy(path, new_path)
        self.remove(path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
            _blob(path).delete(retry=self._retry)

    def remove_tree(self, folder: str) -> None:
        paths = [f"{folder}/{path}" for path, _ in self._list(folder)]
        list(concurrency.ordered_map(self.remove, paths, self.parallel_requests))

    def publish(
        self, staged: str, target: str, markers: Sequence[str], on_replace: Callable[[], None]
    ) -> None:
        on_replace()
        publish_by_copy(self, staged, target, markers)

    def lock(self, path: str) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        return gcs_lock.hold(self, GcsStorage(fail_fast=True), path)

    def _list(self, folder: str, **options: Any) -> Iterator[tuple[str, Any]]:
        """Yields each path relative to `folder` with its blob, which is None for a subfolder."""
        bucket, name = _split(folder)
        prefix = f"{name.rstrip('/')}/" if name else ""
        fields = "items(name,size,crc32c,generation,contentEncoding),prefixes,nextPageToken"
        with _as_os_errors(folder):
            listing = gcs_connection.shared().client.list_blobs(
                bucket, prefix=prefix, fields=fields, retry=self._retry, **options
            )
            for page in listing.pages:
                yield from ((blob.name.removeprefix(prefix), blob) for blob in page)
                yield from ((below.removeprefix(prefix), None) for below in page.prefixes)


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    if not (bucket[:1].isalnum() and bucket[-1:].isalnum()):
        raise UsageError(f"{path} does not name a bucket; write gs://BUCKET/PATH")
    return bucket, name


def _blob(path: str) -> Any:
    bucket, name = _split(path)
    return gcs_connection.shared().client.bucket(bucket).blob(name)


def _crc32c(blob: Any) -> int | None:
    """Returns None for an object with a customer-supplied key, whose checksum GCS withholds."""
    return int.from_bytes(base64.b64decode(blob.crc32c), "big") if blob.crc32c else None


def _abandon(stream: Any) -> None:
    # Closing the stream, as the garbage collector would, publishes the part written so far. Its
    # `terminate` needs the network, which may be what failed. GCS drops the session in a week.
    stream._buffer.close()  # noqa: SLF001


@contextlib.contextmanager
def _as_os_errors(path: str, *extra_errors: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (*_FAILURES, *extra_errors)
    try:
        yield
    except auth_errors.DefaultCredentialsError as error:
        raise PermissionError(
            f"{path}: there are no Google credentials; run `gcloud auth application-default login`"
        ) from error
    except failures as error:
        response = getattr(error, "response", None)
        status = getattr(error, "code", None) or getattr(response, "status_code", None)
        if status == 404:
            raise FileNotFoundError(f"{path}: there is no such object or bucket") from error
        kinds = {401: PermissionError, 403: PermissionError, 412: FileExistsError}
        raise kinds.get(status or 0, OSError)(f"{path}: {error}") from error
