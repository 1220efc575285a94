import pytest

from tests.support.cloud import job_servers, prism, workers

ENGINES = [
    pytest.param("prism", marks=pytest.mark.prism),
    pytest.param("flink", marks=pytest.mark.runners),
    pytest.param("spark", marks=pytest.mark.runners),
]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def job_endpoint(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp(engine)
    with prism.serve() if engine == "prism" else job_servers.serve(engine, folder) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def runner(engine, job_endpoint, wheel_python):
    """The flags of a real runner, whose workers have Shardwright's wheel and no other code."""
    with workers.pool(wheel_python) as pool:
        yield [
            *(f"--runner={engine.title()}Runner", f"--job_endpoint={job_endpoint}"),
            *("--environment_type=EXTERNAL", f"--environment_config={pool}"),
        ]
