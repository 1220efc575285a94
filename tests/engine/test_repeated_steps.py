"""Steps that a runner repeats, pipelines that race, and a pipeline that runs somewhere else."""

import concurrent.futures
import dataclasses
import itertools
import threading

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardwright
from shardwright import BuildError, ReadDataset, UsageError, WriteDataset
from shardwright.builders.table import Table
from shardwright.engine import lifecycle, transforms
from shardwright.writer import committer
from shardwright.writer.keyed import merging
from shardwright.writer.keyed.runs import KeyedRecords, RunWriter
from shardwright.writer.workspace import Workspace
from tests.support import samples


class Cluster(FnApiRunner):
    """Has a name that WriteDataset does not know, so it gets the graph that Dataflow gets."""


def write(folder, numbers, runner=FnApiRunner, **options):
    with beam.Pipeline(runner()) as root:
        pairs = root | beam.Create([(n, {"n": n}) for n in numbers])
        pairs | WriteDataset(folder, "d", {"n": np.int64}, **options)


def stored(folder):
    return sorted(example["n"] for example in shardwright.open(f"{folder}/d/tfrecord/1.0.0"))


def with_another_record(batch):
    records = batch.records.take([1, *range(1, len(batch.keys))])
    return KeyedRecords.of(batch.keys, batch.names, records, batch.fingerprints)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda batch: batch.take(range(1, len(batch.keys))), "8"),
        (lambda batch: batch.take([0, *range(len(batch.keys))]), "10"),
        (with_another_record, "others"),
    ],
)
def test_a_shuffle_that_changes_the_records_stops_the_write(change, found, tmp_path, monkeypatch):
    write(tmp_path, [100])
    by_group = KeyedRecords.by_group
    monkeypatch.setattr(KeyedRecords, "by_group", lambda batch, g: by_group(change(batch), g))
    with pytest.raises(BuildError, match=f"gave 9 examples, but {found} were sorted"):
        write(tmp_path, range(9), Cluster, update=True, ignore_duplicates=True)
    assert stored(tmp_path) == [100]


def test_so_does_a_lost_row_of_a_shuffled_table(tmp_path, monkeypatch):
    samples.write_files(tmp_path / "in", {"rows.csv": b"n\n1\n2\n3\n"})
    add = RunWriter.add
    monkeypatch.setattr(RunWriter, "add", lambda runs, batch: add(runs, batch.take([0, 1])))
    with pytest.raises(BuildError, match=r"^Split train gave 3 examples, but 2 were sorted"):
        samples.build(tmp_path / "in", tmp_path / "out", builder=Table, shuffle=True)


@pytest.mark.parametrize("update", [False, True])
def test_the_commit_counts_the_examples(update, tmp_path, monkeypatch):
    write(tmp_path, [100])
    whole = merging.MergeRange.open

    def without_one(inputs):
        return whole(dataclasses.replace(inputs, keys=inputs.keys._replace(first=1)))

    monkeypatch.setattr(merging.MergeRange, "open", without_one)
    with pytest.raises(BuildError, match=f"hold {1 + update} examples, and not {2 + update}"):
        write(tmp_path, [1, 2], update=update, overwrite=not update)
    assert stored(tmp_path) == [100]


@pytest.fixture(params=["local", "gcs"])
def out(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue("gcs")
    return "gs://bucket/out"


def test_a_second_attempt_at_the_commit_waits_for_the_first(out, monkeypatch):
    end, commit = lifecycle.end, committer.DatasetCommitter.commit
    files, commits, has_met_the_lock = type(Workspace(out).files), [], threading.Event()
    lock, pool, second = files.lock, concurrent.futures.ThreadPoolExecutor(1), []

    def noticed_lock(*arguments):
        has_met_the_lock.set()
        return lock(*arguments)

    def twice(*arguments):
        def slow_commit(*its):
            commits.append(its)
            monkeypatch.setattr(files, "lock", noticed_lock)
            second.append(pool.submit(end, *arguments))
            assert has_met_the_lock.wait(60)
            commit(*its)

        monkeypatch.setattr(committer.DatasetCommitter, "commit", slow_commit)
        end(*arguments)

    monkeypatch.setattr(lifecycle, "end", twice)
    with pool:
        write(out, [1, 2])
    second[0].result()
    assert (len(commits), stored(out)) == (1, [1, 2])
    assert Workspace(f"{out}/d/tfrecord/1.0.0").names() == []


def test_a_pipeline_that_was_overtaken_cannot_take_the_permit_back(out):
    first, second = (Workspace(f"{out}/1.0.0").for_a_new_run() for _ in range(2))
    lifecycle.begin(first, overwrite=False)
    lifecycle.begin(second, overwrite=False)
    with pytest.raises(BuildError, match="A later pipeline has begun"):
        lifecycle.begin(first, overwrite=False)
    assert second.has_permit()


@pytest.mark.parametrize(
    "turn", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 15))]
)
def test_one_of_two_pipelines_at_once_wins(turn, out):
    pipelines = [beam.Pipeline((FnApiRunner, Cluster)[turn % 2]()) for _ in range(2)]
    for n, root in enumerate(pipelines):
        root | beam.Create([(n, {"n": n})]) | WriteDataset(out, "d", {"n": np.int64})
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(root.run) for root in pipelines]]
    (winner,) = (n for n, error in enumerate(errors) if error is None)
    assert stored(out) == [winner]
    assert "later" in str(errors[1 - winner]) or "other examples" in str(errors[1 - winner])


def test_a_template_never_takes_an_earlier_jobs_examples_for_its_own(tmp_path, monkeypatch):
    source = tmp_path / "number.txt"
    root = beam.Pipeline(FnApiRunner())
    numbers = root | beam.Create([source]) | beam.Map(lambda path: {"n": int(path.read_text())})
    numbers | WriteDataset(tmp_path, "d", {"n": np.int64}, overwrite=True)
    source.write_text("1")
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "clear", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            root.run()
    source.write_text("2")
    with pytest.raises(BuildError, match="began to commit other examples"):
        root.run()
    root.run()
    assert stored(tmp_path) == [2]


def test_workers_of_another_runner_share_their_runs_through_the_bucket(gcs, tmp_path, monkeypatch):
    """Each use of the temporary folder finds another one, as on another machine."""
    root = beam.Pipeline()
    root | beam.Create([{"n": 1}]) | WriteDataset("gs://bucket/out", "d", {"n": np.int64})
    disks = (str(tmp_path / str(n)) for n in itertools.count())
    monkeypatch.setattr("tempfile.gettempdir", lambda: next(disks))
    monkeypatch.setattr(transforms, "_THIS_PROCESS", "a worker")
    Cluster().run_pipeline(root, root.options)
    assert stored("gs://bucket/out") == [1]
    assert any("/sorted/" in name for name in gcs.uploaded)
    assert not list(tmp_path.glob("*/shardwright-*"))


def test_dask_is_refused(tmp_path):
    write(tmp_path, [1])
    runner = type("DaskRunner", (FnApiRunner,), {})
    with pytest.raises(UsageError, match="DaskRunner is not supported"):
        write(tmp_path, [1], runner)
    with pytest.raises(UsageError, match="DaskRunner is not supported"):
        beam.Pipeline(runner()) | ReadDataset(tmp_path / "d/tfrecord/1.0.0")
