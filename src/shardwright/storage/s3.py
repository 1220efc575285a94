"""Implements `Storage` for Amazon S3, on boto3. `AWS_ENDPOINT_URL` redirects it."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from shardwright.storage import checksums, read_rate
from shardwright.storage.base import Entry
from shardwright.storage.objects import Metadata, ObjectStorage, split, split_folder

_UPLOAD_PART = 8 << 20
_PARTS_OF_ONE_SIZE = 1000  # An upload has at most 10,000 parts, so later ones are larger.
_POOL_SIZE = 512
# boto3 backs off to 20 seconds, so these last for minutes and for seconds.
_MANY_ATTEMPTS, _FEW_ATTEMPTS = 25, 3
# A copy in one request keeps a checksum of the whole object. S3 allows that up to 5 GB.
_COPYING = TransferConfig(multipart_threshold=5 << 30, multipart_chunksize=1 << 30)
_BROKEN_BODY = (
    exceptions.FlexibleChecksumError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)


class S3Storage(ObjectStorage):
    """An object's version is a hash of its ETag."""

    requests_variable = "SHARDWRIGHT_S3_REQUESTS"

    @property
    def _client(self) -> Any:
        return _shared_client(self._fail_fast)

    def list_objects(
        self, folder: str, recursive: bool = True, page_size: int | None = None, after: str = ""
    ) -> Iterator[Entry]:
        bucket, prefix = split_folder(folder)
        with _as_os_errors(folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=bucket,
                Prefix=prefix,
                PaginationConfig={"PageSize": page_size},
                **({"StartAfter": prefix + after} if after else {}),
                **({} if recursive else {"Delimiter": "/"}),
            ):
                for each in page.get("Contents", ()):
                    path = each["Key"].removeprefix(prefix)
                    yield Entry(path, each["Size"], version=_version(each))
                for below in page.get("CommonPrefixes", ()):
                    yield Entry(below["Prefix"].removeprefix(prefix))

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

        def attempt() -> bytes:
            response = self._client.get_object(**_address(path), **part)
            with contextlib.closing(response["Body"]) as body:
                if version not in (None, _version(response)):
                    raise FileNotFoundError(f"{path}: the object has been replaced")
                return body.read()

        read_rate.wait_for_turn()
        with _as_os_errors(path):
            # boto3 retries a request, but not the reading of its answer.
            for _ in range(_FEW_ATTEMPTS):
                with contextlib.suppress(*_BROKEN_BODY):
                    return attempt()
            return attempt()

    def upload(self, path: str, data: bytes, if_version: int | None = None) -> None:
        try:
            condition = self._condition(path, if_version)
            with _as_os_errors(path):
                self._client.put_object(
                    **_address(path),
                    Body=data,
                    ChecksumAlgorithm="CRC32C",
                    **_crc(data),
                    **condition,
                )
        except FileNotFoundError as error:
            if if_version:
                raise FileExistsError(f"{path}: the object has been removed") from error
            raise

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Callable[[bytes], object]]:
        """Uploads a small file in one request, and streams a large one in parts."""
        upload = _Upload(self, self._client, path)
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
        with _as_os_errors(path):
            checksum = {"ChecksumAlgorithm": "CRC32C"}
            self._client.copy(_address(path), *split(new_path), checksum, Config=_COPYING)

    def remove(self, path: str, if_version: int | None = None) -> None:
        # A conflict is a failure unless the removal is conditional.
        ignored = (FileNotFoundError, FileExistsError) if if_version else (FileNotFoundError,)
        with contextlib.suppress(*ignored), _as_os_errors(path):
            self._client.delete_object(**_address(path), **self._condition(path, if_version))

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
        with _as_os_errors(path):
            return self._client.head_object(**_address(path), ChecksumMode="ENABLED")


