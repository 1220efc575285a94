"""The connection to GCS: Google's client, and a cheaper downloader that uses its credentials."""

import functools
import os
import urllib.parse
from typing import Any

import certifi
import google.auth.transport.requests
import google.auth.transport.urllib3
import google.cloud.storage
import requests
import urllib3
from google.api_core import exceptions as api_errors
from google.auth import exceptions as auth_errors

from shardwright.storage import checksums, compression
from shardwright.storage.credentials import Connector

_POOL_SIZE = 512
_TIMEOUT_SECONDS = 60
_NO_CREDENTIALS = "there are no Google credentials; run `gcloud auth application-default login`"


class Connection:
    def __init__(self) -> None:
        client = _client_with_credentials()
        self.client: Any = client or google.cloud.storage.Client.create_anonymous_client()
        session, self._endpoint = self.client._http, self.client.api_endpoint  # noqa: SLF001
        self.identity = _identity(session.credentials) if client else None
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_POOL_SIZE))
        found = session.merge_environment_settings(self._endpoint, {}, None, None, None)
        authorities = found["verify"] if isinstance(found["verify"], str) else certifi.where()
        kind = "ca_cert_dir" if os.path.isdir(authorities) else "ca_certs"
        options: dict[str, Any] = {
            "maxsize": _POOL_SIZE,
            "timeout": _TIMEOUT_SECONDS,
            kind: authorities,
        }
        proxy = requests.utils.select_proxy(self._endpoint, found["proxies"])
        if proxy:
            proxy = requests.utils.prepend_scheme_if_needed(proxy, "http")
            headers = requests.adapters.HTTPAdapter().proxy_headers(proxy)
            pool: Any = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
        else:
            pool = urllib3.PoolManager(**options)
        self._http = google.auth.transport.urllib3.AuthorizedHttp(session.credentials, pool)
        # The pool has GCS's proxy. A token comes from another host, which may need none.
        self._http._request = google.auth.transport.requests.Request()  # noqa: SLF001

    def bucket(self, name: str) -> Any:
        return self.client.bucket(name, billing_project())

    def download(
        self, bucket: str, name: str, generation: int | None, span: tuple[int, int] | None
    ) -> bytes:
        """Makes one attempt to download an object, or its stored bytes in the range `span`.

        A build makes one such request for each file. Google's client would spend more CPU time on
        it than the rest of the build does; benchmarks/plumbing.py compares the two.
        """
        url = f"{self._endpoint}/download/storage/v1/b/{bucket}/o/"
        url += f"{urllib.parse.quote(name, safe='')}?alt=media"
        url += f"&generation={generation}" if generation else ""
        project = billing_project()
        if project:
            url += f"&userProject={urllib.parse.quote(project)}"
        # Accepting gzip keeps GCS from decompressing an object that was stored that way.
        headers = {"Accept-Encoding": "gzip"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        response = self._http.urlopen(
            "GET", url, headers=headers, decode_content=False, retries=False
        )
        data: bytes = response.data
        if response.status != (206 if span else 200):
            raise api_errors.from_http_status(response.status, data[:500].decode(errors="replace"))
        stated = ",".join(response.headers.getlist("x-goog-hash"))
        if not span and "crc32c=" in stated:
            crc = checksums.as_base64(checksums.crc32c(data))
            if f"crc32c={crc}" not in stated:
                raise ConnectionError("the download fails its checksum")
        is_gzipped = not span and response.headers.get("Content-Encoding") == "gzip"
        return compression.gunzip(data) if is_gzipped else data


def _client_with_credentials() -> Any:
    """Returns None if the user has none. A file of them that cannot be used is an error."""
    try:
        return google.cloud.storage.Client(project=None)
    except auth_errors.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return None


def _identity(credentials: Any) -> tuple[object, ...]:
    """Includes what a new key or a new login changes, and leaves out the short-lived token."""
    key = getattr(getattr(credentials, "signer", None), "key_id", None)
    return type(credentials), key, getattr(credentials, "refresh_token", None)


def billing_project() -> str | None:
    """Returns the project that pays for requests to a requester-pays bucket."""
    return os.environ.get("SHARDWRIGHT_GCS_BILLING_PROJECT") or None


def shared() -> Connector[Connection]:
    # Each process has its own, since connections do not survive a fork.
    return _connector(os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"))


@functools.cache
def _connector(process: int, emulator: str | None) -> Connector[Connection]:
    return Connector(Connection, _NO_CREDENTIALS)
