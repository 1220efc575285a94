"""A small Parquet file can expand to any size."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.sources.table import arrow_columns, parquet_sizes
from shardwright.sources.table.source import TableSource

MB = 1 << 20


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, "int32"), ["x" * MB])


def zeros(*offsets):
    return pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], "int8"))


@pytest.fixture
def listing(tmp_path):
    def listing(column, **options):
        path = tmp_path / "t.parquet"
        pq.write_table(pa.table({"a": column}), path, compression="zstd", **options)
        return TableSource(str(path)).list()

    return listing


@pytest.mark.parametrize(
    ("column", "what"),
    [
        (lambda: ["x" * 3 * MB], "a row"),
        (lambda: zeros(0, MB), "a row"),
        (lambda: pa.ListArray.from_arrays([0] * 5000 + [9], repeated(9)), "a row"),
        (lambda: zeros(*[0] * 5000, 2 * MB), "a row group"),
    ],
    ids=["value", "list", "late list of entries", "late list"],
)
def test_what_expands_past_a_limit_is_refused(column, what, listing, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "MAX_ROW", 2 * MB)
    monkeypatch.setattr(parquet_sizes, "_WORST_BATCH", MB)
    monkeypatch.setattr(parquet_sizes, "_MAX_GROUP", 8 * MB)
    [(_, reason)] = listing(column(), store_schema=False).rejected
    assert reason.startswith(f"{what} expands to")


def test_a_dictionary_that_expands_past_the_limit_is_refused(listing, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "_MAX_GROUP", 8 * MB)
    monkeypatch.setattr(parquet_sizes, "_WORST_BATCH", 4 * MB)
    [(_, reason)] = listing(repeated(1_000_000)).rejected
    assert reason.startswith("a row group expands to over the limit")


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: repeated(20), {}),
        (lambda: repeated(20), {"store_schema": False}),
        (lambda: pa.ListArray.from_arrays([0, *range(21)], repeated(20)), {"store_schema": False}),
        (lambda: ["x" * MB] * 20, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["categories", "entries", "lists of entries", "prefixes"],
)
def test_a_value_that_is_stored_once_is_expanded_a_few_rows_at_a_time(
    column, options, listing, monkeypatch
):
    sizes, infer = [], arrow_columns.infer_type
    monkeypatch.setattr(parquet_sizes, "_WORST_BATCH", 4 * MB)
    monkeypatch.setattr(
        arrow_columns,
        "infer_type",
        lambda name, batch: sizes.append(batch.nbytes) or infer(name, batch),
    )
    [item] = listing(column(), **options).items
    assert max(sizes) < 5 * MB
    assert item.size > 20 * MB