class _Upload:
    """Becomes a multipart upload once it has more than one part."""

    def __init__(self, files: S3Storage, client: Any, path: str) -> None:
        self._files, self._client, self._path = files, client, path
        self._pending = bytearray()
        self._crc = 0
        self._parts: list[dict[str, Any]] = []
        self._upload: dict[str, str] = {}

    def write(self, data: bytes) -> None:
        self._pending.extend(data)
        if len(self._pending) > _UPLOAD_PART * (1 + len(self._parts) // _PARTS_OF_ONE_SIZE):
            self._send_part()

    def finish(self) -> None:
        if not self._upload:
            self._files.upload(self._path, bytes(self._pending))
            return
        if self._pending:
            self._send_part()
        with _as_os_errors(self._path):
            self._client.complete_multipart_upload(
                **self._upload,
                MultipartUpload={"Parts": self._parts},
                ChecksumType="FULL_OBJECT",
                ChecksumCRC32C=checksums.as_base64(self._crc),
            )

    def abort(self) -> None:
        if self._upload:
            with _as_os_errors(self._path):
                _shared_client(fail_fast=True).abort_multipart_upload(**self._upload)

    def _send_part(self) -> None:
        data, address = bytes(self._pending), _address(self._path)
        self._pending.clear()
        part = {"PartNumber": len(self._parts) + 1, **_crc(data)}
        with _as_os_errors(self._path):
            if not self._upload:
                started = self._client.create_multipart_upload(
                    **address, ChecksumAlgorithm="CRC32C", ChecksumType="FULL_OBJECT"
                )
                self._upload = {**address, "UploadId": started["UploadId"]}
            sent = self._client.upload_part(**self._upload, **part, Body=data)
        self._parts.append({**part, "ETag": sent["ETag"]})
        self._crc = checksums.extend_crc32c(self._crc, data)


def _shared_client(fail_fast: bool) -> Any:
    # Each process has its own, since connections do not survive a fork.
    return _connect(os.getpid(), os.environ.get("AWS_ENDPOINT_URL"), fail_fast)


@functools.cache
def _connect(process: int, endpoint: str | None, fail_fast: bool) -> Any:
    attempts = _FEW_ATTEMPTS if fail_fast else _MANY_ATTEMPTS
    config = Config(
        max_pool_connections=_POOL_SIZE,
        connect_timeout=5 if fail_fast else 60,
        retries={"mode": "standard", "total_max_attempts": attempts},
    )
    client = boto3.Session().client("s3", config=config)
    client.meta.events.register("before-call.s3", _agree_to_pay)
    return client


def _agree_to_pay(params: dict[str, Any], **_: Any) -> None:
    if os.environ.get("SHARDWRIGHT_S3_REQUESTER_PAYS") == "1":
        params["headers"]["x-amz-request-payer"] = "requester"


def _address(path: str) -> dict[str, str]:
    bucket, name = split(path)
    if not name:
        raise FileNotFoundError(f"{path}: it is a bucket, and not an object")
    return {"Bucket": bucket, "Key": name}


def _version(described: dict[str, Any]) -> int:
    return int.from_bytes(hashlib.blake2b(described["ETag"].encode(), digest_size=8).digest())


def _crc(data: bytes) -> dict[str, str]:
    """boto3 would need a further package to compute it."""
    return {"ChecksumCRC32C": checksums.as_base64(checksums.crc32c(data))}


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except exceptions.NoCredentialsError as error:
        raise PermissionError(
            f"{path}: there are no AWS credentials; run `aws configure`, or set AWS_PROFILE"
        ) from error
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if error.response.get("Error", {}).get("Code") == "NoSuchBucket":
            raise FileNotFoundError(f"s3://{split(path)[0]}: there is no such bucket") from error
        if status in (404, 416):  # A range is past the end only if the object has been replaced.
            raise FileNotFoundError(f"{path}: there is no such object or bucket") from error
        kinds = {403: PermissionError, 409: FileExistsError, 412: FileExistsError}
        raise kinds.get(status, OSError)(f"{path}: {error}") from error
    except exceptions.BotoCoreError as error:
        raise OSError(f"{path}: {error}") from error
