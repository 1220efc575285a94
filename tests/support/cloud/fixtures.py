import contextlib
import threading

import pytest

from tests.support.cloud import workers
from tests.support.cloud.dataflow import Dataflow
from tests.support.cloud.gcs import Gcs


@contextlib.contextmanager
def in_background(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def gcs(monkeypatch):
    """An empty gs://bucket whose listings come in small pages."""
    server = Gcs(page_size=25)
    server.block_on_close = False  # Clients keep their connections open.
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    with in_background(server):
        yield server


@pytest.fixture
def s3(monkeypatch):
    """An empty s3://bucket whose listings come in small pages, and whose parts may be small."""
    from tests.support.cloud.s3 import S3  # Lazy: moto is slow to import.

    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "25")
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 256 << 10)
    server = S3()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    with in_background(server):
        server.client.create_bucket(Bucket="bucket")
        yield server


@pytest.fixture(params=["gs", "s3"])
def bucket(request):
    """The server of each object store in turn. Its `root` is the URL of its bucket."""
    server = request.getfixturevalue({"gs": "gcs", "s3": "s3"}[request.param])
    server.root = f"{request.param}://bucket"
    return server


@pytest.fixture(scope="session")
def wheel_python(tmp_path_factory):
    """The Python of an environment that holds Shardwright as its wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    return workers.environment_with(folder / "env", workers.build_wheel(folder))


@pytest.fixture
def dataflow(gcs, wheel_python, tmp_path_factory):
    with in_background(Dataflow(gcs, wheel_python, tmp_path_factory.mktemp("dataflow"))) as server:
        yield server
