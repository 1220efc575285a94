"""Finds the programs that `make install-runners` puts in `.runners`."""

import functools
import pathlib

import psutil
import pytest

FOLDER = pathlib.Path(__file__).parents[3] / ".runners"
_PATHS = {
    "prism": "prism",
    "boot": "boot",
    "flink-job-server": "flink/job-server.jar",
    "spark-job-server": "spark/job-server.jar",
    "flink": "flink/deps/pyflink",
    "weed": "seaweedfs/bin/weed",
}


def path(name):
    """Skips the test if the program is not installed."""
    found = FOLDER / _PATHS[name]
    if not found.exists():
        target = "install-prism" if name == "prism" else "install-runners"
        pytest.skip(f"{name} is not installed: run `make {target}`")
    return found


def require_private_network():
    """Prism, Spark and Beam's job servers listen on every interface, and ask for no password."""
    if not _began_with_only_loopback():
        pytest.skip("the runner would listen on this machine's network: run `make test-runners`")


@functools.cache
def _began_with_only_loopback():
    return [name for name, its in psutil.net_if_stats().items() if its.isup] == ["lo"]
