"""Public buckets, credentials that change, and the way to a token. Every server is a mock."""

import http.server
import json
import types
import urllib.parse
import urllib.request

import pytest

import shardwright
from shardwright import storage
from shardwright.pipelines.cli import main
from shardwright.storage import credentials
from tests.support import samples
from tests.support.cloud.fixtures import in_background


class Tokens(http.server.BaseHTTPRequestHandler):
    """Stands in for Google's metadata server, and for its service that refreshes a login."""

    def do_GET(self):
        account = {"email": "robot@example.com", "scopes": [], "aliases": []}
        is_text = self.path.endswith(("project-id", "universe-domain"))
        answer = {**account, "access_token": "of-the-machine", "expires_in": 3600}
        self.answer(200, "googleapis.com" if is_text else answer)

    def do_POST(self):
        form = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"]))))
        login = form[b"refresh_token"].decode()
        if login == "revoked":
            self.answer(400, {"error": "invalid_grant"})
        else:
            self.answer(200, {"access_token": login, "expires_in": 3600})

    def answer(self, status, content):
        is_text = isinstance(content, str)
        self.send_response(status)
        self.send_header("Metadata-Flavor", "Google")
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.end_headers()
        self.wfile.write((content if is_text else json.dumps(content)).encode())


class Proxy(http.server.BaseHTTPRequestHandler):
    """Passes requests on to its server's `target`, and to nothing else."""

    def do_GET(self):
        self.server.asked.append(self.path)
        if not self.path.startswith(f"{self.server.target}/"):
            self.send_error(403)
            return
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.path, headers=dict(self.headers))) as answer:
            self.send_response(answer.status)
            self.end_headers()
            self.wfile.write(answer.read())


@pytest.fixture
def tokens():
    with in_background(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tokens)) as server:
        yield f"127.0.0.1:{server.server_port}"


@pytest.fixture
def google(gcs, tokens, tmp_path, monkeypatch):
    """A bucket that the client does not take for an emulator, and a user who has not logged in."""

    def log_in(name):
        login = {"type": "authorized_user", "client_id": "a", "client_secret": "made-up"}
        path = tmp_path / "application_default_credentials.json"
        path.write_text(json.dumps({**login, "refresh_token": name}))

    def refusal(method, headers):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        return None if token in gcs.users or (gcs.is_public and method == "GET") else 401

    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "made-up")
    monkeypatch.setattr("google.auth._cloud_sdk.get_project_id", lambda: None)  # It runs gcloud.
    # The client ignores the address in a login's file.
    endpoint = "google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT"
    monkeypatch.setattr(endpoint, f"http://{tokens}/token")
    gcs.root, gcs.missing = "gs://bucket", "there are no Google credentials; run `gcloud"
    gcs.users, gcs.is_public, gcs.refusal, gcs.log_in = set(), False, refusal, log_in
    return gcs


@pytest.fixture
def amazon(s3, tmp_path, monkeypatch):
    def log_in(name):
        keys = f"aws_access_key_id = {name}\naws_secret_access_key = made-up"
        (tmp_path / "keys").write_text(f"[default]\n{keys}")

    def refusal(request):
        key = request.get("HTTP_AUTHORIZATION", "").partition("=")[2].partition("/")[0]
        if key == "revoked":
            return 400, "ExpiredToken", "The provided token has expired."
        if s3.is_public and request["REQUEST_METHOD"] in ("GET", "HEAD"):
            request.setdefault("HTTP_AUTHORIZATION", "moto asks for one")
        elif key not in {*s3.users, "made-up"}:
            return 403, "AccessDenied", "Access Denied"
        return None

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    s3.root, s3.missing = "s3://bucket", "there are no AWS credentials; run `aws configure`"
    s3.users, s3.is_public, s3.refusal, s3.log_in = set(), False, refusal, log_in
    return s3


@pytest.fixture(params=["google", "amazon"])
def store(request):
    server = request.getfixturevalue(request.param)
    server.put("in/a", b"x")
    return server


