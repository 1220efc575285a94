"""Beam's `boot` installs what a launch with no image stages, as it does on Dataflow."""

import os
import sys

import pytest

from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud import images, programs, workers
from tests.support.cloud.flags import OUT

pytestmark = pytest.mark.container

# The first wheel needs Shardwright and the second one. No index has any of the three.
REQUIREMENTS = b"""
--find-links ./private
-c constraints.txt
words
./tools-1-py3-none-any.whl
./basics-1-py3-none-any.whl
"""


def job_service():
    """Beam's own waits for as long as pip takes, whereas Prism gives a worker only a minute."""
    programs.require_private_network()
    port = workers.free_port()
    module = "apache_beam.runners.portability.local_job_service_main"
    return workers.serving([sys.executable, "-m", module, "--port", port], port)


@pytest.fixture
def build_both(gcs, dataflow, tmp_path, monkeypatch):
    """Builds here and on Beam's image, and compares the results."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    def build(arguments, *flags, local_env=None):
        samples.run("shardwright", *arguments, "--data-dir", tmp_path / "local", env=local_env)
        remote = ["--data-dir", OUT, *dataflow.flags, *flags]
        samples.run("shardwright", *arguments, *remote, cwd=tmp_path, timeout=900)
        assert gcs.contents(OUT) == samples.contents(tmp_path / "local")
        (prefix,) = cluster.prefixes()
        assert prefix.startswith("/opt/apache/beam-venv/")

    with job_service() as endpoint, images.cluster("beam", endpoint, tmp_path / "probe") as cluster:
        cluster.run_jobs_of(dataflow)
        yield build


def test_a_builder_gets_shardwright_and_the_users_requirements(build_both, gcs, pets, tmp_path):
    wheels = [
        user_builders.wheel(tmp_path / "private", "words", "1", "WORD = 'one'", ["inflection"]),
        user_builders.wheel(
            tmp_path, "tools", "1", "from basics import *", ["shardwright", "basics"]
        ),
        user_builders.wheel(tmp_path, "basics", "1", "from words import *"),
    ]
    user_builders.wheel(tmp_path / "private", "words", "2", "WORD = 'two'")
    samples.write_files(tmp_path, {"all.txt": REQUIREMENTS, "constraints.txt": b"words<2"})
    builder = user_builders.write(tmp_path, "package", "__import__('tools').WORD + item.key")
    arguments = ["build", builder, gcs.put_folder(pets, "in"), "--no-throughput"]
    path = os.pathsep.join([os.environ["PYTHONPATH"], *map(str, wheels)])
    build_both(
        arguments, "--requirements_file=all.txt", local_env={**os.environ, "PYTHONPATH": path}
    )


def test_a_stock_builder_gets_tensorflow(build_both, gcs, pets, tmp_path):
    build_both(user_builders.arguments("stock", gcs, pets, tmp_path))
