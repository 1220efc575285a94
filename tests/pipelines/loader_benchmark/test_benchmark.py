"""The machinery of `--loaders`, on loaders that the tests write."""

import contextlib
import csv
import dataclasses
import json
import os
import pathlib
import resource
import signal
import subprocess
import sys
import textwrap
import time
import types
from xml.etree import ElementTree

import psutil
import pytest

from shardwright.pipelines.loader_benchmark import benchmark, catalog, page_cache, process, reports
from shardwright.pipelines.loader_benchmark.inputs import Inputs
from shardwright.pipelines.loader_benchmark.results import BenchmarkConfig, LoaderResult
from tests.support import samples

CONFIG = BenchmarkConfig(batch_size=8, size=16, workers=1, time_limit=60)
SCRIPT = """
import os, pathlib, signal, subprocess, sys, time
import numpy as np
HERE = pathlib.Path(__file__).parent

def load(job):
    def epoch():
        labels = [int(pathlib.Path(file).parent.name) for file in job.files]
        side, step = job.size, job.batch_size
{fault}
        print("chatter")
        for start in range(0, len(labels), step):
            part = np.array(labels[start : start + step])
            yield np.zeros((len(part), side, side, 3), np.uint8), part
    return epoch
"""


@pytest.fixture(scope="module")
def inputs(pets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    return Inputs(samples.build(pets, folder).path, None, folder / "scratch")


@pytest.fixture
def make_result(inputs, tmp_path):
    def make(name, fault="", **changes):
        script = tmp_path / f"script{len(list(tmp_path.glob('*.py')))}.py"
        script.write_text(SCRIPT.format(fault=textwrap.indent(fault, " " * 8)))
        loader = catalog.Loader(name, name, script, "numpy", "folder", **changes)
        return LoaderResult(loader, inputs, "crop", epoch_count=2)

    return make


def compare(results, folder, config=CONFIG):
    before = set(psutil.Process().children())
    benchmark.run(results, config, folder / "logs")
    assert set(psutil.Process().children()) <= before
    data = reports.to_dict(results, config)
    reports.write(folder, reports.to_text(data), data)
    return {row["loader"]: row for row in data["loaders"]}


FAULTS = {
    "no-library": ("import no_such_library", "missing", "No module named 'no_such_library'"),
    "raises": ("raise ValueError('a <b> & c\\x1b')", "crashed", "ValueError: a <b> & c"),
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "crashed", "signal 9"),
    "exits": ("sys.exit('out of luck')", "crashed", "exit status 1. out of luck"),
    "short": ("labels.pop()", "wrong output", "59 examples, not 60"),
    "repeats": ("labels[0] = labels[-1]", "wrong output", "in each class"),
    "small": ("side = 8", "wrong output", "shape [8, 8, 3]"),
    "greedy": ("step = 60", "wrong output", "a batch had 60"),
    "late": (
        "assert not (HERE / 'second').exists(), 'worn out'\n"
        "(HERE / ('second' if (HERE / 'first').exists() else 'first')).touch()",
        "crashed",
        "worn out",
    ),
}


def test_each_failure_has_its_cause_and_no_rate_and_the_others_continue(make_result, tmp_path):
    results = [make_result(name, fault) for name, (fault, _, _) in FAULTS.items()]
    results += [make_result("no-python", python=str(tmp_path / "none")), make_result("=1+1,2")]
    rows = compare(results, tmp_path)
    text = (tmp_path / "report.txt").read_text()
    expected = {**FAULTS, "no-python": ("", "missing", "cannot run")}
    for name, (_, status, cause) in expected.items():
        assert (rows[name]["status"], cause in rows[name]["cause"]) == (status, True), rows[name]
        assert "examples_per_second" not in rows[name]
        assert f"\n{name}: {status}: " in text
    good = rows["=1+1,2"]
    assert (good["status"], good["examples"], good["epochs"]) == ("ok", 60, 2)
    assert json.loads((tmp_path / "report.json").read_text())["loaders"] == list(rows.values())
    with (tmp_path / "output.csv").open() as file:
        assert list(csv.reader(file)) == [
            *([f"{name}+crop", ""] for name in expected),
            ["'=1+1,2+crop", str(good["examples_per_second"]["median"])],
        ]
    drawn = ElementTree.parse(tmp_path / "chart.svg")
    assert r"crashed: ValueError: a <b> & c\x1b" in drawn.getroot().itertext()
    assert len(drawn.findall("{*}rect[@x]")) == 1


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048, reason="needs 2,048 files"
)
def test_a_loader_is_measured_while_over_1024_files_are_open(make_result, tmp_path):
    with contextlib.ExitStack() as files:
        for _ in range(1024):
            files.enter_context(open(os.devnull))
        assert compare([make_result("good")], tmp_path)["good"]["status"] == "ok"


def is_gone(pid):
    status = pathlib.Path(f"/proc/{pid}/status")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" in status.read_text()
    return True