def test_a_public_bucket_is_a_source_and_a_dataset_with_no_credentials(store, tmp_path):
    store.is_public = True
    store.put("photos/cat/1.jpg", samples.jpeg())
    built = samples.build(f"{store.root}/photos", tmp_path / "out").path
    for name, data in samples.contents(built).items():
        store.put(f"dataset/{name}", data)
    assert list(shardwright.open(f"{store.root}/dataset")) == list(shardwright.open(built))
    assert main(["verify", f"{store.root}/dataset"]) == 0


def test_a_write_names_the_missing_credentials_and_is_not_sent(store):
    store.is_public, files, path = True, storage.get_filesystem(store.root), f"{store.root}/in/a"
    store.log.clear()
    for write in (
        lambda: storage.write(path, b"y"),
        lambda: storage.write(path, bytes(9 << 20)),
        lambda: files.copy(path, f"{path}2"),
        lambda: files.remove(path),
    ):
        with pytest.raises(PermissionError, match=f"^{path}: {store.missing}"):
            write()
    assert {line.split()[0] for line in store.log} <= {"GET", "HEAD"}


def test_a_private_bucket_names_the_missing_credentials(store):
    files, path = storage.get_filesystem(store.root), f"{store.root}/in/a"
    for read in (files.read, files.open, files.names):
        with pytest.raises(PermissionError, match=f"^{path}: it is not public, .*{store.missing}"):
            read(path)


@pytest.mark.parametrize("action", ["read", "open", "list", "write", "stream"])
def test_credentials_that_appear_or_are_replaced_later_are_picked_up(action, store):
    files, path = storage.get_filesystem(store.root), f"{store.root}/in/a"
    act = {
        "read": lambda: files.read(path) == b"x",
        "open": lambda: files.open(path).size == 1,
        "list": lambda: files.names(f"{store.root}/in") == ["a"],
        "write": lambda: storage.write(path, b"yy") or files.open(path).size == 2,
        "stream": lambda: storage.write(path, bytes(9 << 20)) or files.open(path).size == 9 << 20,
    }[action]
    with pytest.raises(PermissionError, match=store.missing):
        act()
    store.log_in("revoked")
    with pytest.raises(PermissionError) as refused:
        act()
    assert store.missing not in str(refused.value)
    for name in ("first", "second"):
        store.log_in(name)
        store.users = {name}
        assert act()


def test_many_refusals_cost_few_searches_for_credentials(monkeypatch):
    def connect():
        searches.append(key)
        return types.SimpleNamespace(identity=key)

    def request(connection):
        if connection.identity == "old":
            raise PermissionError("refused")
        return "done"

    key, searches, connector = "old", [], credentials.Connector(connect, "none")
    monkeypatch.setattr(credentials, "_PAUSE_SECONDS", 3600)
    for _ in range(100):
        with pytest.raises(PermissionError, match="refused"):
            connector.send("path", request)
    assert len(searches) < 10
    key = "new"
    monkeypatch.setattr(credentials, "_PAUSE_SECONDS", 0)
    assert connector.send("path", request) == "done"


def test_a_file_of_credentials_that_cannot_be_used_is_named(google, tmp_path, monkeypatch):
    google.is_public = True
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(PermissionError, match=r"key\.json was not found"):
        storage.read("gs://bucket/a")


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_token_is_fetched_around_the_proxy_if_no_proxy_says_so(
    scheme, google, tokens, monkeypatch
):
    google.put("a", b"x")
    google.users = {"of-the-machine"}
    with in_background(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        proxy.target, proxy.asked = google.url, []
        metadata = tokens.replace("127.0.0.1", "localhost")
        # Google's client reads these as it is imported, so it needs a new process.
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, metadata)
        monkeypatch.delenv("NO_GCE_CHECK")
        monkeypatch.setenv("http_proxy", f"{scheme}127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "localhost")
        program = "from shardwright import storage; print(storage.read('gs://bucket/a'))"
        assert samples.run("python", "-c", program).stdout == "b'x'\n"
    assert [url.partition("?")[0] for url in proxy.asked] == [
        f"{google.url}/download/storage/v1/b/bucket/o/a"
    ]
