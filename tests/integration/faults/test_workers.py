"""A worker that raises, exits, dies or hangs; Ctrl-C; a full disk; and too many bad inputs."""

import json
import resource
import signal
import subprocess
import tempfile
import threading
import time
import types

import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.engine import lifecycle
from shardwright.pipelines import verify
from shardwright.runners import backend
from shardwright.runners.runner import Runner
from shardwright.util import concurrency
from shardwright.writer import crash_log
from shardwright.writer.source_job import SourceJob
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace
from tests.support import samples

BUILDER = """
import itertools, os, pathlib, signal, sys, threading, time, types
import numpy as np
import shardwright

class Moody(shardwright.Builder):
    FEATURES = {"n": np.int64}

    def items(self, root):
        return shardwright.find_files(root)

    @staticmethod
    def examples(item, files):
        text = files[0].read().decode()
        if text == "ctrl-c":
            time.sleep(1)  # Until the main thread sleeps.
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if text == "hang":  # From now on, each look at the clock finds that seconds have passed.
            from shardwright.util import concurrency
            clock = itertools.count(time.monotonic(), 5)
            concurrency.time = types.SimpleNamespace(monotonic=clock.__next__)
        if text in ("hang", "ctrl-c") or (text == "7" and os.path.exists("stall")):
            pathlib.Path("hanging").touch()
            time.sleep(3600)
        if text in ("exit", "die"):
            (sys.exit if text == "exit" else os._exit)(0 if text == "exit" else 9)
        yield {"n": int(text)}
"""


@pytest.fixture
def moody(tmp_path):
    def prepare(mood, *flags):
        files = {f"in/{n}.txt": b"%d" % n for n in range(12)} | {"in/7.txt": mood.encode()}
        samples.write_files(tmp_path, {**files, "moody.py": BUILDER.encode()})
        return [
            "build",
            "moody.py",
            "in",
            "--data-dir=out",
            "--num-shards=4",
            "--no-throughput",
            *flags,
        ]

    return prepare


PROCESSES = ["--direct_running_mode=multi_processing", "--workers=2"]
STUCK = ["--item-timeout=60", "--num-shards=1"]  # No other shard sees the quick clock.


@pytest.mark.parametrize(
    ("mood", "flags", "message"),
    [
        ("exit", ["--on-error=skip"], "in/7.txt: SystemExit"),
        ("hang", STUCK, "in/7.txt: a worker has been stuck on it for 60 s"),
        pytest.param(
            "hang",
            [*STUCK, *PROCESSES],
            "in/7.txt: a worker has been stuck",
            marks=pytest.mark.slow,
        ),
        ("die", PROCESSES, "A worker died while it was reading"),
    ],
    ids=["exit", "hang", "hang in a process", "death of a process"],
)
def test_the_input_at_fault_is_named_and_nothing_hangs(mood, flags, message, moody, tmp_path):
    error = samples.run("shardwright", *moody(mood, *flags), cwd=tmp_path, status=1).stderr
    assert message in error
    assert "in/7.txt" in error
    assert not (tmp_path / "out/moody/tfrecord/1.0.0").exists()


def test_a_worker_process_that_dies_before_any_input_fails_the_build(moody, tmp_path):
    arguments = moody("7", *PROCESSES)
    fatal = "FATAL = type('F', (), {'__reduce__': lambda _: (os._exit, (9,))})()\n"
    (tmp_path / "moody.py").write_text(BUILDER.replace("int(text)", "int(text) or FATAL") + fatal)
    done = samples.run("shardwright", *arguments, cwd=tmp_path, status=1)
    assert "A worker died" in done.stderr


def test_after_the_whole_process_has_died_the_next_run_says_where(moody, tmp_path):
    samples.run("shardwright", *moody("die", "--workers=1"), cwd=tmp_path, status=9)
    assert "while it was reading" in (
        error := samples.run("shardwright", *moody("7"), cwd=tmp_path).stderr
    )
    assert "in/7.txt" in error


