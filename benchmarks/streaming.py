"""Streams a first epoch of photos from SeaweedFS, a real S3 server, with 30 ms added to a request.

It compares ImageLoader with MosaicML Streaming, with LitData, and with itself on a local disk. Each
epoch runs in a new process with an empty cache, and crops at random to 224 pixels. The first round
tries each peer with several settings, and later rounds keep its fastest. The server shares the
cores with the loaders. Run it under `.ci/offline`.
"""

import argparse
import dataclasses
import json
import os
import pathlib
import statistics
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import measure, slow_link, workloads
from shardwright import storage
from shardwright.util import concurrency
from tests.support.cloud import seaweed

LOCAL, OURS, FILLING = "Shardwright, local disk", "Shardwright", "Shardwright, filling a cache"
PEERS = {"mosaicml": "MosaicML Streaming", "litdata": "LitData"}
PROGRAM = ("-m", "benchmarks.peers.streaming_loaders")
# No client may use this machine's keys, or look for any.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class Epoch(NamedTuple):
    rate: float
    first_batch: float
    requests: int
    downloaded: int


@dataclasses.dataclass
class Contender:
    title: str
    loader: str
    python: str
    path: str
    size: int
    workers: int
    has_cache: bool = True
    epochs: list[Epoch] = dataclasses.field(default_factory=list)

    def median(self, name: str) -> float:
        return statistics.median(getattr(epoch, name) for epoch in self.epochs)


def upload(folder: pathlib.Path, url: str) -> int:
    """Returns the size of the folder."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        storage.copy(str(path), f"{url}/{path.relative_to(folder)}")
    return sum(path.stat().st_size for path in files)


def prepare(options: argparse.Namespace, scratch: pathlib.Path) -> Iterator[Contender]:
    """Writes the same photos in each library's format, and uploads them."""
    source, cores = scratch / "source", concurrency.core_count()
    source.mkdir()
    (source / "train").symlink_to(
        workloads.image_folder(options.photos, options.work, options.count)
    )
    built = measure.run(
        [*measure.BUILD, source, "--data-dir", scratch, "--json", *measure.ONLY_WRITE]
    )
    local, url = json.loads(built.output)["path"], "s3://bucket/ours"
    size = upload(pathlib.Path(local), url)
    yield Contender(LOCAL, "ours", sys.executable, local, size, cores, has_cache=False)
    yield Contender(OURS, "ours", sys.executable, url, size, cores, has_cache=False)
    yield Contender(FILLING, "ours", sys.executable, url, size, cores)
    for loader in options.peers if options.peer_python else ():
        for megabytes in options.peer_shard_mb:
            name = f"{loader}-{megabytes}"
            arguments = ["write", loader, source, scratch / name, megabytes << 20]
            measure.run([options.peer_python, *PROGRAM, *arguments])
            size = upload(scratch / name, f"s3://bucket/{name}")
            for workers in (cores, 2 * cores):
                described = f"{PEERS[loader]}, {megabytes} MB shards, {workers} workers"
                path = f"s3://bucket/{name}"
                yield Contender(described, loader, options.peer_python, path, size, workers)


def run_epoch(contender: Contender, link: slow_link.SlowLink, count: int) -> Epoch:
    os.sync()  # Otherwise it would pay for the writes of the one before it.
    if contender.title == LOCAL:
        workloads.warm(pathlib.Path(contender.path))
    link.requests = link.downloaded = 0
    with tempfile.TemporaryDirectory() as folder:
        cache = folder if contender.has_cache else ""
        arguments = ["read", contender.loader, contender.path, cache, contender.workers]
        output = measure.run([contender.python, *PROGRAM, *arguments]).output
    timing = json.loads(output.splitlines()[-1])
    if timing["images"] != count:
        raise SystemExit(f"{contender.title} gave {timing['images']} images, not {count}")
    return Epoch(count / timing["seconds"], timing["first_batch"], link.requests, link.downloaded)


def fastest(contenders: Sequence[Contender], loader: str) -> Contender:
    candidates = [each for each in contenders if each.loader == loader]
    return max(candidates, key=lambda each: each.epochs[0].rate)


def report(contenders: Sequence[Contender]) -> None:
    print("| Loader | Images/s | First batch, s | Requests | MB downloaded |")
    print("|---" * 5 + "|")
    for each in contenders:
        rates = measure.median_and_range([epoch.rate for epoch in each.epochs], digits=0)
        traffic = f"{each.median('requests'):,.0f} | {each.median('downloaded') / 1e6:,.0f}"
        print(f"| {each.title} | {rates} | {each.median('first_batch'):.2f} | {traffic} |")
    local, ours, *_ = contenders
    for loader, title in PEERS.items():
        if any(each.loader == loader for each in contenders):
            ratio = ours.median("rate") / fastest(contenders, loader).median("rate")
            measure.print_target(f"At least 2 times as fast as {title}", ratio, ratio >= 2)
    share = ours.median("rate") / local.median("rate")
    measure.print_target("At least 0.8 times our local rate", share, share >= 0.8)
    wait = ours.median("first_batch")
    measure.print_target("The first batch within 2 s", wait, wait <= 2)
    request_size = ours.size / 1e6 / ours.median("requests")
    measure.print_target("At least 2 MB for each request", request_size, request_size >= 2)
    multiple = ours.median("downloaded") / ours.size
    measure.print_target("At most 1.2 times the dataset downloaded", multiple, multiple <= 1.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    parser.add_argument("--peer-python", help="the interpreter that `make peers` made")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-shard-mb", type=int, nargs="+", default=[16])
    parser.add_argument("--count", type=int, default=6000, help="of images")
    parser.add_argument("--delay", type=float, default=0.03, help="of each request, in seconds")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory() as scratch,
        seaweed.serve(f"{scratch}/server") as server,
        slow_link.to_port(urllib.parse.urlsplit(server.url).port or 0, options.delay) as link,
    ):
        os.environ["AWS_ENDPOINT_URL"] = server.url
        contenders = running = list(prepare(options, pathlib.Path(scratch)))
        os.environ.update(AWS_ENDPOINT_URL=link.url, S3_ENDPOINT_URL=link.url)
        for _ in range(options.rounds):
            for each in running:
                each.epochs.append(run_epoch(each, link, options.count))
                print(f"{each.title}: {each.epochs[-1].rate:,.0f} images/s", file=sys.stderr)
            running = [
                each
                for each in contenders
                if each.loader == "ours" or each is fastest(contenders, each.loader)
            ]
    report(contenders)


if __name__ == "__main__":
    main()
