"""What a build reads and holds stays in proportion to its input."""

import json
import pathlib
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import shardwright
from shardwright import BuildError, DatasetError
from shardwright.builders.table import Table
from shardwright.engine import writing
from shardwright.formats.avro.container import encode_long
from shardwright.pipelines import statistics, verify
from shardwright.sources.table import csv_file
from shardwright.storage.local import LocalFile
from shardwright.util.forking import ForkPool
from tests.support import samples
from tests.support.table_files import avro, parquet


@pytest.fixture
def times_read(tmp_path, monkeypatch):
    """Builds a file, and returns the bytes that were read of it, as a multiple of its size."""

    def times_read(content, name, workers=2, **options):
        source, sizes, read = (
            samples.write_files(tmp_path, {name: content}) / name,
            [],
            LocalFile.read,
        )

        def counted(file, offset, size):
            data = read(file, offset, size)
            sizes.append(len(data) * (file.size == len(content)))
            return data

        monkeypatch.setattr(LocalFile, "read", counted)
        Table(data_dir=tmp_path / "out", **options).build(source, workers=workers, progress=False)
        return sum(sizes) / len(content)

    return times_read


def test_a_footer_is_read_once_for_all_row_groups(times_read):
    content = parquet(pa.table({"n": range(300)}), row_group_size=1)
    assert times_read(content, "t.parquet", workers=1) < 5


def test_a_row_group_is_not_read_again_for_each_shard(times_read):
    content = parquet(pa.table({"n": np.random.default_rng(0).random(100_000)}))
    assert times_read(content, "t.parquet", num_shards=40) < 6


def test_each_worker_gets_consecutive_shards():
    order = writing._dealt_in_runs(range(8), 3)
    assert [order[worker::3] for worker in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_a_streamed_row_group_is_parsed_ahead_to_the_same_bytes(build, monkeypatch):
    content = parquet(pa.table({"n": range(70_000)}))
    expected = samples.contents(build(content, "t.parquet", workers=1).path)
    monkeypatch.setattr("shardwright.writer.loading._STREAM_BYTES", 1000)
    assert samples.contents(build(content, "t.parquet", workers=2).path) == expected


def test_classes_and_splits_need_no_pass_of_their_own(times_read):
    content = "n,a,b\n" + "".join(f"{n},c{n % 3},{n % 2}\n" for n in range(45_000))
    options = {"label_column": ["a", "b"], "split_fractions": "x=0.6,y=0.2,z=0.2"}
    assert times_read(content.encode(), "t.csv", 1, **options) < 4.1  # Each split reads it once.


def test_many_small_files_are_scanned_and_loaded_in_other_processes(build, tmp_path, monkeypatch):
    files = {f"{n}.parquet": parquet(pa.table({"n": [n], "y": [f"c{n % 2}"]})) for n in range(12)}
    source = samples.write_files(tmp_path / "in", files | {"bad.parquet": b"PAR1"})
    options = {"label_column": "y", "on_error": "skip", "split_fractions": "a=0.5,b=0.5"}
    expected, calls, call = samples.contents(build(source, **options).path), [], ForkPool.call
    monkeypatch.setattr(ForkPool, "call", lambda *given: calls.append(given[1]) or call(*given))
    monkeypatch.setattr("shardwright.util.concurrency.core_count", lambda: 2)
    monkeypatch.setattr("shardwright.util.forking.can_fork", lambda *_, **__: True)
    monkeypatch.setattr("shardwright.sources.table.discovery._MANY_FILES", 10)
    monkeypatch.setattr("shardwright.writer.process_loading._MANY_BLOCKS", 10)
    assert samples.contents(build(source, workers=2, **options).path) == expected
    assert {type(each).__name__ for each in calls} == {"tuple", "Chunk"}


def test_a_key_whose_type_widens_late_is_hashed_as_its_final_type(listing, monkeypatch):
    content = "k\n" + "".join(f"{n}.50\n" for n in range(40)) + "word\n"

    def counts():
        items = listing(content, split_key="k", split_fractions="a=0.5,b=0.5").items
        return [sum(item.count for item in items if item.split == split) for split in "ab"]

    whole = counts()
    monkeypatch.setattr(csv_file, "BLOCK_SIZE", 30)
    monkeypatch.setattr("shardwright.sources.table.csv_header._SAMPLE_SIZE", 1)
    assert counts() == whole


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (2_000_000, "line 3 opens a quote that is not closed"),
        (600_000, "lines 3 to 600003: a quote"),
    ],
)
def test_a_stray_quote_is_refused_without_parsing_the_rest(lines, why, listing, monkeypatch):
    monkeypatch.setattr(csv_file, "MAX_ROW", 4 << 20)
    content = b'a,b\n1,x\n2,"y\n' + b"3,z\n" * lines
    tracemalloc.start()
    [(_, reason)] = listing(content).rejected
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reason.startswith(why)
    assert peak < 24 << 20


def test_billions_of_avro_nulls_are_refused(build, rows):
    of = {"n": ["null", "string"], "a": {"type": "array", "items": "null"}}
    records = [{"n": "x", "a": [None] * 3}]
    content = avro(of, records, sync_marker=bytes(range(16)))
    assert rows(content, "t.avro") == records
    header, record = content[: content.index(bytes(range(16))) + 16], b"\0%b\0" % encode_long(2**33)
    bomb = header + encode_long(1) + encode_long(len(record)) + record + bytes(range(16))
    with pytest.raises(BuildError, match=r"t\.avro: .*values that take no bytes"):
        build(bomb, "t.avro")


def test_a_long_list_of_skipped_rows_is_kept_out_of_the_manifest(tmp_path):
    source = samples.write_files(tmp_path, {"t.csv": b"a,b\n1,2\n" + b"3\n4,5\n" * 1001}) / "t.csv"

    def build(**options):
        return samples.build(source, tmp_path / "out", Table, on_error="skip", **options)

    result = build()
    folder = pathlib.Path(result.path)
    assert (folder / "manifest.json").stat().st_size < 5000
    listed = json.loads((folder / "skipped.json").read_text())
    assert len(listed) == 1001
    assert listed == result.to_dict()["skipped"] == statistics.run(result.path).skipped
    assert (build().skipped, build().shards_written) == (result.skipped, 0)
    with pytest.raises(BuildError, match=r"1,001 inputs are bad.*skipped\.json lists them"):
        build(max_skipped="10%")

    (folder / "skipped.json").write_text("[]")
    assert len(shardwright.open(folder)) == 1002
    with pytest.raises(DatasetError, match=r"skipped\.json fails its checksum"):
        statistics.run(result.path)
    assert "skipped.json fails its checksum" in verify.run(result.path).problems[0]
    assert build(overwrite=True).skipped == result.skipped
