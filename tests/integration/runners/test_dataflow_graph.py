"""Prism runs the graph that the mock Dataflow receives, on workers with the image's packages."""

import pytest

from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud import prism
from tests.support.cloud.flags import IMAGE, OUT

pytestmark = pytest.mark.prism


@pytest.fixture
def job_endpoint():
    with prism.serve() as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("case", "counter", "count"),
    [
        pytest.param("own", "examples", 72, id="planned"),
        pytest.param("stock", "encoded", 50, id="sorted", marks=pytest.mark.slow),
    ],
)
def test_the_graph_gives_the_local_bytes(
    case, counter, count, job_endpoint, dataflow, gcs, pets, tmp_path
):
    dataflow.job_endpoint = job_endpoint
    arguments = user_builders.arguments(case, gcs, pets, tmp_path)
    samples.run("shardwright", *arguments, "--data-dir", tmp_path / "local")
    samples.run("shardwright", *arguments, "--data-dir", OUT, *dataflow.flags, IMAGE)
    assert gcs.contents(OUT) == samples.contents(tmp_path / "local")
    (job,) = dataflow.jobs
    assert job.counters[counter] == count
