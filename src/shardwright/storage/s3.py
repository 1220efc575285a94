"""Implements `Storage` for Amazon S3, on boto3. `AWS_ENDPOINT_URL` redirects it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore import exceptions

from shardwright.storage import checksums, read_rate, s3_connection, traffic
from shardwright.storage.base import Entry, WriteBytes
from shardwright.storage.objects import Metadata, ObjectStorage, split, split_folder
from shardwright.storage.s3_connection import Connection

_UPLOAD_PART = 8 << 20
# Cloudflare R2 takes only parts of one size. But an upload has at most 10,000 parts, so the last
# thousand grow, by one `_UPLOAD_PART` in every ten.
_EQUAL_PARTS, _PARTS_PER_STEP = 9000, 10
_BODY_RETRIES = 3
# A copy in one request keeps a checksum of the whole object. S3 allows that up to 5 GB.
_COPYING = TransferConfig(multipart_threshold=5 << 30, multipart_chunksize=1 << 30)
_BROKEN_BODY = (
    exceptions.FlexibleChecksumError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)
# These come with the status 400. The answer to a HEAD has no body, so its code is its status.
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400")

_Result = TypeVar("_Result")


class S3Storage(ObjectStorage):
    """An object's version is a hash of its ETag."""

    requests_variable = "SHARDWRIGHT_S3_REQUESTS"

    def is_flat(self, folder: str) -> bool:
        return self._send(folder, lambda connection: connection.is_flat(split(folder)[0]))

    def list_objects(
        self, folder: str, recursive: bool = True, page_size: int | None = None, after: str = ""
    ) -> Iterator[Entry]:
        bucket, prefix = split_folder(folder)
        query = {
            "Bucket": bucket,
            "Prefix": prefix,
            **({"MaxKeys": page_size} if page_size else {}),
            **({"StartAfter": prefix + after} if after else {}),
            **({} if recursive else {"Delimiter": "/"}),
        }
        while True:
            page = self._send(folder, lambda connection: connection.client.list_objects_v2(**query))
            for each in page.get("Contents", ()):
                yield Entry(each["Key"].removeprefix(prefix), each["Size"], version=_version(each))
            for below in page.get("CommonPrefixes", ()):
                yield Entry(below["Prefix"].removeprefix(prefix))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def metadata(self, path: str) -> Metadata:
        head = self._head(path)
        crc = head.get("ChecksumCRC32C")
        # Another program's upload may have no CRC32C, or only one of the checksums of its parts.
        if not crc or "-" in crc or head.get("ChecksumType") == "COMPOSITE":
            return Metadata(head["ContentLength"], _version(head), None)
        return Metadata(head["ContentLength"], _version(head), checksums.from_base64(crc))

    def download(
        self, path: str, version: int | None = None, span: tuple[int, int] | None = None
    ) -> bytes:
        part = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}

        def attempt(connection: Connection) -> bytes:
            response = connection.client.get_object(**_address(path), **part)
            with contextlib.closing(response["Body"]) as body:
                if version not in (None, _version(response)):
                    raise FileNotFoundError(f"{path}: the object has been replaced")
                return body.read()

        def request(connection: Connection) -> bytes:
            # boto3 retries a request, but not the reading of its answer.
            for _ in range(_BODY_RETRIES):
                with contextlib.suppress(*_BROKEN_BODY):
                    return attempt(connection)
            return attempt(connection)

        read_rate.wait_for_turn()
        data = self._send(path, request)
        traffic.record(path, len(data))
        if not data:  # SeaweedFS gives a folder as an empty object, but only to a GET.
            self._head(path)
        return data

    def upload(self, path: str, data: bytes, if_version: int | None = None) -> None:
        def request(connection: Connection) -> None:
            verified = connection.checksums_of(split(path)[0], data)
            named = _algorithm(connection, path)
            connection.client.put_object(
                **_address(path), Body=data, **named, **verified, **condition
            )

        try:
            condition = self._condition(path, if_version)
            self._send(path, request, writes=True)
        except FileNotFoundError as error:
            if if_version:
                raise FileExistsError(f"{path}: the object has been removed") from error
            raise

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[WriteBytes]:
        """Uploads a small file in one request, and streams a large one in parts."""
        upload = _Upload(self, path, self._fail_fast)
        try:
            yield upload.write
            upload.finish()
        except BaseException as error:
            try:
                upload.abort()
            except OSError as second:
                error.add_note(f"The unfinished upload could not be removed: {second}")
            raise

    def copy(self, path: str, new_path: str) -> None:
        def request(connection: Connection) -> None:
            named = _algorithm(connection, new_path)
            connection.client.copy(_address(path), *split(new_path), named, Config=_COPYING)

        self._send(path, request, writes=True)

    def remove(self, path: str, if_version: int | None = None) -> None:
        # A conflict is a failure unless the removal is conditional.
        ignored = (FileNotFoundError, FileExistsError) if if_version else (FileNotFoundError,)
        with contextlib.suppress(*ignored):
            which = {**_address(path), **self._condition(path, if_version)}
            self._send(
                path, lambda connection: connection.client.delete_object(**which), writes=True
            )

    def _condition(self, path: str, version: int | None) -> dict[str, str]:
        """Returns the arguments that make a request apply only to that version of an object."""
        if not version:
            return {} if version is None else {"IfNoneMatch": "*"}
        head = self._head(path)
        if _version(head) != version:
            raise FileExistsError(f"{path}: the object has been replaced")
        return {"IfMatch": head["ETag"]}

    def _head(self, path: str) -> dict[str, Any]:
        read_rate.wait_for_turn()
        traffic.record(path)
        which = {**_address(path), "ChecksumMode": "ENABLED"}
        return self._send(path, lambda connection: connection.client.head_object(**which))

    def _send(
        self, path: str, request: Callable[[Connection], _Result], writes: bool = False
    ) -> _Result:
        return _send(path, request, writes, self._fail_fast)


