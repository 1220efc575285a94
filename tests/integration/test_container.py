"""Runs jobs on Prism, whose workers Beam's `boot` starts in the image of docker/Dockerfile."""

import re

import pytest
import yaml

from shardwright.runners import versions
from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud import images, prism, workers
from tests.support.cloud.flags import IMAGE, OUT

DOCKERFILE = (workers.REPOSITORY / "docker/Dockerfile").read_text()


def test_the_image_and_the_build_file_agree_with_the_pinned_versions():
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
    pinned = (workers.REPOSITORY / "requirements.txt").read_text()
    assert f"apache-beam=={arguments['BEAM_VERSION']}\n" in pinned
    cloud_build = yaml.safe_load((workers.REPOSITORY / "docker/cloudbuild.yaml").read_text())
    for name, value in cloud_build["substitutions"].items():
        assert arguments[name[1:]].strip('"') == value
        assert f"--build-arg={name[1:]}=${{{name}}}" in cloud_build["steps"][0]["args"]
    values = {**cloud_build["substitutions"], "_REPOSITORY": "example.test/images"}
    image = re.sub(r"\$\{(\w+)\}", lambda match: values[match[1]], cloud_build["images"][0])
    assert versions.of_image(image) == {"Python": "3.11", "Beam": arguments["BEAM_VERSION"]}


@pytest.mark.container
def test_the_image_has_the_launcher_the_extensions_and_the_users_programs():
    assert images.output("worker", "hello") == "Hello, world!"
    launcher = images.output("worker", "sh", "-c", "python $FLEX_TEMPLATE_PYTHON_PY_FILE --help")
    assert "--build_options" in launcher
    program = "from shardwright.media.image import jpeg; print(jpeg.fast_path is not None)"
    assert images.output("worker", "python", "-c", program) == "True"


@pytest.fixture
def cluster(gcs, dataflow, tmp_path_factory):
    probe = tmp_path_factory.mktemp("probe")
    with prism.serve() as endpoint, images.cluster("worker", endpoint, probe) as started:
        started.run_jobs_of(dataflow)
        yield started


def as_a_pool(cluster):
    return [
        *("--runner=PortableRunner", f"--job_endpoint={cluster.job_endpoint}"),
        *("--environment_type=EXTERNAL", f"--environment_config={cluster.pool}"),
        "--temp_location=gs://bucket/temp",
    ]


@pytest.mark.container
@pytest.mark.parametrize("route", ["pool", "dataflow"])
@pytest.mark.parametrize("case", ["images", "table", "own", "stock"])
def test_workers_in_the_image_give_the_local_bytes(
    case, route, cluster, dataflow, gcs, pets, tmp_path
):
    arguments = user_builders.arguments(case, gcs, pets, tmp_path)
    flags = as_a_pool(cluster) if route == "pool" else [*dataflow.flags, IMAGE]
    samples.run("shardwright", *arguments, "--data-dir", tmp_path / "local")
    samples.run("shardwright", *arguments, "--data-dir", OUT, *flags)
    assert gcs.contents(OUT) == samples.contents(tmp_path / "local")
    assert set(cluster.prefixes()) == {"/opt/venv"}


@pytest.mark.container
def test_a_builder_uses_the_images_own_package_and_no_tensorflow(cluster, gcs, pets, tmp_path):
    place = "__import__('inside').WORD + ' ' + helpers.place()"
    builder, source = user_builders.write(tmp_path, "package", place), gcs.put_folder(pets, "in")
    samples.run("shardwright", "build", builder, source, "--data-dir", OUT, *as_a_pool(cluster))
    shard = gcs.contents(OUT)["mine/tfrecord/1.0.0/mine-train.tfrecord-00000-of-00001"]
    assert shard.count(b"boxes /opt/venv False") == 60
