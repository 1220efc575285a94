"""Implements `Storage` for Google Cloud Storage. `STORAGE_EMULATOR_HOST` redirects it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import requests
import urllib3
from google.api_core import exceptions as api_errors
from google.auth import exceptions as auth_errors
from google.cloud.storage import exceptions as transfer_errors
from google.cloud.storage.retry import DEFAULT_RETRY

from shardwright.errors import BadInputError
from shardwright.storage import checksums, compression, gcs_connection, read_rate, traffic
from shardwright.storage.base import Entry, WriteBytes
from shardwright.storage.gcs_connection import Connection
from shardwright.storage.objects import Metadata, ObjectStorage, RemoteFile, split, split_folder
from shardwright.util import concurrency

# A chunk stays in memory until GCS confirms it. Its size must be a multiple of 256 KB.
_UPLOAD_CHUNK = 8 << 20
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

_Result = TypeVar("_Result")


class GcsStorage(ObjectStorage):
    """An object's version is its generation.

    An object with `Content-Encoding: gzip` is the file that it decompresses to, as in GCS's tools.
    """

    requests_variable = "SHARDWRIGHT_GCS_REQUESTS"

    @property
    def _retry(self) -> Any:
        return _SHORT_RETRY if self._fail_fast else _LONG_RETRY

    def list_objects(
        self, folder: str, recursive: bool = True, page_size: int | None = None, after: str = ""
    ) -> Iterator[Entry]:
        bucket, prefix = split_folder(folder)
        token = None

        def read_page(connection: Connection) -> tuple[Any, str | None]:
            listing = connection.client.list_blobs(
                connection.bucket(bucket),
                prefix=prefix,
                start_offset=prefix + after if after else None,
                delimiter=None if recursive else "/",
                page_size=page_size,
                page_token=token,
                fields="items(name,size,crc32c,generation,contentEncoding),prefixes,nextPageToken",
                retry=self._retry,
            )
            return next(listing.pages), listing.next_page_token

        while True:
            page, token = _send(folder, read_page)
            for blob in page:
                path = blob.name.removeprefix(prefix)
                if after and path == after:  # GCS's offset is inclusive.
                    continue
                size, version, crc, is_gzipped = _metadata(blob)
                yield Entry(path, size, crc, version=version, is_gzipped=is_gzipped)
            yield from (Entry(below.removeprefix(prefix)) for below in page.prefixes)
            if not token:
                return

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        def measured(entry: Entry) -> Entry:
            """GCS does not know the size of the content, and gzip's own record can be wrong."""
            path, plain = f"{root}/{entry.path}", entry._replace(is_gzipped=False)
            file = RemoteFile(self, path, Metadata(entry.size, entry.version or 0, None))
            try:
                return plain._replace(size=compression.gunzipped_size(path, file))
            except BadInputError as error:
                return plain._replace(problem=f"it has Content-Encoding: gzip, but {error}")

        gzipped = []
        for entry in super().walk(root, hidden):
            if entry.is_gzipped:
                gzipped.append(entry)
            else:
                yield entry
        yield from concurrency.ordered_map(measured, gzipped, self.parallel_requests)

    def metadata(self, path: str) -> Metadata:
        def request(connection: Connection) -> Metadata:
            blob = _blob(connection, path)
            blob.reload(retry=self._retry)
            return _metadata(blob)

        read_rate.wait_for_turn()
        traffic.record(path)
        return _send(path, request)

    def download(
        self, path: str, version: int | None = None, span: tuple[int, int] | None = None
    ) -> bytes:
        read_rate.wait_for_turn()
        data = _send(
            path, lambda connection: self._retry(connection.download)(*split(path), version, span)
        )
        traffic.record(path, len(data))
        return data

    def look_up_bucket(self, path: str) -> None:
        _send(path, lambda connection: _blob(connection, path).bucket.reload(retry=self._retry))

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[WriteBytes]:
        """Uploads a small file in one request, and streams a large one in chunks.

        If GCS stores only part of a chunk, Google's client raises ValueError.
        """
        start = bytearray()
        stream = None

        def open_stream(connection: Connection) -> Any:
            options = {"content_type": _BINARY, "checksum": "crc32c", "retry": self._retry}
            opened = _blob(connection, path).open("wb", _UPLOAD_CHUNK, ignore_flush=True, **options)
            try:
                with _as_os_errors(path, ValueError):
                    opened.write(bytes(start))
            except BaseException:
                _abandon(opened)
                raise
            return opened

        def write(data: bytes | memoryview) -> None:
            nonlocal stream
            if stream is not None:
                with _as_os_errors(path, ValueError):
                    stream.write(data)
                return
            start.extend(data)
            if len(start) > _UPLOAD_CHUNK:
                stream = _send(path, open_stream, writes=True)
                start.clear()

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

    def upload(self, path: str, data: bytes, if_version: int | None = None) -> None:
        def request(connection: Connection) -> None:
            blob = _blob(connection, path)
            blob.cache_control = "no-store"  # A public bucket would serve a stale lock or manifest.
            blob.upload_from_string(
                data,
                _BINARY,
                checksum="crc32c",
                if_generation_match=if_version,
                retry=self._retry,
            )

        _send(path, request, writes=True)

    def copy(self, path: str, new_path: str) -> None:
        def request(connection: Connection) -> None:
            source, copy, token = _blob(connection, path), _blob(connection, new_path), None
            while token := copy.rewrite(source, token, retry=self._retry)[0]:
                continue

        _send(path, request, writes=True)

    def remove(self, path: str, if_version: int | None = None) -> None:
        def request(connection: Connection) -> None:
            _blob(connection, path).delete(if_generation_match=if_version, retry=self._retry)

        with contextlib.suppress(FileNotFoundError, FileExistsError):
            _send(path, request, writes=True)


