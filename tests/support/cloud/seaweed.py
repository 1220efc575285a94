"""SeaweedFS, a real S3 server."""

import contextlib
import dataclasses
import json
import os
import pathlib
import socket
import subprocess
import time

import boto3
from botocore import exceptions
from botocore.config import Config

from tests.support.cloud import programs

_SERVICES = ("master", "volume", "filer", "s3")
_START_SECONDS = 120


@dataclasses.dataclass
class Seaweed:
    url: str
    client: object

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=name, Body=data)


@contextlib.contextmanager
def serve(folder, host="127.0.0.1"):
    """Serves an empty s3://bucket on `host`, and keeps its data and its log in `folder`.

    SeaweedFS also listens on 127.0.0.1, whatever `host` is.
    """
    weed, folder = programs.path("weed"), pathlib.Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    keys = {
        "accessKey": os.environ["AWS_ACCESS_KEY_ID"],
        "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    user = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")]
    ports = dict(zip(names, _free_ports(host, len(names)), strict=True))
    command = [
        weed,
        "server",
        f"-dir={folder}",
        f"-ip={host}",
        f"-ip.bind={host}",
        *(f"-{name}={port}" for name, port in ports.items()),
        "-master.telemetry=false",
        "-master.peers=none",  # A lone master need not wait for an election.
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=100",
        "-volume.minFreeSpace=0",
        "-filer",
        "-filer.localSocket=filer.sock",
        "-s3",
        "-s3.config=users.json",
        "-s3.localSocket=s3.sock",
        "-s3.port.iceberg=0",
    ]
    # It would also read settings from the home folder, and from the environment.
    alone = {"HOME": str(folder)}
    url, log = f"http://{host}:{ports['s3.port']}", folder / "weed.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=alone, stdout=output, stderr=output) as process,
    ):
        try:
            _make_bucket(url, process, log)
            yield Seaweed(url, boto3.Session().client("s3", endpoint_url=url))
        finally:
            process.kill()  # An orderly stop takes many seconds.
            for port in ports.values():  # No flag moves these.
                for left in pathlib.Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    left.unlink()


def _free_ports(host, count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _make_bucket(url, process, log):
    """Waits until the server can also store an object, which needs all of its services."""
    once = Config(retries={"total_max_attempts": 1})
    client = boto3.Session().client("s3", endpoint_url=url, config=once)
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            client.put_object(Bucket="bucket", Key="ready", Body=b"yes")
            client.delete_object(Bucket="bucket", Key="ready")
            return
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"SeaweedFS did not start:\n{log.read_text()[-3000:]}"
                ) from error
            time.sleep(0.1)
