"""The connection to S3: boto3's client, and what the server behind it can be trusted to do."""

import base64
import functools
import hashlib
import os
import re
import urllib.parse
from typing import Any

import boto3
import botocore
from botocore.config import Config
from botocore.exceptions import ClientError

from shardwright.storage import checksums
from shardwright.storage.credentials import Connector

_POOL_SIZE = 512
# boto3 backs off to 20 seconds, so these last for minutes and for seconds.
_MANY_ATTEMPTS, _FEW_ATTEMPTS = 25, 3
# Another maker's server may also have a name there, that of its machine or its load balancer.
_AMAZON_HOST = re.compile(r"(?!.*\.elb\.)(.*\.)?s3.*\.(amazonaws\.com(\.cn)?|api\.aws)")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # The second ends the name of an access point to one.
_NO_CREDENTIALS = "there are no AWS credentials; run `aws configure`, or set AWS_PROFILE"


class Connection:
    def __init__(self, fail_fast: bool) -> None:
        session = boto3.Session()
        found = session.get_credentials()
        self.identity = found.get_frozen_credentials() if found else None
        attempts = _FEW_ATTEMPTS if fail_fast else _MANY_ATTEMPTS
        config = Config(
            max_pool_connections=_POOL_SIZE,
            connect_timeout=5 if fail_fast else 60,
            retries={"mode": "standard", "total_max_attempts": attempts},
            **({} if found else {"signature_version": botocore.UNSIGNED}),
        )
        self.client: Any = session.client("s3", config=config)
        self.client.meta.events.register("before-call.s3", _agree_to_pay)
        self.client.meta.events.register_first("needs-retry.s3", _give_up_on_an_expired_token)
        host = urllib.parse.urlsplit(self.client.meta.endpoint_url).hostname or ""
        self._is_amazon = bool(_AMAZON_HOST.fullmatch(host))

    def is_flat(self, bucket: str) -> bool:
        """Whether the bucket is known to be one sorted list of names, with no real folders.

        Directory buckets are not, and nor is SeaweedFS, whose listings only look sorted until two
        names such as `a/1` and `a.txt` meet. So no sample of a listing can tell.
        """
        return self._is_amazon and not bucket.endswith(_DIRECTORY_BUCKETS)

    def sends_crc32c(self, bucket: str) -> bool:
        """A directory bucket takes no MD5, so it gets a CRC32C whatever the user has set."""
        is_wanted = self.client.meta.config.request_checksum_calculation != "when_required"
        return is_wanted or bucket.endswith(_DIRECTORY_BUCKETS)

    def checksums_of(self, bucket: str, data: bytes) -> dict[str, str]:
        """Returns the arguments by which the server verifies an upload."""
        found = {}
        if self.sends_crc32c(bucket):  # boto3 would need a further package to compute it.
            found["ChecksumCRC32C"] = checksums.as_base64(checksums.crc32c(data))
        if not (found and self._is_amazon):  # Another server may ignore a CRC32C, with no error.
            md5 = hashlib.md5(data, usedforsecurity=False).digest()
            found["ContentMD5"] = base64.b64encode(md5).decode()
        return found


def shared(fail_fast: bool) -> Connector[Connection]:
    # Each process has its own, since connections do not survive a fork.
    return _connector(os.getpid(), os.environ.get("AWS_ENDPOINT_URL"), fail_fast)


@functools.cache
def _connector(process: int, endpoint: str | None, fail_fast: bool) -> Connector[Connection]:
    return Connector(functools.partial(Connection, fail_fast), _NO_CREDENTIALS)


def _agree_to_pay(params: dict[str, Any], **_: Any) -> None:
    if os.environ.get("SHARDWRIGHT_S3_REQUESTER_PAYS") == "1":
        params["headers"]["x-amz-request-payer"] = "requester"


def _give_up_on_an_expired_token(response: Any, operation: Any, **_: Any) -> None:
    """boto3 would retry for minutes, and never read the user's file of keys again."""
    answer = response[1] if response else {}
    if answer.get("Error", {}).get("Code") == "ExpiredToken":
        raise ClientError(answer, operation.name)
