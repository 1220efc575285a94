"""The cluster of docs/tutorials/flink.md, started by that page's own commands.

The tests' own network is the head's. Each node has another network, joined to it by a bridge, and
can write only to a temporary folder of its own, which is also its home.
"""

import contextlib
import json
import os
import pathlib
import shlex
import socket
import subprocess
import time
import urllib.error
import urllib.request

import boto3
import pytest

from tests.support import pages
from tests.support.cloud import programs, workers

HEAD, S3_PORT = "198.51.100.1", 8333
NODES = ("198.51.100.2", "198.51.100.3")
_PAGE = workers.REPOSITORY / "docs/tutorials/flink.md"
INSTALL, START_HEAD, START_NODE, BUILD = (block.code for block in pages.blocks_of(_PAGE))
_START_SECONDS = 180
# It gets the folder that becomes its /tmp, and the checkout, which may itself lie in /tmp.
_ISOLATE = """
mkdir -p "$1/${2#/tmp/}" && mount --bind "$2" "$1/${2#/tmp/}" && mount --rbind "$1" /tmp
mount -o remount,bind,ro / && cd "$2"
until ip link show node &> /dev/null; do sleep 0.1; done
ip link set lo up && ip address add "$3/24" dev node && ip link set node up
"""


class Cluster(contextlib.ExitStack):
    """`node_s3` is the URL by which the nodes reach the S3 server, such as that of a proxy."""

    def __init__(self, folder, node_s3):
        super().__init__()
        self.home, self._folder, self._node_s3 = folder / "head", folder, node_s3
        self._nodes, self._started = {}, 0

    def start(self):
        self.home.mkdir()
        self.callback(lambda: [node.close() for node in self._nodes.values()])
        script = f"set -e\n{INSTALL}{START_HEAD}wait"
        self.enter_context(self._running(["bash", "-c", script], self.home, HOME=str(self.home)))
        for address in NODES:
            self.start_node(address)
        self.wait_for_nodes()
        _wait_for("the S3 server", lambda: socket.create_connection((HEAD, S3_PORT)).close() or 1)
        self.s3 = boto3.Session().client("s3", endpoint_url=f"http://{HEAD}:{S3_PORT}")

    def start_node(self, address):
        self._started += 1
        home = self._folder / f"node-{self._started}"
        home.mkdir()
        script = f"set -e{_ISOLATE}{INSTALL}AWS_ENDPOINT_URL={self._node_s3}\n{START_NODE}wait"
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*unshare, "bash", "-c", script, "node", home, workers.REPOSITORY, address]
        self._nodes[address] = node = contextlib.ExitStack()
        process = node.enter_context(self._running(command, home, HOME="/tmp", TMPDIR="/tmp"))
        own, its = pathlib.Path("/proc/self/ns/net"), pathlib.Path(f"/proc/{process.pid}/ns/net")
        _wait_for("the node's network", lambda: its.readlink() != own.readlink())
        link, hardware = f"link{self._started}", f"02:00:00:00:00:0{address[-1]}"
        _ip(f"link add {link} type veth peer name node address {hardware} netns {process.pid}")
        _ip(f"link set {link} master cluster up")

    def kill_node(self, address):
        """Kills its task manager and its workers at once, as when a machine fails."""
        self._nodes.pop(address).close()

    def wait_for_nodes(self):
        def has_all():
            with urllib.request.urlopen(f"http://{HEAD}:8081/overview") as answer:
                return json.load(answer)["slots-available"] == 2 * len(NODES)

        _wait_for("the task managers", has_all)

    def on_head(self, commands):
        """Runs commands as in the tutorial's terminal, and returns the finished process."""
        return subprocess.run(
            ["bash", "-c", f"set -e\n{{\n{INSTALL}}} > /dev/null\n{commands}"],
            cwd=workers.REPOSITORY,
            env=_variables(HOME=str(self.home)),
            capture_output=True,
            text=True,
            timeout=900,
        )

    def contents(self, folder):
        listed = self.s3.get_paginator("list_objects_v2").paginate(
            Bucket="data", Prefix=f"{folder}/"
        )
        keys = [each["Key"] for page in listed for each in page.get("Contents", ())]
        return {
            key[len(folder) + 1 :]: self.s3.get_object(Bucket="data", Key=key)["Body"].read()
            for key in keys
        }

    def _running(self, command, home, **variables):
        env = _variables(**variables)
        return workers.running(command, home / "shell.log", cwd=workers.REPOSITORY, env=env)


def runner_flags():
    """Returns those of the tutorial's build."""
    words = BUILD[BUILD.index("--runner") :].replace("\\\n", "").splitlines()[0]
    return " ".join(words.split())


@contextlib.contextmanager
def network():
    """Makes the bridge, and lets the tests' processes connect across it."""
    programs.require_private_network()
    for name in ("flink", "flink-job-server", "weed"):
        programs.path(name)
    if os.geteuid():
        pytest.skip("making the nodes' namespaces needs root")
    _ip("link add cluster address 02:00:00:00:00:01 type bridge")
    try:
        _ip(f"address add {HEAD}/24 dev cluster")
        _ip("link set cluster up")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TESTS_OWN_NETWORK", "198.51.100.0/24")
            yield
    finally:
        _ip("link delete cluster")


def _variables(**given):
    """The tutorial's `make` must not take the flags of one that runs the tests."""
    unwanted = ("MAKEFLAGS", "XDG_CACHE_HOME")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | given


def _ip(arguments):
    subprocess.run(["ip", *shlex.split(arguments)], check=True)


def _wait_for(what, is_ready):
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError, urllib.error.URLError):  # It is still starting.
            if is_ready():
                return
        time.sleep(0.2)
    raise TimeoutError(f"Gave up waiting for {what}")