def _send(path: str, request: Callable[[Connection], _Result], writes: bool = False) -> _Result:
    def translated(connection: Connection) -> _Result:
        with _as_os_errors(path):
            return request(connection)

    with _as_os_errors(path):  # The search for credentials can fail too.
        return gcs_connection.shared().send(path, translated, writes)


def _blob(connection: Connection, path: str) -> Any:
    bucket, name = split(path)
    return connection.bucket(bucket).blob(name)


def _metadata(blob: Any) -> Metadata:
    is_gzipped = blob.content_encoding == "gzip"
    # GCS withholds the checksum of an object with a customer-supplied key.
    crc = checksums.from_base64(blob.crc32c) if blob.crc32c and not is_gzipped else None
    return Metadata(blob.size, blob.generation, crc, is_gzipped)


def _abandon(stream: Any) -> None:
    # Closing the stream, as the garbage collector would, publishes the part written so far. Its
    # `terminate` needs the network, which may be what failed. GCS drops the session in a week.
    stream._buffer.close()  # noqa: SLF001


@contextlib.contextmanager
def _as_os_errors(path: str, *extra_errors: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (*_FAILURES, *extra_errors)
    try:
        yield
    except (auth_errors.DefaultCredentialsError, auth_errors.RefreshError) as error:
        raise PermissionError(f"{path}: the Google credentials cannot be used: {error}") from error
    except failures as error:
        response = getattr(error, "response", None)
        status = getattr(error, "code", None) or getattr(response, "status_code", None)
        if status == 404:
            raise FileNotFoundError(f"{path}: there is no such object or bucket") from error
        if status == 400 and "requester pays" in str(error).lower():
            raise PermissionError(
                f"{path}: it is in a requester-pays bucket; set SHARDWRIGHT_GCS_BILLING_PROJECT to "
                "the project that pays"
            ) from error
        kinds = {401: PermissionError, 403: PermissionError, 412: FileExistsError}
        raise kinds.get(status or 0, OSError)(f"{path}: {error}") from error
