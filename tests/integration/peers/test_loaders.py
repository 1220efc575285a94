import json
import os

import psutil
import pytest

from shardwright.pipelines.loader_benchmark import benchmark, catalog
from shardwright.pipelines.loader_benchmark.inputs import Inputs
from shardwright.pipelines.loader_benchmark.process import LoaderProcess
from shardwright.pipelines.loader_benchmark.results import BenchmarkConfig, LoaderResult
from tests.conftest import OFFLINE
from tests.support import samples

# Ray catches the error of the usual guard, so this one also logs each attempt.
LOGGING_GUARD = """
def _log_attempt(event, arguments):
    try:
        _refuse_the_network(event, arguments)
    except RuntimeError as error:
        print(error, sys.argv, file=open({log!r}, "a"))
        raise

sys.addaudithook(_log_attempt)
"""


@pytest.mark.parametrize(
    "family", ["tf", "tfds", "torch", "hf", "ray", "mosaic", "grain", "spdl", "litdata", "dali"]
)
def test_every_loader_gives_every_example(family, peer_python, pets, tmp_path):
    path = samples.build(pets, tmp_path, num_shards=3).path
    flags = ["--seconds=0.01", "--epochs=2", "--batch-size=8", "--size=32", "--json"]
    flags += [f"--loaders={family}", f"--peer-python={peer_python}"]
    report = json.loads(samples.run("shardwright", "throughput", path, *flags, cwd=tmp_path).stdout)
    assert [(row["label"], row.get("cause"), row.get("examples")) for row in report["loaders"]] == [
        (f"{loader.name}+{workload}", None, 60)
        for workload in ("crop", "resize")
        for loader in catalog.choose(family, workload)
    ]


def test_mosaic_and_ours_download_every_epoch(bucket, peer_python, pets, tmp_path):
    path = samples.build(pets, tmp_path).path
    flags = ["--seconds=0.01", "--epochs=2", "--batch-size=8", "--size=32", "--transform=crop"]
    flags += ["--loaders=ours-tfrecord,mosaic", f"--peer-python={peer_python}", "--json"]
    flags += [f"--stream-from={bucket.root}/tmp"]
    report = json.loads(samples.run("shardwright", "throughput", path, *flags, cwd=tmp_path).stdout)
    assert [(row.get("cause"), row.get("examples")) for row in report["loaders"]] == [
        (None, 60)
    ] * 2
    assert sum(line.startswith("GET") and ".mds?" in line for line in bucket.log) == 3


def test_ray_listens_on_loopback_and_asks_no_cloud(peer_python, pets, tmp_path, monkeypatch):
    guard = (OFFLINE / "sitecustomize.py").read_text().rpartition("sys.addaudithook")[0]
    guard += LOGGING_GUARD.format(log=str(tmp_path / "attempts"))
    samples.write_files(tmp_path, {"guard/sitecustomize.py": guard.encode()})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "guard"))
    processes, addresses, stop = set(), set(), LoaderProcess.stop

    def record_and_stop(self, gracefully):
        processes.update(psutil.Process(os.getpid()).children(recursive=True))
        for each in processes:
            addresses.update(c.laddr.ip for c in each.net_connections() if c.status == "LISTEN")
        stop(self, gracefully)

    monkeypatch.setattr(LoaderProcess, "stop", record_and_stop)
    inputs = Inputs(samples.build(pets, tmp_path).path, None, tmp_path / "scratch")
    result = LoaderResult(*catalog.choose("ray-images", "crop", [peer_python]), inputs, "crop")
    benchmark.run([result], BenchmarkConfig(8, 32, 2, 200), tmp_path)
    assert result.error is None
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert not (tmp_path / "attempts").exists()
    assert all(not each.is_running() or each.status() == "zombie" for each in processes)
