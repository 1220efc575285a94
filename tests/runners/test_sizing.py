import pytest
from apache_beam.options.pipeline_options import PipelineOptions, WorkerOptions

from shardwright import UsageError, storage
from shardwright.runners import sizing
from shardwright.storage import read_rate


@pytest.mark.parametrize(
    ("flags", "tasks", "workers", "algorithm", "shares"),
    [
        ("", 1, 1, "NONE", "1"),
        ("", 100, 3, "NONE", "24"),
        ("", 80_000, 3, "NONE", "24"),
        ("--machine_type=n2-standard-4", 80_000, 6, "NONE", "24"),
        ("--machine_type=n2-standard-16", 80_000, 1, "NONE", "16"),
        ("--machine_type=n2-standard-64", 80_000, 1, "NONE", "64"),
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


@pytest.mark.parametrize(
    ("flags", "tasks", "machine", "disk"),
    [
        ("", 1, None, None),
        ("", 2, "e2-standard-2", 50),
        ("", 3, "e2-standard-4", 100),
        ("--no_use_public_ips", 80_000, "e2-standard-8", 200),
        ("--disk_size_gb=30", 100, "e2-standard-8", 30),
        ("--machine_type=n2-standard-4", 100, "n2-standard-4", None),
        ("--num_workers=5", 100, None, None),
        ("--max_num_workers=5", 100, None, None),
        ("--resource_hints=min_ram=64GB", 100, None, None),
        ("--min_cpu_platform=Skylake", 100, None, None),
        ("--worker_disk_type=hyperdisk-balanced", 100, None, None),
        ("--dataflow_service_options=enable_confidential_compute", 100, None, None),
        ("--experiments=no_use_multiple_sdk_containers", 100, None, None),
    ],
)
def test_the_machines_are_large_unless_the_user_chose(flags, tasks, machine, disk):
    options = PipelineOptions(flags.split()).view_as(WorkerOptions)
    sizing.set_default_workers(options, tasks)
    assert (options.machine_type, options.disk_size_gb) == (machine, disk)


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
