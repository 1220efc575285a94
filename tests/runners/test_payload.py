"""A user's code must run on workers that cannot import it."""

import dataclasses
import json
import sys
import threading

import apache_beam as beam
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright import BuildError
from shardwright.pipelines.find_builder import find_builder
from shardwright.runners import payload, user_code, versions
from tests.runners import user_builders
from tests.support import inputs, samples
from tests.support.cloud import workers
from tests.support.samples import run

LOCAL = threading.local()


@pytest.fixture(scope="module")
def portable(wheel_python):
    """The flags of the route to Flink and Spark: a job server, and an external worker pool."""
    port = workers.free_port()
    module = "apache_beam.runners.portability.local_job_service_main"
    command = [wheel_python, "-m", module, "--port", port]
    with (
        workers.pool(wheel_python) as pool,
        workers.serving(command, port, cwd=wheel_python.parent) as job_server,
    ):
        yield [
            *("--runner=PortableRunner", f"--job_endpoint={job_server}"),
            *("--environment_type=EXTERNAL", f"--environment_config={pool}"),
            "--sdk_location=container",
        ]


@pytest.mark.parametrize(
    ("shape", "way"),
    [
        pytest.param("file", "shardwright", marks=pytest.mark.slow),
        ("package", "shardwright"),
        pytest.param("file", "tfds", marks=pytest.mark.slow),
        pytest.param("package", "tfds", marks=pytest.mark.slow),
        pytest.param("main", "python", marks=pytest.mark.slow),
    ],
)
def test_a_users_builder_runs_remotely(shape, way, portable, wheel_python, pets, tmp_path):
    builder, out = user_builders.write(tmp_path, shape), tmp_path / "out"
    if way == "shardwright":
        run(way, "build", builder, pets, "--data-dir", out, "--no-throughput", *portable)
    elif way == "tfds":
        options = "--beam_pipeline_options=" + ",".join(flag[2:] for flag in portable)
        run(way, "build", builder, "--manual_dir", pets, "--data_dir", out, options)
    else:
        run(way, builder, pets, out, *portable)
    dataset = shardwright.open(out / "mine/tfrecord/1.0.0")
    assert len(dataset) == 60
    assert {each["filename"] for each in dataset} == {
        f"tagged late {wheel_python.parents[1]} False"
    }


def test_a_portable_build_matches_a_local_one_and_measures_on_its_workers(portable, pets, tmp_path):
    flags = ["--data-dir", tmp_path / "remote", "--format=avro", "--num-shards=3", "--json"]
    report = json.loads(run("shardwright", "build", "image_folder", pets, *flags, *portable).stdout)
    samples.build(pets, tmp_path / "local", config="avro", num_shards=3)
    assert samples.contents(tmp_path / "remote") == samples.contents(tmp_path / "local")
    assert sum(worker["shards"] for worker in report["throughput"]["per_worker"]) == 6


@pytest.mark.parametrize(
    "name",
    [
        "table",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in inputs.FILES
            if name not in ("image_folder", "table")
        ),
    ],
)
def test_every_builder_gives_the_same_bytes_remotely_and_by_tfdss_way(name, portable, tmp_path):
    source = samples.archive(tmp_path / "in.tar.gz", inputs.FILES[name]())
    samples.build(source, tmp_path / "local", find_builder(name), num_shards=2)
    options = PipelineOptions(portable)
    config = tfds.download.DownloadConfig(manual_dir=source, num_shards=2, beam_options=options)
    find_builder(name)(data_dir=tmp_path / "remote").download_and_prepare(download_config=config)
    assert samples.contents(tmp_path / "remote") == samples.contents(tmp_path / "local")


def test_write_dataset_gives_the_local_bytes_on_a_portable_runner(portable, tmp_path):
    features = {"text": tfds.features.Text()}
    with beam.Pipeline(FnApiRunner()) as root:
        texts = root | beam.Create([{"text": str(n % 90)} for n in range(100)])
        texts | shardwright.WriteDataset(tmp_path / "a", "texts", features, num_shards=3)
    with beam.Pipeline(options=PipelineOptions(portable)) as root:
        texts = root | shardwright.ReadDataset(tmp_path / "a/texts/tfrecord/1.0.0")
        texts | shardwright.WriteDataset(tmp_path / "b", "texts", features, num_shards=3)
    assert samples.contents(tmp_path / "b") == samples.contents(tmp_path / "a")


def test_bad_data_on_a_remote_worker_is_named(portable, tmp_path):
    source = samples.write_files(tmp_path / "in", {"a/1.jpg": samples.jpeg(), "a/2.jpg": b""})
    with pytest.raises(BuildError, match=r"^\S+/in/a/2\.jpg: empty file\nFix"):
        samples.build(source, tmp_path / "out", beam_options=portable)


def test_workers_refuse_a_launcher_of_another_version(portable, pets, tmp_path, monkeypatch):
    other = {**versions.installed(), "Beam": "2.60.0"}
    with monkeypatch.context() as patch:
        patch.setattr("shardwright.runners.preflight.problems", lambda *_: [])
        patch.setattr(versions, "installed", lambda: other)
        with pytest.raises(BuildError, match=r"workers have Beam 2\.78.*launcher has 2\.60\.0"):
            samples.build(pets, tmp_path, beam_options=portable)


def test_a_change_to_a_helper_is_a_change(pets, tmp_path):
    builder = user_builders.write(tmp_path, "package")
    arguments = ["build", builder, pets, "--data-dir", tmp_path / "out", "--no-throughput"]
    run("shardwright", *arguments)
    builder.with_name("late.py").write_text("WORD = 'later'")
    assert "builder code" in run("shardwright", *arguments, status=1).stderr


@dataclasses.dataclass
class Guarded:
    held: object = None

    def guard(self):
        return LOCAL


def test_a_global_that_cannot_be_copied_is_imported_instead(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = user_code.find_user_code(Guarded())
    assert "tests/runners/test_payload.py" in code.files
    assert "pytest" in code.imports
    assert payload.unpack(payload.pack(Guarded(), code)).guard() is LOCAL
    with pytest.raises(BuildError, match=r"cannot be sent to workers.*_local"):
        payload.pack(Guarded(LOCAL), code)
