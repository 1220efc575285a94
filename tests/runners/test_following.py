"""Following a Dataflow job, on a mock that runs nothing."""

import pytest

from shardwright import BuildError
from shardwright.runners import dataflow
from shardwright.runners.runner import Runner
from tests.support.cloud.dataflow import Dataflow, Job
from tests.support.cloud.fixtures import in_background

RECORD = b"--runner DataflowRunner --project my-project --region europe-west4 job-1"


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
