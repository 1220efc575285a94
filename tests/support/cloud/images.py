"""Builds container images with buildah, and runs Beam's `boot` in them.

No image can be pulled. So a bare Debian stands in for the base, Beam's image is made from it with
the real `boot`, and an empty file stands in for the Flex Template's launcher.

The tests have only loopback, so `python -m tests.support.cloud.images` first builds the images and
downloads the packages that `boot` will install. It reuses the layers of its last run.
"""

import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import pytest

from shardwright.runners import versions
from tests.support import samples
from tests.support.cloud import programs, workers

FOLDER = programs.FOLDER / "images"
WHEELHOUSE = FOLDER / "wheelhouse"
_BUILDAH = ["buildah", "--root", FOLDER / "storage", "--runroot", FOLDER / "run"]
_BUILT_FROM = FOLDER / "version.txt"
_POOL_PORT = 50000  # `boot --worker_pool` has no option for it.
_BEAMS_DOCKERFILE = """
FROM base
COPY pins.txt /tmp/
RUN python -m pip install -q --break-system-packages --no-cache-dir -c /tmp/pins.txt \
    --ignore-installed pip setuptools wheel apache-beam[gcp]=={Beam}
COPY boot /opt/apache/beam/
RUN mkdir -p /opt/google/dataflow && touch /opt/google/dataflow/python_template_launcher
ENTRYPOINT ["/opt/apache/beam/boot"]
"""
_USERS_PACKAGE = {
    "setup.py": b"import setuptools; setuptools.setup(name='mine', py_modules=['inside'])",
    "inside.py": b"import inflection; WORD = inflection.pluralize('box')",
    "requirements.txt": b"inflection==0.5.1",
}
# Python imports this as it starts, and `boot` gives only its workers an id.
_PROBE = b"""
import os, sys
if "WORKER_ID" in os.environ:
    with open(os.path.join(os.path.dirname(__file__), "prefixes"), "a") as file:
        print(sys.prefix, file=file)
"""
_FOR_THE_EMULATOR = ("STORAGE_EMULATOR_HOST", "NO_GCE_CHECK", "EPATH_USE_TF")


