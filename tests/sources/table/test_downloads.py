"""A table in a bucket is not downloaded again for each of its splits."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.builders.table import Table
from shardwright.storage import spool
from tests.support import samples

THIRDS = "train=0.6,test=0.2,val=0.2"
ROWS = [
    {"n": n, "part": f"part{n % 3}", "text": random.Random(n).randbytes(100).hex()}
    for n in range(3000)
]


def csv(folder):
    lines = ["n,part,text\n", *("{n},{part},{text}\n".format(**row) for row in ROWS)]
    (folder / "rows.csv").write_text("".join(lines))


def gzipped_json(folder):
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))


def small_parquet_files(folder):
    for start in range(0, len(ROWS), 1000):
        pq.write_table(
            pa.Table.from_pylist(ROWS[start : start + 1000]), folder / f"{start}.parquet"
        )


@pytest.fixture
def build_twice(gcs, tmp_path, monkeypatch):
    """Requires the dataset of a local source. Returns how many times the source was downloaded."""
    monkeypatch.setattr("shardwright.sources.table.csv_file.BLOCK_SIZE", 100_000)
    monkeypatch.setattr(spool, "_DOWNLOAD_SIZE", 70_000)

    def build(write, **options):
        (source := tmp_path / "in").mkdir()
        write(source)
        remote = samples.build(gcs.put_folder(source, "in"), tmp_path / "a", Table, **options)
        downloaded = gcs.downloaded
        local = samples.build(source, tmp_path / "b", Table, **options)
        shards = [[p.read_bytes() for p in samples.shard_paths(r.path)] for r in (remote, local)]
        assert len(remote.splits) == 3
        assert shards[0] == shards[1]
        return downloaded / sum(path.stat().st_size for path in source.iterdir())

    return build


@pytest.mark.parametrize("write", [csv, gzipped_json, small_parquet_files])
def test_three_hashed_splits_take_at_most_two_downloads(write, build_twice):
    assert 1 <= build_twice(write, split_fractions=THIRDS) <= 2


@pytest.mark.slow
def test_so_do_the_shuffled_splits_of_a_column(build_twice):
    assert 1 <= build_twice(csv, split_column="part", shuffle=True) <= 2


def test_a_full_disk_only_costs_downloads(build_twice, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(spool._Spool, "append", refuse)
    assert build_twice(csv, split_fractions=THIRDS) > 3
