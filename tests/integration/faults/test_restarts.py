"""A runner such as Flink starts the whole graph again if it loses a worker, even in the commit."""

import itertools
import re

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright import storage
from shardwright.builders.table import Table
from shardwright.storage import lease
from shardwright.storage.gcs import GcsStorage
from shardwright.writer.committer import DatasetCommitter
from tests.support import samples
from tests.support.cloud.cluster import FLAGS


class KilledError(Exception):
    pass


class Restarting(beam.runners.PipelineRunner):
    """Kills the worker at the first write of the commit for which `is_fatal` holds, or after it.

    A dead worker writes nothing more, so it neither reports a failure nor releases a lock.
    """

    def __init__(self, monkeypatch, is_fatal, has_launcher):
        self.monkeypatch, self.is_fatal, self.has_launcher = monkeypatch, is_fatal, has_launcher
        self.is_committing = self.is_dead = False

    def run_pipeline(self, pipeline, options):
        commit = DatasetCommitter.commit

        def committing(*arguments):
            self.is_committing = True
            commit(*arguments)

        with self.monkeypatch.context() as patch:
            patch.setattr(DatasetCommitter, "commit", committing)
            for name in ("upload", "copy", "remove"):
                patch.setattr(GcsStorage, name, self.mortal(name))
            try:
                FnApiRunner().run_pipeline(pipeline, options)
            except Exception:
                if not self.is_dead:
                    raise
        with self.monkeypatch.context() as patch:
            patch.setattr(lease, "_STALE_SECONDS", 0.1)
            return FnApiRunner().run_pipeline(pipeline, options)

    def mortal(self, name):
        request = getattr(GcsStorage, name)

        def wrapped(files, path, *arguments, **options):
            if self.is_committing and not (self.has_launcher and path.endswith("/lock")):
                self.is_dead = self.is_dead or self.is_fatal(f"{name} {path}")
                if self.is_dead:
                    raise KilledError
            return request(files, path, *arguments, **options)

        return wrapped

    def default_environment(self, options):
        return FnApiRunner().default_environment(options)


def write_dataset(gcs, out, numbers, runner, **options):
    with beam.Pipeline(runner or FnApiRunner()) as root:
        pairs = root | beam.Create([(n, {"n": n}) for n in numbers])
        pairs | shardwright.WriteDataset(out, "d", {"n": np.int64}, num_shards=2, **options)


def build_table(gcs, out, numbers, runner, **options):
    gcs.put("in/rows.csv", "".join(["n\n", *(f"{n}\n" for n in numbers)]).encode())
    if runner:
        options |= {"beam_runner": runner, "beam_options": FLAGS}
    samples.build("gs://bucket/in", out, builder=Table, num_shards=2, **options)


def shuffle_table(*arguments, **options):
    build_table(*arguments, shuffle=True, **options)


def is_killed_and_recovers(write, mode, is_fatal, gcs, monkeypatch, name="out"):
    def result(out, runner):
        if mode:
            write(gcs, out, range(4), None)
        write(gcs, out, range(3, 9), runner, **({mode: True} if mode else {}))
        return gcs.contents(out)

    expected = gcs.contents("expected") or result("gs://bucket/expected", None)
    runner = Restarting(monkeypatch, is_fatal, has_launcher=write is not write_dataset)
    assert result(f"gs://bucket/{name}", runner) == expected
    return runner.is_dead


@pytest.mark.parametrize(
    ("write", "mode", "fatal"),
    [
        (write_dataset, "update", "copy .*00001-of"),
        pytest.param(write_dataset, "overwrite", "remove .*/receipts/", marks=pytest.mark.slow),
        pytest.param(build_table, "overwrite", "copy .*00001-of", marks=pytest.mark.slow),
        (shuffle_table, None, None),
    ],
)
def test_a_restarted_job_gives_the_same_dataset(write, mode, fatal, gcs, monkeypatch):
    def is_fatal(request):
        return bool(fatal and re.match(fatal, request))

    assert is_killed_and_recovers(write, mode, is_fatal, gcs, monkeypatch) == bool(fatal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "mode"),
    [
        (write_dataset, None),
        (write_dataset, "update"),
        (build_table, "update"),
        (shuffle_table, "overwrite"),
    ],
)
def test_it_does_wherever_the_commit_was_killed(write, mode, gcs, monkeypatch):
    """It kills the commit at every fourth of its writes."""
    monkeypatch.setenv("SHARDWRIGHT_GCS_REQUESTS", "1")
    for turn in itertools.count(step=4):
        is_fatal = itertools.chain([False] * turn, [True])
        if not is_killed_and_recovers(
            write, mode, lambda _, it=is_fatal: next(it), gcs, monkeypatch, f"out{turn}"
        ):
            break
    assert turn > 5


def test_a_restarted_overwrite_does_not_take_the_old_labels_for_its_own(gcs, monkeypatch):
    for number, name in enumerate(["a/0.jpg", "a/1.jpg", "b/2.jpg"]):
        gcs.put(f"in/{name}", samples.jpeg(number))
    samples.build("gs://bucket/in", "gs://bucket/out")
    storage.get_filesystem("gs://bucket").remove("gs://bucket/in/a/1.jpg")
    gcs.put("in/b/1.jpg", samples.jpeg(1))
    runner = Restarting(monkeypatch, lambda request: "dataset/manifest.json" in request, True)
    options = {"overwrite": True, "beam_runner": runner, "beam_options": FLAGS}
    result = samples.build("gs://bucket/in", "gs://bucket/out", **options)
    assert runner.is_dead
    assert sorted(each["label"] for each in samples.examples(result)) == [0, 1, 1]
