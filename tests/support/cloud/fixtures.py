import contextlib
import threading

import pytest

from shardwright.storage import gcs_connection
from tests.support.cloud import installed, workers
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
    # Each test has another server, so the cached connections would use up the descriptors.
    gcs_connection._connector.cache_clear()


@contextlib.contextmanager
def _serving_s3(monkeypatch, real=None):
    from shardwright.storage import s3_connection
    from tests.support.cloud.s3 import S3  # Lazy: moto is slow to import.

    server = S3(real)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    with in_background(server):
        server.client.create_bucket(Bucket="bucket")
        yield server
    s3_connection._connector.cache_clear()  # As in `gcs`.


@pytest.fixture
def s3(monkeypatch):
    """An empty s3://bucket on moto, whose listings come in small pages and parts may be small."""
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "25")
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 256 << 10)
    with _serving_s3(monkeypatch) as server:
        yield server


@pytest.fixture
def unordered_s3(s3):
    s3.lists_out_of_order = True
    return s3


@pytest.fixture(scope="session")
def seaweed_server(tmp_path_factory):
    from tests.support.cloud import seaweed  # Lazy: boto3 is slow to import.

    with seaweed.serve(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def seaweed(seaweed_server, monkeypatch):
    """An empty s3://bucket on SeaweedFS."""
    seaweed_server.client.delete_bucket(Bucket="bucket")  # It need not be empty.
    with _serving_s3(monkeypatch, seaweed_server.url) as server:
        yield server


S3_SERVERS = [
    "s3",
    pytest.param("unordered_s3", marks=pytest.mark.slow),
    pytest.param("seaweed", marks=pytest.mark.runners),
]


@pytest.fixture(params=S3_SERVERS)
def any_s3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gcs", *S3_SERVERS])
def bucket(request):
    """The server of each object store in turn. Its `root` is the URL of its bucket."""
    server = request.getfixturevalue(request.param)
    server.root = "gs://bucket" if request.param == "gcs" else "s3://bucket"
    return server


@pytest.fixture(scope="session")
def own_wheel(tmp_path_factory):
    return workers.build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def wheel_python(own_wheel):
    """The Python of an environment that holds Shardwright as its wheel."""
    return workers.environment_with(own_wheel.parent / "env", own_wheel)


@pytest.fixture(scope="session")
def image_python(own_wheel):
    """The Python of an environment that holds only what our image does."""
    packages = installed.on_our_image(workers.REPOSITORY)
    return workers.environment_with(own_wheel.parent / "image", own_wheel, packages=packages)


@pytest.fixture
def dataflow(gcs, image_python, tmp_path_factory):
    with in_background(Dataflow(gcs, image_python, tmp_path_factory.mktemp("dataflow"))) as server:
        yield server


@pytest.fixture
def dataflow_over_grpc(dataflow, monkeypatch):
    """Beam then validates its options and calls the service as it does with Google."""
    from tests.support.cloud import dataflow_grpc  # Lazy: Dataflow's client is slow to import.

    try:
        server, certificate = dataflow_grpc.serve(dataflow)
    except RuntimeError as error:
        pytest.skip(f"Beam allows only port 443, which cannot be bound: {error}")
    # gRPC reads this once, so the launcher must be a new process.
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(certificate))
    dataflow.flags[-1] = "--dataflow_endpoint=https://127.0.0.1"
    yield dataflow
    server.stop(None).wait()
