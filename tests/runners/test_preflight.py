import json

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.environments import DockerEnvironment

from shardwright.pipelines.cli import main
from shardwright.runners.runner import Runner
from tests.support import samples
from tests.support.cloud.gcs import Fault

CLOUD = ["--runner=DataflowRunner", "--project=mine", "--region=r", "--temp_location=gs://bucket/t"]
SOUND = ["gs://bucket/in", "--data-dir=gs://bucket/out", *CLOUD]


@pytest.fixture
def problems(gcs, capsys):
    gcs.put("in/a/1.jpg", samples.jpeg())

    def check(*arguments, builder="image_folder"):
        status = main(["preflight", str(builder), *map(str, arguments), "--json"])
        found = json.loads(capsys.readouterr().out)["problems"]
        assert status == bool(found)
        return found

    return check


def test_a_sound_job_passes_and_leaves_nothing(problems, gcs):
    assert problems(*SOUND, "--dataflow_endpoint=http://localhost:9") == []
    assert list(gcs.objects) == ["in/a/1.jpg"]


def test_every_missing_option_is_named_at_once(problems):
    found = problems("gs://bucket/in", "--runner=DataflowRunner")
    assert [text.split()[2] for text in found] == ["--project.", "--region.", "--temp_location."]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--data-dir=out", "on this machine, where workers cannot reach it"),
        ("--temp_location=/tmp", "Give a folder in a bucket"),
        ("--data-dir=gs://missing/out", "Cannot write in gs://missing/out"),
        ("--project=1234567", "not project number"),
        ("--num_workers=-1", "num_workers"),
        ("--job_name=My_Job", "--job_name My_Job is not valid"),
        ("--no_use_public_ips", "pass it as --sdk_container_image"),
        ("--requirements_file=none.txt", "none.txt is not a file"),
        ("--sdk_container_image=apache/beam_python3.9_sdk:latest", "has Python 3.9"),
        ("--sdk_container_image=example.test/mine:beam2.60.0", "has Beam 2.60.0"),
        ("--runner=PortableRunner", "needs --job_endpoint"),
    ],
)
def test_one_mistake_gives_one_problem(change, message, problems):
    (found,) = problems(*SOUND, change)
    assert message in found


def test_a_source_that_workers_cannot_read_is_named(problems, pets, gcs):
    assert "Copy it to a bucket" in problems(pets, *SOUND[1:])[0]
    assert "nothing at gs://bucket/typo" in problems("gs://bucket/typo", *SOUND[1:])[0]
    gcs.faults.append(Fault("^GET .*prefix=in", 403))
    assert "roles/storage.objectViewer" in problems(*SOUND)[0]


def test_a_bucket_that_refuses_writes_is_named(problems, gcs):
    gcs.faults.append(Fault("^POST .* out/", 403))
    (found,) = problems(*SOUND)
    assert "gs://bucket/out" in found
    assert "roles/storage.objectAdmin" in found


def test_an_s3_bucket_is_checked_too(problems, s3):
    s3.put("in/a/1.jpg", samples.jpeg())
    (found,) = problems("s3://bucket/in", "--data-dir=s3://missing/out", *CLOUD)
    assert "s3:PutObject" in found


def test_a_temp_bucket_that_beam_may_not_look_up_is_named(problems, gcs):
    gcs.faults.append(Fault(r"^GET /storage/v1/b/bucket\?", 403, times=9))
    (found,) = problems(*SOUND)
    assert "storage.buckets.get" in found


FRAGILE = """
from shardwright.builders import image_folder
from shardwright.builders.image_folder import ImageFolderSource

class Source(ImageFolderSource):
    def __setstate__(self, state):
        open("vocabulary.txt").close()

class Fragile(image_folder.ImageFolder):
    def source(self, root):
        return Source(root)
"""


def test_code_that_does_not_unpickle_elsewhere_is_named(problems, tmp_path, monkeypatch):
    samples.write_files(tmp_path, {"fragile.py": FRAGILE.encode(), "vocabulary.txt": b""})
    monkeypatch.chdir(tmp_path)
    (found,) = problems(*SOUND, builder=tmp_path / "fragile.py")
    assert "does not load in a clean interpreter: FileNotFoundError" in found


def test_a_remote_build_runs_the_checks_first(dataflow, pets, capsys):
    assert main(["build", "image_folder", str(pets), *SOUND[1:2], *dataflow.flags]) == 2
    assert "workers cannot reach it" in capsys.readouterr().err
    assert not dataflow.jobs


def test_a_launch_refuses_local_files_that_a_table_in_a_bucket_names(
    gcs, pets, capsys, monkeypatch
):
    monkeypatch.setattr("shardwright.runners.preflight.problems", lambda *_: [])
    gcs.put("in/a.csv", b"photo\ntrain/cat/0.jpg\n")
    media = ["--image-column=photo", f"--media-root={pets}"]
    assert main(["build", "table", *SOUND, *media, "--dry-run"]) == 2
    assert f"{pets}/train/cat/0.jpg is on this machine" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "in_containers"),
    [
        ("--runner=PrismRunner", False),
        ("--runner=FlinkRunner", False),
        ("--runner=FlinkRunner --flink_master=[local]", False),
        ("--runner=SparkRunner --spark_master_url=local[*]", False),
        ("--runner=PrismRunner --environment_type=DOCKER", True),
        ("--runner=FlinkRunner --flink_master=head:8081", True),
        ("--runner=SparkRunner --spark_master_url=spark://head:7077", True),
        ("--runner=PortableRunner --job_endpoint=head:8099", True),
    ],
)
def test_the_workers_are_where_beam_puts_them(flags, in_containers):
    assert Runner(flags.split()).runs_in_containers == in_containers
    options = PipelineOptions([*flags.split(), "--sdk_location=container"])
    beams = beam.runners.create_runner(options.get_all_options()["runner"])
    assert isinstance(beams.default_environment(options), DockerEnvironment) == in_containers
