"""Worker processes in an environment that has a Shardwright wheel, and none of the tests' code."""

import contextlib
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv

from tests.support import samples
from tests.support.cloud import installed

REPOSITORY = pathlib.Path(__file__).parents[3]


def build_wheel(folder, env=None):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "benchmarks", "tests")
    copy = shutil.copytree(REPOSITORY, folder / "source", ignore=ignored)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    samples.run("python", "-m", "pip", "wheel", *offline, "-w", folder, copy, env=env)
    return next(folder.glob("*.whl"))


def environment_with(folder, *wheels, packages=None):
    """Borrows the dependencies of this environment, but not its editable Shardwright.

    With `packages`, it borrows only those.
    """
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    samples.run(*pip, "install", "--no-deps", "--no-index", "--no-compile", *wheels)
    site = next(folder.glob("lib/*/site-packages"))
    if packages is None:
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    else:
        installed.link(packages, site)
    return python


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(command, log=None, **options):
    """Runs a program, with all that it starts, until the block ends. Its output goes to `log`."""
    with open(log, "ab") if log else contextlib.nullcontext() as output:
        process = subprocess.Popen(
            list(map(str, command)), start_new_session=True, stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):  # It has ended, or the test has killed it.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving(command, port, **options):
    """Runs a server as `running` does. Yields its address once it listens."""
    with running(command, **options) as process:
        for _ in range(2400):
            assert process.poll() is None, f"{command} ended"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield f"localhost:{port}"


def pool(python):
    """Beam's worker pool, started from an empty folder. It runs the `python` on PATH."""
    empty = python.parents[1] / "empty"
    empty.mkdir(exist_ok=True)
    port = free_port()
    command = [python, "-m", "apache_beam.runners.worker.worker_pool_main", "--service_port", port]
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    return serving(command, port, cwd=empty, env={**os.environ, "PATH": path})
