import pytest
from apache_beam.options.pipeline_options import PipelineOptions, WorkerOptions

from shardwright import UsageError, storage
from shardwright.runners import sizing
from shardwright.storage import read_rate


@pytest.mark.parametrize(
    ("flags", "tasks", "workers", "algorithm", "shares"),
    [
        ("", 1, 1, "NONE", "1"),
        ("", 100, 20, "NONE", "20"),
        ("", 80_000, 100, "NONE", "100"),
        ("--machine_type=n2-standard-4", 80_000, 25, "NONE", "100"),
        ("--machine_type=custom-8-30720", 3, 1, "NONE", "8"),
        ("--max_num_workers=10", 100, 10, None, "10"),
        ("--num_workers=500", 100, 500, None, "500"),
        ("--autoscaling_algorithm=THROUGHPUT_BASED", 100, None, "THROUGHPUT_BASED", None),
        ("--machine_type=a2-highgpu-1g", 100, None, None, None),
        ("--dataflow_service_options=enable_prime", 100, None, None, None),
        ("--flexrs_goal=COST_OPTIMIZED", 100, None, None, None),
    ],
)
def test_a_job_is_sized_by_its_plan_unless_the_user_chose(flags, tasks, workers, algorithm, shares):
    options = PipelineOptions(flags.split()).view_as(WorkerOptions)
    sizing.set_default_workers(options, tasks)
    assert (options.num_workers, options.autoscaling_algorithm) == (workers, algorithm)
    assert sizing.worker_variables(options).get(read_rate.SHARES) == shares


@pytest.mark.parametrize(("given", "rates"), [("", [500]), ("20000", [2000]), ("0", [])])
def test_workers_share_the_read_rate_which_the_user_may_change(given, rates, monkeypatch):
    monkeypatch.setenv(read_rate.VARIABLE, given)
    variables = sizing.worker_variables(PipelineOptions(["--num_workers=10"]))
    monkeypatch.delenv(read_rate.VARIABLE)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = []
    monkeypatch.setattr(read_rate.Ramp, "delay", lambda self, now: found.append(self._rate) or 0)
    read_rate.wait_for_turn()
    assert found == rates


def test_a_read_rate_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv(read_rate.VARIABLE, "fast")
    with pytest.raises(UsageError, match="SHARDWRIGHT_READ_RATE must be a number"):
        sizing.worker_variables(PipelineOptions([]))


def test_the_read_rate_doubles_every_20_minutes():
    ramp, now, each_minute = read_rate.Ramp(5, now=0), 0, [0] * 41
    while (now := now + ramp.delay(now)) < 41 * 60:
        each_minute[int(now // 60)] += 1
    assert each_minute[::20] == pytest.approx([300, 600, 1200], rel=0.03)


def test_every_read_waits_for_its_turn(bucket, monkeypatch):
    turns = []
    monkeypatch.setattr(read_rate.Ramp, "delay", lambda self, now: turns.append(now) or 0)
    monkeypatch.setenv(read_rate.VARIABLE, "1")
    bucket.put("a", b"x")
    assert storage.get_filesystem(bucket.root).open(f"{bucket.root}/a").read(0, 1) == b"x"
    assert len(turns) == 2
