"""End to end: GCS emulator, mock Dataflow, and two workers that hold only a wheel."""

import json
import os
import random
import re
import subprocess
import threading
import time

import pytest

import shardwright
from shardwright import BuildError, FileRange, Item, Listing
from shardwright.builders.image_folder import ImageFolder, ImageFolderSource
from shardwright.formats import manifest
from shardwright.pipelines.cli import flex, main
from shardwright.runners import dataflow as following
from shardwright.storage import lease
from shardwright.writer.job import Proof
from shardwright.writer.worker import run_commit
from shardwright.writer.workspace import Workspace
from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud.flags import IMAGE, OUT
from tests.support.cloud.workers import REPOSITORY
from tests.support.samples import contents, run


@pytest.fixture
def source(gcs, pets):
    return gcs.put_folder(pets, "in")


@pytest.fixture
def local(pets, tmp_path):
    samples.build(pets, tmp_path / "local", num_shards=4)
    return contents(tmp_path / "local")


def test_a_custom_builder_with_no_image_gives_the_local_bytes(
    dataflow, gcs, source, pets, wheel_python, tmp_path
):
    gcs.requester_pays = "/o/in/"  # Only the launcher's environment names the project that pays.
    paying = {**os.environ, "SHARDWRIGHT_GCS_BILLING_PROJECT": "payer"}
    builder = user_builders.write(tmp_path, "package", user_builders.SAME_ANYWHERE)
    common = ["--num-shards=4", "--json"]
    run("shardwright", "build", builder, pets, "--data-dir", tmp_path / "local", *common)
    launcher = wheel_python.with_name("shardwright")
    remote = [source, "--data-dir", OUT, *common, *dataflow.flags]
    done = run(launcher, "build", builder, *remote, env=paying)

    assert gcs.contents(OUT) == contents(tmp_path / "local")
    shards = [name for name in gcs.uploaded if re.search(r"1\.0\.0/mine-", name)]
    assert len(shards) == len(set(shards)) == 8
    assert not [line for line in gcs.log if re.search("rewriteTo|copyTo", line)]

    build, _ = dataflow.jobs
    scaling = build.pool["autoscalingSettings"]["algorithm"]
    assert (build.pool["numWorkers"], build.pool["machineType"]) == (1, "e2-standard-8")
    assert scaling in ("AUTOSCALING_ALGORITHM_NONE", 1)
    assert re.fullmatch(r"shardwright-mine-\d{8}-\d{6}", build.request["name"])
    assert any(each["name"].startswith("shardwright-") for each in build.pool["packages"])
    link = "https://console.cloud.google.com/dataflow/jobs/europe-west4/job-1?project=my-project"
    assert link in done.stderr
    assert re.search(r"Done, bytes [\d,]+, examples 72, shards 8", done.stderr)

    rates = json.loads(done.stdout)["throughput"]
    assert (rates["shards"], rates["stages"]["parse"]["examples"]) == (8, 72)
    assert len({each["worker"].split(":")[1] for each in rates["per_worker"]}) == 2
    assert len(rates["slowest_shards"]) == 5
    assert not [name for name in gcs.objects if ".shardwright-" in name]


@pytest.mark.slow
def test_tfds_build_launches_with_an_image_and_every_option(dataflow_over_grpc, gcs, source, local):
    dataflow = dataflow_over_grpc
    flags = [
        *(*dataflow.flags, IMAGE, "--no_use_public_ips", "--max_num_workers=7"),
        "--service_account_email=builder@my-project.iam.gserviceaccount.com",
        "--subnetwork=regions/europe-west4/subnetworks/private",
        *("--experiments=one", "--dataflow_service_options=two", "--labels=team=data"),
    ]
    options = "--beam_pipeline_options=" + ",".join(flag[2:] for flag in flags)
    where = ["--manual_dir", source, "--data_dir", OUT, "--num_shards=4"]
    run("tfds", "build", "builders/image_folder", *where, options, cwd=REPOSITORY)
    assert gcs.contents(OUT) == local
    (job,) = dataflow.jobs
    environment = job.request["environment"]
    assert job.pool["sdkHarnessContainerImages"][0]["containerImage"] == IMAGE.partition("=")[2]
    assert not [each for each in job.pool["packages"] if each["name"].endswith(".whl")]
    assert job.pool["subnetwork"].endswith("/private")
    assert job.pool["autoscalingSettings"]["maxNumWorkers"] == 7
    assert environment["serviceAccountEmail"].startswith("builder@")
    assert "one" in environment["experiments"]
    assert "two" in environment["serviceOptions"]
    assert (job.request["labels"], job.options["use_public_ips"]) == ({"team": "data"}, False)


@pytest.mark.slow
def test_a_launcher_that_was_cut_off_rejoins_its_job(dataflow, gcs, source, local, monkeypatch):
    monkeypatch.setattr(lease, "_STALE_SECONDS", 0.5)
    flags = [*dataflow.flags, IMAGE]
    dataflow.may_start.clear()
    command = ["build", "image_folder", source, "--data-dir", OUT, "--num-shards=4", *flags]
    with subprocess.Popen([samples.BIN / "shardwright", *command]) as launcher:
        while not any(name.endswith("dataflow-job") for name in gcs.uploaded):
            assert launcher.poll() is None
            time.sleep(0.05)
        launcher.kill()
    gcs.outdate_locks()
    with pytest.raises(BuildError, match="job-1 was started on this dataset"):
        samples.build(source, OUT, num_shards=4)
    dataflow.may_start.set()
    result = samples.build(source, OUT, num_shards=4, beam_options=flags)
    assert (result.shards_written, result.shards_reused, len(dataflow.jobs)) == (0, 8, 1)
    assert gcs.contents(OUT) == local


