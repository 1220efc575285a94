"""A standalone Flink of two nodes that share no disk, with its source and output on SeaweedFS."""

import random
import re

import pytest

from tests.support import samples
from tests.support.cloud import flink_cluster
from tests.support.cloud.fixtures import in_background
from tests.support.cloud.flink_cluster import HEAD, NODES, S3_PORT
from tests.support.cloud.tripwire import Tripwire

pytestmark = pytest.mark.runners

FLINK = flink_cluster.runner_flags()
PHOTOS = "image_folder {}photos --num-shards 8"
ROWS = "table {}rows --shuffle --num-shards 8"


@pytest.fixture(scope="module")
def tripwire():
    with flink_cluster.network(), in_background(Tripwire(HEAD, (HEAD, S3_PORT))) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def cluster(tripwire, tmp_path_factory):
    with flink_cluster.Cluster(tmp_path_factory.mktemp("cluster"), tripwire.url) as cluster:
        cluster.start()
        samples.image_folder(cluster.home / "photos", train=40, test=8)
        generator = random.Random(0)
        rows = "".join(f"{n},{generator.randbytes(40).hex()}\n" for n in range(50_000))
        samples.write_files(cluster.home, {"rows/rows.csv": f"id,text\n{rows}".encode()})
        succeed(cluster, "weed filer.copy photos rows http://127.0.0.1:8888/buckets/data/")
        yield cluster


@pytest.fixture(autouse=True)
def whole_cluster(cluster, tripwire):
    cluster.wait_for_nodes()
    tripwire.requests.clear()


def succeed(cluster, commands):
    done = cluster.on_head(commands)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def built_locally(cluster, build, name):
    succeed(cluster, f"shardwright build {build.format('')} --data-dir {name} --no-throughput")
    return samples.contents(cluster.home / name)


def on_flink(build, name, flags=FLINK):
    place = f"{build.format('s3://data/')} --data-dir s3://data/{name}"
    return f"shardwright build {place} --no-throughput {flags}"


def kill_at(cluster, tripwire, request, after=0):
    """Kills the node that makes the request, and starts another in its place."""

    def replace(address):
        cluster.kill_node(address)
        cluster.start_node(address)

    tripwire.arm(request, replace, after)


def test_the_tutorial_gives_the_local_bytes(cluster):
    done = succeed(cluster, flink_cluster.BUILD)
    assert cluster.contents("datasets") == built_locally(cluster, "image_folder photos", "tutorial")
    assert "Writing 100%" in done.stderr


def test_both_nodes_write_shards(cluster, tripwire):
    succeed(cluster, on_flink(PHOTOS, "both"))
    writers = {node for node, line in tripwire.requests if re.search(r"PUT .*/receipts/", line)}
    assert writers == set(NODES)


@pytest.mark.parametrize(
    ("name", "build", "request_line", "after"),
    [
        ("planned", PHOTOS, r"PUT .*/1\.0\.0/[^/]*tfrecord-", 5),
        ("sort", ROWS, r"PUT .*/sorted/", 0),
        ("merge", ROWS, r"PUT .*/1\.0\.0/[^/]*tfrecord-", 3),
        ("commit", PHOTOS, r"PUT .*/1\.0\.0/manifest\.json", 0),
        ("sorted-commit", ROWS, r"PUT .*/1\.0\.0/manifest\.json", 0),
        ("after-commit", PHOTOS, r"PUT .*/stages/.*committed", 0),
    ],
    ids=["planned", "sort", "merge", "commit", "sorted-commit", "after-commit"],
)
def test_a_build_outlives_a_node(name, build, request_line, after, cluster, tripwire):
    kill_at(cluster, tripwire, request_line, after)
    shown = succeed(cluster, on_flink(build, name)).stderr
    assert not tripwire.is_armed
    assert ("Writing 100%" if build == PHOTOS else "Loading 100%") in shown
    if name in ("planned", "merge"):  # The launcher reports while it waits for the new node.
        assert re.search(r"Writing +[1-9]\d?%|Shards written: [1-7]", shown)
    assert cluster.contents(name) == built_locally(cluster, build, name)


def test_an_overwrite_outlives_a_node_that_is_replacing_the_old_shards(cluster, tripwire):
    succeed(cluster, on_flink(f"{PHOTOS} --short-side 32", "overwritten", flags=""))
    kill_at(cluster, tripwire, r"PUT .*/1\.0\.0/[^/]*tfrecord-", after=4)
    succeed(cluster, on_flink(f"{PHOTOS} --overwrite", "overwritten"))
    assert not tripwire.is_armed
    assert cluster.contents("overwritten") == built_locally(cluster, PHOTOS, "overwritten")


def test_without_retries_the_build_fails_and_a_rerun_continues(cluster, tripwire):
    command = on_flink(PHOTOS, "rerun", FLINK.replace("retries 3", "retries 0"))
    kill_at(cluster, tripwire, r"PUT .*/receipts/", after=8)
    failed = cluster.on_head(command)
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
    assert "again" in failed.stderr
    cluster.wait_for_nodes()
    assert re.search(r"reused: [1-9]", succeed(cluster, command).stdout)
    assert cluster.contents("rerun") == built_locally(cluster, PHOTOS, "rerun")


def test_the_launcher_names_a_bad_input(cluster):
    for name, data in {"a/1.jpg": samples.jpeg(), "b/cut.jpg": samples.jpeg()[:900]}.items():
        cluster.s3.put_object(Bucket="data", Key=f"bad/{name}", Body=data)
    failed = cluster.on_head(on_flink("image_folder {}bad", "never"))
    assert failed.returncode == 1
    assert "s3://data/bad/b/cut.jpg: " in failed.stderr
    assert "Traceback" not in failed.stderr
    assert not [name for name in cluster.contents("never") if name.endswith("manifest.json")]
