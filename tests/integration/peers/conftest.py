import os
import pickle

import pytest

from shardwright.pipelines.loader_benchmark import catalog
from tests.support import samples


@pytest.fixture(scope="session", autouse=True)
def peer_python():
    if not (path := os.environ.get("SHARDWRIGHT_PEER_PYTHON")):
        pytest.skip("SHARDWRIGHT_PEER_PYTHON does not name the peers' Python: `make test-peers`")
    return path


@pytest.fixture
def in_peer(peer_python, tmp_path):
    """Runs a program under the peers' Python. It has `path`, and leaves its answer in `found`."""

    def run(program, path):
        answer = tmp_path / "answer.pickle"
        before = "import pickle, sys\nimport numpy as np\npath = sys.argv[1]\n"
        after = "\nopen(sys.argv[2], 'wb').write(pickle.dumps(found))"
        env = {**os.environ, **catalog.ENVIRONMENT, "HF_HOME": str(tmp_path / "hf")}
        samples.run(peer_python, "-c", before + program + after, path, answer, env=env)
        return pickle.loads(answer.read_bytes())

    return run