def test_a_death_is_traced_when_the_dataset_is_on_gcs(moody, gcs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    arguments = moody("die", "--workers=1", "--data-dir=gs://bucket/out")
    samples.run("shardwright", *arguments, cwd=tmp_path, status=9)
    monkeypatch.setattr("shardwright.storage.lease._STALE_SECONDS", 0)
    (earlier,) = Workspace("gs://bucket/out/moody/tfrecord/1.0.0").earlier_runs()
    with pytest.raises(BuildError, match=r"died while it was reading \S+in/7\.txt$"):
        crash_log.check_workers(earlier)
    with lifecycle._locked(Workspace(earlier.target), Runner()):
        assert "in/7.txt" in capsys.readouterr().err
    assert not list(tmp_path.glob("shardwright-crash-logs-*"))


def test_time_spent_suspended_is_not_time_spent_stuck(monkeypatch):
    clock = iter([0, 1, 3601])
    with monkeypatch.context() as patch:
        patch.setattr(concurrency, "time", types.SimpleNamespace(monotonic=clock.__next__))
        stopwatch = concurrency.Stopwatch()
        assert [stopwatch.seconds(), stopwatch.seconds()] == [1, 6]


def test_only_the_death_of_this_jobs_worker_process_counts(monkeypatch):
    living = ["an earlier job's"]
    monkeypatch.setattr(backend, "_live_workers", lambda: living)
    monkeypatch.setattr(backend, "_GRACE_SECONDS", -1)
    look = backend.watcher()
    living.append("ours")
    look()
    living.remove("an earlier job's")
    look()
    living.clear()
    with pytest.raises(BuildError, match="A worker died"):
        look()


def heed_ctrl_c():
    """A shell's background job, as pytest may be, hands down a SIGINT that is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("sent", "status"),
    [pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow), (signal.SIGINT, 130)],
)
def test_a_build_stopped_at_a_stuck_item_resumes_to_the_same_bytes(sent, status, moody, tmp_path):
    arguments, target = moody("7", "--workers=2"), tmp_path / "out/moody/tfrecord/1.0.0"
    (tmp_path / "stall").touch()
    command = [samples.BIN / "shardwright", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed_ctrl_c) as process:
        try:
            while not (
                (tmp_path / "hanging").exists() and Workspace(str(target)).names("receipts")
            ):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(sent)
            assert process.wait(300) == status
        finally:
            process.kill()
    with pytest.raises(shardwright.DatasetError, match="no finished dataset"):
        shardwright.open(target)
    (tmp_path / "stall").unlink()
    report = json.loads(samples.run("shardwright", *arguments, "--json", cwd=tmp_path).stdout)
    assert 0 < report["shards_reused"] < 4
    samples.run("shardwright", *arguments, "--data-dir=clean", cwd=tmp_path)
    assert samples.contents(tmp_path / "out") == samples.contents(tmp_path / "clean")


def test_ctrl_c_is_heeded_when_the_kernel_hands_it_to_a_worker_thread(moody, tmp_path):
    options = {"cwd": tmp_path, "status": 130, "preexec_fn": heed_ctrl_c}
    assert "Interrupted" in samples.run("shardwright", *moody("ctrl-c"), **options).stderr


def test_a_full_disk_is_never_skipped_and_leaves_the_old_dataset_whole(pets, tmp_path):
    path = samples.build(pets, tmp_path, num_shards=9).path
    before = samples.contents(path)
    flags = ["--data-dir", tmp_path, "--overwrite", "--on-error=skip"]
    done = samples.run(
        *("shardwright", "build", "image_folder", pets, *flags),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert "File too large" in done.stderr
    assert samples.contents(path) == before


def test_a_bundle_that_runs_twice_at_once_gives_the_same_dataset(pets, tmp_path, monkeypatch):
    samples.build(pets, tmp_path / "clean", num_shards=3)
    once, write = Worker.run, SourceJob.write
    meetings = {}

    def twice(worker, task):
        meetings[task.name] = threading.Barrier(2, timeout=300)
        return list(concurrency.ordered_map(lambda _: once(worker, task), "ab", 2))[1]

    def together(job, task, *rest):
        meetings[task.name].wait()
        return write(job, task, *rest)

    monkeypatch.setattr(Worker, "run", twice)
    monkeypatch.setattr(SourceJob, "write", together)
    samples.build(pets, tmp_path / "out", num_shards=3)
    assert samples.contents(tmp_path / "out") == samples.contents(tmp_path / "clean")


def test_skipping_fails_past_a_share_and_lists_everything(tmp_path):
    files = {f"a/{n}.jpg": b"" if n < 12 else samples.jpeg(n) for n in range(20)}
    source = samples.write_files(tmp_path / "in", files)
    with pytest.raises(BuildError, match=r"12 inputs are bad, which is 60.0%.* allows 50.0%"):
        samples.build(source, tmp_path, on_error="skip", max_skipped="50%")
    listed = (tmp_path / "image_folder/tfrecord/1.0.0.unfinished/run/skipped.json").read_text()
    result = samples.build(source, tmp_path, on_error="skip", max_skipped=0.6)
    assert (result.shards_reused, json.loads(listed)) == (1, result.to_dict()["skipped"])
    with pytest.raises(BuildError, match="allows 10"):
        samples.build(source, tmp_path, on_error="skip", max_skipped=0.1)
    with pytest.raises(UsageError, match="a share"):
        samples.build(source, tmp_path, on_error="skip", max_skipped=5)


def test_repair_finds_renumbered_shards_and_refuses_changed_sources(tmp_path):
    files = {f"a/{n}.jpg": samples.jpeg(n) if n % 2 else b"" for n in range(6)}
    source, options = (
        samples.write_files(tmp_path / "in", files),
        {"on_error": "skip", "num_shards": 6},
    )
    path = samples.build(source, tmp_path, **options).path
    whole = samples.contents(path)
    samples.shard_paths(path)[1].unlink()
    samples.write_files(tmp_path / path, {"dataset_info.json": b"{"})
    report = json.loads(
        samples.run("shardwright", "verify", path, "--beam", "--json", status=1).stdout
    )
    assert report["problems"] == verify.run(path).problems
    assert len(report["problems"]) == 2
    flags = ["--data-dir", tmp_path, "--on-error=skip", "--num-shards=6", "--no-throughput"]
    samples.run("shardwright", "build", "image_folder", source, *flags, "--repair")
    assert samples.contents(path) == whole

    for shard in samples.shard_paths(path):
        shard.unlink()
    (source / "a/1.jpg").write_bytes(
        files["a/1.jpg"].replace(b"JFIF\0\1\1\0\0\1", b"JFIF\0\1\1\0\0\2")
    )
    with pytest.raises(BuildError, match="content has since changed"):
        samples.build(source, tmp_path, repair=True, **options)
    with pytest.raises(BuildError, match="other settings"):
        samples.build(source, tmp_path, repair=True, num_shards=2, on_error="skip")