@pytest.mark.slow
def test_a_failed_job_reports_the_file_that_failed_it(dataflow, gcs, source):
    gcs.put("in/train/cat/7.jpg", b"<html>")
    arguments = ["build", "image_folder", source, "--data-dir", OUT, *dataflow.flags, IMAGE]
    error = run("shardwright", *arguments, status=1).stderr
    assert "error: gs://bucket/in/train/cat/7.jpg: a web page" in error
    assert "Traceback" not in error
    assert not [name for name in gcs.contents(OUT) if name.endswith(".json") and ".0/" in name]


def test_a_job_that_dies_outside_our_code_reports_its_first_cause(dataflow, source):
    dataflow.late_message_requests = 2
    dataflow.scripted_errors = [
        "A work item was attempted 4 times without success.",
        'Traceback (most recent call last):\n  File "a.py"\n    x\nMemoryError: out of it\n\n'
        "During handling of the above exception, another exception occurred: ...",
        "Workflow failed.",
    ]
    with pytest.raises(
        BuildError, match=r"^The Dataflow job ended as FAILED: MemoryError: out of it$"
    ):
        samples.build(source, OUT, beam_options=[*dataflow.flags, IMAGE])


@pytest.mark.parametrize("flag", ["--dry-run", "--dry_run=True"])
def test_a_dry_run_submits_and_writes_nothing(flag, dataflow, gcs, source, capsys):
    before = set(gcs.objects)
    assert (
        main(["build", "image_folder", source, "--data-dir", OUT, "--json", flag, *dataflow.flags])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["committed"], report["splits"]["train"]["examples"]) == (False, 60)
    assert (dataflow.jobs, set(gcs.objects)) == ([], before)


def test_the_flex_launcher_writes_a_template_whose_job_commits(dataflow, gcs, source, local):
    given = {
        "source": source,
        "data_dir": OUT,
        "sdk_container_image": IMAGE.partition("=")[2],
        "builder": "shardwright.builders.image_folder",
        "build_options": "--num-shards 4",
    }
    metadata = json.loads((REPOSITORY / "docker/metadata.json").read_text())
    assert [parameter["name"] for parameter in metadata["parameters"]] == list(given)
    flags = [f"--{name}={value}" for name, value in given.items()]
    template = "--template_location=gs://bucket/templates/job"
    run(
        "python",
        REPOSITORY / "docker/flex_launcher.py",
        *flags,
        template,
        "--new=1",
        *dataflow.flags,
    )
    assert not dataflow.jobs
    assert all(".unfinished/" in name for name in gcs.contents(OUT))

    dataflow.run_template(gcs.contents("templates")["job"])
    assert gcs.contents(OUT) == local
    target = f"{OUT}/image_folder/tfrecord/1.0.0"
    proof = Proof(manifest.FILE_NAME, manifest.load(target).plan_digest)
    run_commit(None, proof, Workspace(target), on_cluster=True)  # A retry.
    assert gcs.contents(OUT) == local


@pytest.mark.slow
def test_a_flex_launch_leaves_a_slow_plan_to_its_job(dataflow, gcs, pets, tmp_path):
    files = {**contents(pets), "README": random.Random(0).randbytes(1 << 20)}
    samples.archive(tmp_path / "in/pets.tar", files)
    samples.build(tmp_path / "in", tmp_path / "local")
    command = ["build", "image_folder", gcs.put_folder(tmp_path / "in", "in"), "--data-dir", OUT]
    flags = ["--template_location=gs://bucket/templates/job", "--job_name=mine", IMAGE]
    assert flex.launch(command, [*flags, *dataflow.flags]) == 0
    assert not dataflow.jobs
    assert not [line for line in gcs.log if "/download" in line and "pets.tar" in line]

    dataflow.run_template(gcs.contents("templates")["job"])
    assert gcs.contents(OUT) == contents(tmp_path / "local")
    scan, build = dataflow.jobs
    assert scan.request["name"].startswith("shardwright-scan-image-folder")
    assert (scan.counters, build.counters["examples"]) == ({"tasks": 1}, 72)


def test_a_flex_launch_gives_up_a_long_listing(dataflow, gcs, source, monkeypatch):
    monkeypatch.setattr(flex, "MAX_SECONDS", 0.01)
    monkeypatch.setattr(flex.cli, "main", lambda _: threading.Event().wait(60))
    flags = ["--template_location=gs://bucket/templates/job", IMAGE, *dataflow.flags]
    assert flex.launch(["build", "image_folder", source, "--data-dir", OUT], flags) == 0
    (graph,) = [data for name, data in gcs.contents("temp").items() if name.endswith("pipeline.pb")]
    assert b"LaunchBuild" in graph


@pytest.mark.slow
def test_the_job_request_is_small_for_a_million_files(dataflow, gcs, source):
    class Million(ImageFolderSource):
        def list(self):
            names = (f"class{n % 1000}/{n}.jpg" for n in range(1_000_000))
            items = [Item("train", name, (FileRange(name, 100_000),)) for name in names]
            return Listing(items, ["a"])

    class Large(ImageFolder, skip_registration=True):
        def source(self, root):
            return Million(root)

    dataflow.scripted_errors = ["Not run."]
    with pytest.raises(shardwright.BuildError, match="Not run"):
        samples.build(source, OUT, Large, beam_options=[*dataflow.flags, IMAGE])
    graph = next(
        data for name, data in gcs.contents("temp").items() if name.endswith("pipeline.pb")
    )
    assert dataflow.jobs[0].request_size + len(graph) < 100_000


@pytest.mark.parametrize("name", ["a", "image_folder", "x_" * 40])
def test_the_default_job_name_is_valid(name):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", following.job_name(name))
