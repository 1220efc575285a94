"""Builds the real Dockerfile with buildah, and runs a job on workers inside the image.

Beam's and Google's images cannot be pulled in a test, so a bare Debian stands in for the base,
and scripts for `boot` and the template launcher.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from shardwright.runners import versions
from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud import workers

DOCKERFILE = (workers.REPOSITORY / "docker/Dockerfile").read_text()
BOOT = (
    b'#!/bin/sh\nexec python -m apache_beam.runners.worker.worker_pool_main --service_port "$1"\n'
)
PACKAGE = {
    "setup.py": b"import setuptools; setuptools.setup(name='mine', py_modules=['inside'])",
    "inside.py": b"import inflection; WORD = inflection.pluralize('box')",
    "requirements.txt": b"inflection==0.5.1",
}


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


@pytest.fixture
def buildah(tmp_path):
    if not (shutil.which("buildah") and shutil.which("debootstrap") and os.geteuid() == 0):
        pytest.fail("This test needs root, and Debian's buildah and debootstrap")
    places = ["--root", tmp_path / "storage", "--runroot", tmp_path / "run"]
    command = ["buildah", "--storage-driver=vfs", *map(str, places)]
    environment = {**os.environ, "BUILDAH_ISOLATION": "chroot"}

    def call(*arguments):
        words = [*command, *map(str, arguments)]
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
        return done.stdout.strip()

    call.command, call.environment = command, environment
    yield call
    shutil.rmtree(tmp_path / "storage")


def image_from(buildah, folder, name):
    container = buildah("from", "scratch")
    buildah("add", container, folder, "/")
    buildah("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, name)


def stand_in_images(buildah, folder):
    packages = "--include=python3,python3-venv,libpython3-dev,ca-certificates"
    debootstrap = ["debootstrap", "--variant=minbase", packages, "bookworm", folder / "base"]
    subprocess.run(debootstrap, check=True, capture_output=True)
    # pip must trust whatever this machine trusts.
    trusted = "etc/ssl/certs/ca-certificates.crt"
    shutil.copy(f"/{trusted}", folder / "base/etc/trusted.crt")
    (folder / "base/etc/pip.conf").write_text("[global]\ncert = /etc/trusted.crt\n")
    image_from(buildah, folder / "base", "base")
    programs = ["opt/apache/beam/boot", "opt/google/dataflow/python_template_launcher"]
    samples.write_files(folder / "tools", dict.fromkeys(programs, BOOT))
    (folder / "tools" / programs[0]).chmod(0o755)
    image_from(buildah, folder / "tools", "tools")


@pytest.mark.container
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Debian 12 has Python 3.11")
def test_a_job_runs_on_workers_inside_the_image(buildah, dataflow, gcs, pets, tmp_path):
    stand_in_images(buildah, tmp_path)
    ignored = shutil.ignore_patterns(".venv*", ".git", "benchmarks")
    context = shutil.copytree(workers.REPOSITORY, tmp_path / "context", ignore=ignored)
    samples.write_files(context / "docker/extra/mine", PACKAGE)
    arguments = {
        **{"BASE_IMAGE": "base", "BEAM_IMAGE": "tools", "LAUNCHER_IMAGE": "tools"},
        "USER_PACKAGE": "./docker/extra/mine",
        "USER_REQUIREMENTS": "docker/extra/mine/requirements.txt",
        "SYSTEM_PACKAGES": "hello",
    }
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    buildah(
        "build",
        "--pull-never",
        *flags,
        "-f",
        context / "docker/Dockerfile",
        "-t",
        "worker",
        context,
    )
    config = json.loads(buildah("inspect", "--type=image", "worker"))["OCIv1"]["config"]
    assert config["Entrypoint"] == ["/opt/apache/beam/boot"]
    container = buildah("from", "--pull-never", "worker")
    assert buildah("run", container, "hello") == "Hello, world!"
    assert "--build_options" in buildah(
        "run", container, "sh", "-c", "python $FLEX_TEMPLATE_PYTHON_PY_FILE --help"
    )
    program = "from shardwright.media.image import jpeg; print(jpeg.fast_path is not None)"
    assert buildah("run", container, "python", "-c", program) == "True"

    def pool_in_the_image(_):
        port = workers.free_port()
        run = [
            "run",
            f"--env=STORAGE_EMULATOR_HOST={gcs.url}",
            "--env=NO_GCE_CHECK=true",
            container,
            *config["Entrypoint"],
            port,
        ]
        return workers.serving([*buildah.command, *run], port, env=buildah.environment)

    dataflow.start_pool = pool_in_the_image
    source, cloud = (
        gcs.put_folder(pets, "in"),
        [*dataflow.flags, "--sdk_container_image=example.test/worker"],
    )
    builder = user_builders.write(
        tmp_path, "package", "__import__('inside').WORD + ' ' + helpers.place()"
    )
    samples.run(
        "shardwright",
        "build",
        builder,
        source,
        "--data-dir=gs://bucket/own",
        *cloud,
        "--no_use_public_ips",
    )
    shard = gcs.contents("own")["mine/tfrecord/1.0.0/mine-train.tfrecord-00000-of-00001"]
    assert shard.count(b"boxes /opt/venv False") == 60

    samples.build(source, "gs://bucket/out", num_shards=4, beam_options=cloud)
    samples.build(pets, tmp_path / "local", num_shards=4)
    assert gcs.contents("out") == samples.contents(tmp_path / "local")
