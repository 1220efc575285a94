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


@pytest.fixture(scope="session")
def wheel_python(tmp_path_factory):
    """The Python of an environment that holds Shardwright as its wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    return workers.environment_with(folder / "env", workers.build_wheel(folder))


@pytest.fixture
def dataflow(gcs, wheel_python, tmp_path_factory):
    with in_background(Dataflow(gcs, wheel_python, tmp_path_factory.mktemp("dataflow"))) as server:
        yield server
