"""Each runner works with the options that its users know, and with no others."""

import json
import random

import pytest

import shardwright
from tests.support import samples
from tests.support.cloud import programs, workers

PLAIN_PIPELINE = """
import sys
import apache_beam as beam
import numpy as np
import shardwright

with beam.Pipeline(argv=sys.argv[2:]) as root:
    numbers = root | beam.Create([(number, {"number": number}) for number in range(300)])
    numbers | shardwright.WriteDataset(sys.argv[1], "numbers", {"number": np.int64}, num_shards=3)
print(type(root.result).__module__)
"""


@pytest.fixture
def own_server(engine):
    """The flags with which Beam starts the runner itself. The workers are then the launcher's."""
    programs.require_private_network()
    if engine == "prism":
        return ["--runner", "PrismRunner", "--prism_location", programs.path("prism")]
    jar = programs.path(f"{engine}-job-server")
    return ["--runner", f"{engine.title()}Runner", f"--{engine}_job_server_jar", jar]


def build(pets, folder, *flags, status=0):
    arguments = ["build", "image_folder", pets, "--data-dir", folder, "--num-shards=3", *flags]
    return samples.run("shardwright", *arguments, status=status)


def test_a_runner_on_this_machine_takes_local_paths(engine, own_server, pets, tmp_path):
    # Only the job server knows the last of these.
    known = {"prism": [], "flink": ["--parallelism=2", "--max_bundle_size", "10"]}
    flags = known.get(engine, ["--spark_master_url=local[2]", "--storage_level", "DISK_ONLY"])
    done = build(pets, tmp_path / "remote", *own_server, *flags, "--json")
    samples.build(pets, tmp_path / "local", num_shards=3)
    assert samples.contents(tmp_path / "remote") == samples.contents(tmp_path / "local")
    assert json.loads(done.stdout)["throughput"]["per_worker"]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("engine", ["flink"], indirect=True)
@pytest.mark.runners
def test_a_misspelt_option_of_the_job_server_is_refused(own_server, pets, tmp_path):
    shown = build(pets, tmp_path, *own_server, "--max_bundle_sise=10", status=2).stderr
    assert "--max_bundle_sise; did you mean --max_bundle_size?" in shown


def test_a_job_server_that_is_not_there_is_named(pets, tmp_path):
    endpoint = f"localhost:{workers.free_port()}"
    flags = ["--runner=PrismRunner", f"--job_endpoint={endpoint}", "--job_server_timeout=1"]
    shown = build(pets, tmp_path, *flags, status=1).stderr
    assert f"No job server answered at {endpoint} within 1 s" in shown


@pytest.mark.prism
def test_a_pipeline_with_beams_default_runner_writes_on_prism(tmp_path):
    programs.require_private_network()
    flags = {"prism": f"--prism_location={programs.path('prism')}", "local": "--runner=FnApiRunner"}
    for name, flag in flags.items():
        done = samples.run("python", "-c", PLAIN_PIPELINE, tmp_path / name, flag)
        assert done.stdout.strip().endswith("portable_runner") == (name == "prism")
    assert samples.contents(tmp_path / "prism") == samples.contents(tmp_path / "local")


@pytest.mark.parametrize("engine", ["flink"], indirect=True)
@pytest.mark.runners
def test_flink_sorts_more_than_its_heap_holds(own_server, tmp_path):
    generator = random.Random(0)
    with open(tmp_path / "rows.csv", "w") as file:
        file.write("id,text\n")
        file.writelines(f"{n},x{generator.randbytes(1000).hex()}\n" for n in range(300_000))
    flags = ["--shuffle", "--no-throughput", "--job_server_jvm_properties=-Xmx400m", *own_server]
    done = samples.run("shardwright", "build", "table", file.name, "--data-dir", tmp_path, *flags)
    assert "on the workers" not in done.stderr  # They are this process, so no job scans the file.
    assert len(shardwright.open(tmp_path / "table/tfrecord/1.0.0")) == 300_000
