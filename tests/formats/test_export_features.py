import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.formats import parquet
from shardwright.formats.export import Layout
from shardwright.schema.field import Field, list_of
from shardwright.writer.shard import Destination, write_shard
from tests.support import awkward


def test_parquet_keeps_every_kind_of_value(tmp_path):
    full, empty = pq.read_table(awkward.export("parquet", tmp_path, False) / "train").to_pylist()
    frames = [{"bytes": data, "path": None} for data in awkward.FRAMES]
    assert full == {
        **awkward.FULL,
        "frames": frames,
        "sound": {"bytes": b"fLaC", "path": None},
        "when": datetime.datetime(1970, 1, 2, microsecond=1, tzinfo=datetime.UTC),
        "day": datetime.date(1970, 1, 3),
        "hour": datetime.time(second=1),
        "wait": datetime.timedelta(microseconds=-5),
        "grid": [[1, -2], [3, 4]],
        "points": [[0.5, 1.5]],
        "counts": [{"key": "a", "value": 1}, {"key": "b", "value": None}],
        "extra": {"blob": b"\0\xff", "tags": ["", "x"], "thumb": frames[0]},
    }
    nothing = {"frames": [], "label": -1, "a b/é": None, "counts": [], "extra": None, "points": []}
    assert empty == {**full, **nothing}


def test_parquet_fills_a_file_with_groups_that_it_has_not_measured(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_SIZE", 50_000)
    random, limit = np.random.default_rng(0), 2_000_000
    rows = [{"noise": random.bytes(4000)} for _ in range(1000)]
    file_format, files = parquet.Parquet(Layout((Field("noise", "bytes"),), False, limit)), []
    for groups in file_format.split_into_files(rows):
        parts = []
        file_format.write(groups, parts.append)
        files.append(b"".join(parts))
    assert 0.8 * limit < len(files[0]) <= limit
    assert [row for data in files for row in pq.read_table(pa.py_buffer(data)).to_pylist()] == rows


def test_parquet_of_a_table_keeps_its_limit_and_its_order(tmp_path):
    random = np.random.default_rng(0)
    fields = (Field("n", "int"), Field("text", "text", nullable=True), list_of("xs", "double"))
    rows = [
        {
            "n": n,
            "text": random.bytes(int(random.integers(300))).hex() if n % 3 else None,
            "xs": random.random(n % 5).tolist(),
        }
        for n in range(1500)
    ]
    for limit in (8_000, 21_000, 100_000):
        folder = tmp_path / str(limit)
        file_format = parquet.Parquet(Layout(fields, False, limit))
        files = [
            write_shard(groups, Destination(str(folder), f"{n:04}"), file_format)
            for n, groups in enumerate(file_format.split_into_files(rows))
        ]
        assert [file.size for file in files] == [p.stat().st_size for p in sorted(folder.iterdir())]
        assert limit / 2 < max(file.size for file in files) <= limit
        assert pq.read_table(folder).to_pylist() == rows
