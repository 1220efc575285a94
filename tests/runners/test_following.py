"""Following a Dataflow job, on a mock that runs nothing."""

import apache_beam as beam
import pytest

from shardwright import BuildError
from shardwright.runners import dataflow
from shardwright.runners.runner import Runner
from tests.support.cloud.dataflow import Dataflow, Job
from tests.support.cloud.fixtures import in_background
from tests.support.cloud.flags import IMAGE

RECORD = b"--runner DataflowRunner --project my-project --region europe-west4 job-1"
NO_ADDRESSES = "Cannot grow. QUOTA_EXCEEDED: Quota 'IN_USE_ADDRESSES' exceeded. Limit: 4.0 ({})"
NO_CPUS = "Project my-project has insufficient quota(s) to execute this workflow: 24/8 CPUs."
FIXES = [
    *("--num_workers", "--machine_type", "--no_use_public_ips", "--disk_size_gb"),
    "https://console.cloud.google.com/iam-admin/quotas?project=my-project",
]


@pytest.fixture
def service(gcs, monkeypatch):
    monkeypatch.setattr(dataflow, "_FIRST_POLL_SECONDS", 0.01)
    gcs.put("record", RECORD)
    with in_background(Dataflow(gcs, None, None)) as server:
        yield server


def rejoin(service):
    Runner(service.flags).wait_for_earlier_job("gs://bucket/record")


def test_passing_refusals_are_retried_and_others_are_not(service, gcs):
    service.jobs.append(Job({}, 0, "JOB_STATE_DONE"))
    service.refusals += [429, 502, 403]
    with pytest.raises(BuildError, match="Cannot follow the Dataflow job job-1: 403"):
        rejoin(service)
    assert "record" in gcs.objects
    rejoin(service)
    assert not gcs.objects


def test_a_forgotten_job_is_noticed_at_the_first_request(service, gcs):
    service.refusals += [404, 404]
    rejoin(service)
    assert (service.refusals, gcs.objects) == ([404], {})


def test_a_job_that_fails_for_quota_names_the_fixes(service, capsys):
    service.scripted_errors = [NO_CPUS, "Workflow failed."]
    with pytest.raises(BuildError) as raised:
        Runner([*service.flags, IMAGE]).run("Start" >> beam.Impulse(), 80_000, "large")
    cause, advice = str(raised.value).splitlines()
    assert cause == f"The Dataflow job ended as FAILED: {NO_CPUS}"
    assert all(fix in advice for fix in FIXES)
    assert "Workers: 3 of e2-standard-8." in capsys.readouterr().err
    pool = service.jobs[0].pool
    assert (pool["numWorkers"], pool["machineType"], pool["diskSizeGb"]) == (
        3,
        "e2-standard-8",
        200,
    )


def test_each_quota_that_holds_a_running_job_back_is_shown_once(service, monkeypatch):
    warnings = [
        NO_ADDRESSES.format("first"),
        "A hot key was detected.",
        NO_ADDRESSES.format("again"),
    ]
    job = Job({}, 0, warnings=warnings, errors=[NO_CPUS])
    service.jobs.append(job)
    told = []

    def tell(line):
        told.append(line)
        if NO_CPUS in line:
            job.state = "JOB_STATE_DONE"

    monkeypatch.setattr(dataflow.terminal, "tell", tell)
    rejoin(service)
    running, addresses, cpus, done = told[2:]
    assert (running, done) == ("Running", "Done")
    assert addresses.startswith(f"Dataflow warns: {warnings[0]}\n")
    assert all(fix in addresses and fix in cpus for fix in FIXES)


def test_another_services_quota_gets_no_advice_on_machines(service):
    service.scripted_errors = ["TooManyRequests: 429 Quota exceeded for a translation API"]
    with pytest.raises(BuildError, match=r"for a translation API$"):
        Runner([*service.flags, IMAGE]).run_nothing("small")


def test_a_refused_job_says_why(service):
    service.job_refusal = NO_CPUS
    with pytest.raises(BuildError) as raised:
        Runner([*service.flags, IMAGE]).run_nothing("refused")
    assert all(words in str(raised.value) for words in ["could not be submitted", NO_CPUS, *FIXES])