def _run(*command):
    environment = {**os.environ, "BUILDAH_ISOLATION": "chroot"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done.stdout.strip()


def _buildah(*arguments):
    return _run(*_BUILDAH, *arguments)


def _obstacle():
    """Says why this machine cannot build or run the images, if it cannot."""
    for program in ("buildah", "debootstrap"):
        if not shutil.which(program):
            return f"{program} is not installed"
    if os.geteuid():
        return "only root can build and run the images"
    if sys.version_info[:2] != (3, 11):
        return "the images are made from Debian 12, which has Python 3.11"
    return None


def _id_of(name):
    listed = _buildah("images", "--format={{.Name}} {{.ID}}").splitlines()
    return dict(map(str.split, listed)).get(f"localhost/{name}")


def _build(name, dockerfile, context, **arguments):
    earlier = _id_of(name)
    flags = [f"--build-arg={key}={value}" for key, value in arguments.items()]
    flags += ["--pull-never", "--layers", f"--file={dockerfile}", f"--tag={name}"]
    _buildah("build", *flags, context)
    if earlier not in (None, _id_of(name)):
        _buildah("rmi", earlier)


def _build_base(root):
    """`base` has only Debian's Python."""
    packages = "python3-venv,python3-pip,python-is-python3,libpython3-dev,ca-certificates"
    _run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", root)
    # pip must trust whatever this machine trusts.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/trusted.crt")
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/trusted.crt\ntimeout = 180\n")
    container = _buildah("from", "scratch")
    _buildah("add", container, root, "/")
    _buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    _buildah("commit", "--rm", container, "base")


def _build_beams(context):
    """`beam` has only what Beam needs, at the versions that Beam's own image has."""
    module = f"github.com/apache/beam/sdks/v2@v{versions.installed()['Beam']}"
    source = pathlib.Path(json.loads(_run("go", "mod", "download", "-json", module))["Dir"])
    pins = (source / "python/container/py311/base_image_requirements.txt").read_bytes()
    files = {
        "Dockerfile": _BEAMS_DOCKERFILE.format(**versions.installed()).encode(),
        "pins.txt": pins.replace(b"==", b"<="),  # The index may lack a few of them.
    }
    samples.write_files(context, files)
    shutil.copy(programs.path("boot"), context)
    _build("beam", context / "Dockerfile", context)


def _build_ours(context):
    """`worker` is docker/Dockerfile, with a user's package, requirement and Debian package."""
    ignored = shutil.ignore_patterns(".venv*", ".git", ".runners", "benchmarks")
    shutil.copytree(workers.REPOSITORY, context, ignore=ignored)
    samples.write_files(context / "docker/extra/mine", _USERS_PACKAGE)
    _build(
        "worker",
        context / "docker/Dockerfile",
        context,
        BASE_IMAGE="base",
        BEAM_IMAGE="beam",
        LAUNCHER_IMAGE="beam",
        USER_PACKAGE="./docker/extra/mine",
        USER_REQUIREMENTS="docker/extra/mine/requirements.txt",
        SYSTEM_PACKAGES="hello",
    )


def main():
    if _obstacle():
        print(f"No image is built, since {_obstacle()}.")
        return
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if not _id_of("base"):
            _build_base(pathlib.Path(scratch, "base"))
        _build_beams(pathlib.Path(scratch, "beam"))
        _build_ours(pathlib.Path(scratch, "worker"))
    wanted = ["-r", workers.REPOSITORY / "requirements.txt", "inflection==0.5.1"]
    _run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", WHEELHOUSE, *wanted)
    _BUILT_FROM.write_text(versions.installed()["Shardwright"])


def require(name):
    """Skips the test unless that image can run."""
    if _obstacle():
        pytest.skip(_obstacle())
    advice = "run `make test-container`"
    if not _BUILT_FROM.exists():
        pytest.skip(f"the images are not built: {advice}")
    if name == "worker" and _BUILT_FROM.read_text() != versions.installed()["Shardwright"]:
        pytest.fail(f"The image holds other code than this checkout: {advice}")


@contextlib.contextmanager
def _container(name):
    require(name)
    container = _buildah("from", "--pull-never", name)
    try:
        yield container
    finally:
        _buildah("rm", container)


def output(name, *command):
    """Runs a command in a new container of that image."""
    with _container(name) as container:
        return _buildah("run", container, *command)


class Cluster:
    """A runner, and a pool whose workers the entry point of an image starts.

    Of this machine's files they see only the wheelhouse, which stands in for PyPI.
    """

    def __init__(self, job_endpoint, pool, probe):
        self.job_endpoint, self.pool, self._probe = job_endpoint, pool, probe

    def run_jobs_of(self, dataflow):
        dataflow.job_endpoint = self.job_endpoint
        dataflow.start_pool = lambda _: contextlib.nullcontext(self.pool)

    def prefixes(self):
        """Returns the `sys.prefix` of each worker so far."""
        return (self._probe / "prefixes").read_text().splitlines()


@contextlib.contextmanager
def cluster(name, job_endpoint, folder):
    programs.require_private_network()  # The pool listens on every interface.
    probe = samples.write_files(folder, {"sitecustomize.py": _PROBE})
    variables = {key: os.environ[key] for key in _FOR_THE_EMULATOR if key in os.environ}
    variables |= {"PYTHONPATH": "/probe", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheelhouse"}
    flags = [f"--env={key}={value}" for key, value in variables.items()]
    flags += [f"--volume={probe}:/probe", f"--volume={WHEELHOUSE}:/wheelhouse:ro"]
    with _container(name) as container:
        config = json.loads(_buildah("inspect", "--type=image", name))["OCIv1"]["config"]
        # Each worker has a process group of its own, but ends with this namespace.
        command = ["unshare", "--pid", "--mount-proc", "--kill-child", *_BUILDAH, "run"]
        command += ["--isolation=chroot", *flags, container, *config["Entrypoint"], "--worker_pool"]
        with workers.serving(command, _POOL_PORT, stdin=subprocess.DEVNULL) as pool:
            yield Cluster(job_endpoint, pool, probe)


if __name__ == "__main__":
    main()