class _Upload:
    """Becomes a multipart upload once it has more than one part."""

    def __init__(self, files: S3Storage, path: str, fail_fast: bool) -> None:
        self._files, self._path, self._fail_fast = files, path, fail_fast
        self._pending = bytearray()
        self._crc = 0
        self._parts: list[dict[str, Any]] = []
        self._upload: dict[str, str] = {}

    def write(self, data: bytes | memoryview) -> None:
        self._pending.extend(data)
        while len(self._pending) > self._part_size():
            self._send_part()

    def finish(self) -> None:
        if not self._upload:
            self._files.upload(self._path, bytes(self._pending))
            return
        self._send_part()
        _send(self._path, self._complete, writes=True, fail_fast=self._fail_fast)

    def abort(self) -> None:
        def request(connection: Connection) -> None:
            connection.client.abort_multipart_upload(**self._upload)

        if self._upload:
            _send(self._path, request, writes=True, fail_fast=True)

    def _part_size(self) -> int:
        return _UPLOAD_PART * (1 + max(0, len(self._parts) - _EQUAL_PARTS) // _PARTS_PER_STEP)

    def _send_part(self) -> None:
        size = self._part_size()
        data = bytes(memoryview(self._pending)[:size])
        del self._pending[:size]

        def request(connection: Connection) -> dict[str, Any]:
            if not self._upload:
                self._start(connection)
            part: dict[str, Any] = connection.checksums_of(self._upload["Bucket"], data)
            part["PartNumber"] = len(self._parts) + 1
            sent = connection.client.upload_part(**self._upload, **part, Body=data)
            part.pop("ContentMD5", None)
            return {**part, "ETag": sent["ETag"]}

        self._parts.append(_send(self._path, request, writes=True, fail_fast=self._fail_fast))
        self._crc = checksums.extend_crc32c(self._crc, data)

    def _start(self, connection: Connection) -> None:
        address, named = _address(self._path), _algorithm(connection, self._path)
        whole = {"ChecksumType": "FULL_OBJECT"} if named else {}
        started = connection.client.create_multipart_upload(**address, **named, **whole)
        self._upload = {**address, "UploadId": started["UploadId"]}

    def _complete(self, connection: Connection) -> None:
        whole = {"ChecksumType": "FULL_OBJECT", "ChecksumCRC32C": checksums.as_base64(self._crc)}
        connection.client.complete_multipart_upload(
            **self._upload,
            MultipartUpload={"Parts": self._parts},
            **(whole if _algorithm(connection, self._path) else {}),
        )


def _send(
    path: str, request: Callable[[Connection], _Result], writes: bool, fail_fast: bool
) -> _Result:
    def translated(connection: Connection) -> _Result:
        with _as_os_errors(path):
            return request(connection)

    with _as_os_errors(path):  # The search for credentials can fail too.
        return s3_connection.shared(fail_fast).send(path, translated, writes)


def _algorithm(connection: Connection, path: str) -> dict[str, str]:
    return {"ChecksumAlgorithm": "CRC32C"} if connection.sends_crc32c(split(path)[0]) else {}


def _address(path: str) -> dict[str, str]:
    bucket, name = split(path)
    if not name:
        raise FileNotFoundError(f"{path}: it is a bucket, and not an object")
    return {"Bucket": bucket, "Key": name}


def _version(described: dict[str, Any]) -> int:
    tag = described.get("ETag", "")  # SeaweedFS gives a folder none.
    return int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=8).digest())


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            raise FileNotFoundError(f"s3://{split(path)[0]}: there is no such bucket") from error
        if status in (404, 416):  # A range is past the end only if the object has been replaced.
            raise FileNotFoundError(f"{path}: there is no such object or bucket") from error
        if status in (401, 403) or code in _BAD_TOKEN:
            raise PermissionError(f"{path}: {error}") from error
        if status in (400, 501) and "x-amz-checksum" in str(error).lower():
            raise OSError(
                f"{path}: {error}. If this server takes no CRC32C, set "
                "AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
            ) from error
        raise (FileExistsError if status in (409, 412) else OSError)(f"{path}: {error}") from error
    except exceptions.BotoCoreError as error:
        raise OSError(f"{path}: {error}") from error