def test_a_loader_that_hangs_is_stopped_and_leaves_nothing(make_result, tmp_path, monkeypatch):
    fault = (
        "import tempfile\n"
        "from multiprocessing.shared_memory import SharedMemory\n"
        "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "memory = SharedMemory(create=True, size=8)\n"
        "(HERE / 'made').write_text(f'{child.pid} /dev/shm/{memory.name} {tempfile.mkdtemp()}')\n"
        "(HERE / 'hangs').touch()\n"
        "time.sleep(600)"
    )

    def clock():
        """Stands still, except for one jump to the limit when the loader hangs."""
        return CONFIG.time_limit if (tmp_path / "hangs").exists() else 0

    stopped = types.SimpleNamespace(**{**vars(time), "monotonic": clock})
    monkeypatch.setattr(process, "time", stopped)
    rows = compare([make_result("hangs", fault), make_result("good")], tmp_path)
    assert (rows["hangs"]["status"], rows["good"]["status"]) == ("timed out", "ok")
    assert "an epoch took over 60 s" in rows["hangs"]["cause"]
    pid, *paths = (tmp_path / "made").read_text().split()
    assert is_gone(pid)
    assert not any(map(os.path.exists, paths))


def test_sigterm_leaves_no_loader_and_no_copy_of_the_dataset(inputs, tmp_path):
    stuck = "#!/bin/sh\necho $$ $TMPDIR > made\nread request\nkill -TERM $PPID\nexec sleep 600\n"
    samples.write_files(tmp_path, {"python": stuck.encode(), "tmp/other": b""})
    (tmp_path / "python").chmod(0o755)
    words = [samples.BIN / "shardwright", "throughput", inputs.dataset.path, "--seconds=0.01"]
    words += ["--loaders=dali", "--peer-python=./python"]
    done = subprocess.run(words, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path / "tmp")})
    assert done.returncode == -signal.SIGTERM
    pid, own = (tmp_path / "made").read_text().split()
    assert is_gone(pid)
    assert len(own) < 30  # Otherwise Ray's sockets would not fit in it.
    assert not os.path.exists(own)
    assert os.listdir(tmp_path / "tmp") == ["other"]


def test_loaders_take_turns_on_the_same_cores_while_the_others_are_paused(make_result, tmp_path):
    fault = (
        "import psutil\n"
        "(HERE / f'{job.loader}.pid').write_text(str(os.getpid()))\n"
        "others = [p for p in HERE.glob('*.pid') if p.stem != job.loader]\n"
        "while any(psutil.Process(int(p.read_text())).status() != 'stopped' for p in others):\n"
        "    time.sleep(0.01)  # A signal takes effect when its process next runs.\n"
        "assert len(os.sched_getaffinity(0)) == 1\n"
        "print(job.loader, end='', file=open(HERE / 'turns', 'a'))"
    )
    rows = compare([make_result("a", fault), make_result("b", fault)], tmp_path)
    assert [row["status"] for row in rows.values()] == ["ok", "ok"]
    assert (tmp_path / "turns").read_text() == "ab" + "ab" + "ba"


def test_memory_and_cpu_time_include_a_loaders_children(make_result, tmp_path):
    # The second child outlasts the epoch, since only the sample at its end is certain.
    fault = (
        "spins = 'import time\\nwhile time.process_time() < 0.3: pass'\n"
        "subprocess.run([sys.executable, '-c', spins], check=True)\n"
        "holds = 'held = b\"x\" * 100_000_000; print(flush=True); input()'\n"
        "pipes = {'stdin': subprocess.PIPE, 'stdout': subprocess.PIPE}\n"
        "load.child = subprocess.Popen([sys.executable, '-c', holds], **pipes)\n"
        "load.child.stdout.readline()"
    )
    busy = make_result("busy", fault)
    busy.epoch_count = 1
    rows = compare([busy, make_result("idle")], tmp_path)
    assert rows["idle"]["peak_memory_mb"]["most"] < 80 < rows["busy"]["peak_memory_mb"]["least"]
    assert rows["busy"]["cpu_ms_per_example"]["least"] * 60 > 250


def test_cold_and_warm_are_checked_and_told_apart(make_result, inputs, tmp_path):
    warm = make_result("one")
    results = [warm, dataclasses.replace(warm, cache="cold", epochs=[])]
    can_evict = page_cache.evict(inputs.get("folder").files) == 0
    benchmark.run(results, CONFIG, tmp_path)
    data = reports.to_dict(results, CONFIG)
    found = {row["label"]: row["cached_share"]["median"] for row in data["loaders"]}
    assert found == {"one+crop": 1, "one+crop+cold": 0 if can_evict else 1}
    assert ("not truly cold" in reports.to_text(data)) != can_evict
    assert [title.rpartition("; ")[2] for title in reports.groups(data)] == [
        "warm cache",
        "cold cache",
    ]


def test_interpreters_go_to_other_libraries_unless_a_loader_is_named():
    chosen = catalog.choose("ours-avro,tfds,ray,dali", "crop", ["dali=/d", "/a=b/python"])
    assert {loader.name: loader.python for loader in chosen} == {
        **dict.fromkeys(("ours-avro", "tfds"), sys.executable),
        **dict.fromkeys(("ray-images", "ray-tfrecord", "ray-parquet"), "/a=b/python"),
        "dali": "/d",
    }
