"""Whole columns give each row the hash that its text in Python has."""

import datetime
import json
import random

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st

from shardwright.formats import row_writers
from shardwright.schema import splits
from shardwright.schema.stable_repr import as_on_python_3_11
from shardwright.sources.base import input_files
from shardwright.sources.table import TableOptions, TableSource, split_hashes
from shardwright.sources.table.row_batch import RowBatch

THIRDS = "train=0.4,test=0.3,val=0.3"
TEXT = st.text() | st.text("ab é'\"\\\n\x7f\xa0]^-%\U0001fae8") | st.text("abé", max_size=300)
VALUES = {
    pa.string(): TEXT,
    pa.large_string(): TEXT,
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats() | st.floats(-1e10, 1e10) | st.floats(0, 2e-4),
    pa.bool_(): st.booleans(),
    pa.null(): st.none(),
    pa.binary(): st.binary(),
    pa.date32(): st.dates(datetime.date(1900, 1, 1)),
    pa.list_(pa.string()): st.lists(TEXT, max_size=2),
    pa.large_list(pa.list_(pa.int8())): st.lists(st.none() | st.lists(st.none() | st.just(-3))),
    pa.list_(pa.float32(), 3): st.lists(st.floats(width=32), min_size=3, max_size=3),
    pa.list_(pa.date32()): st.lists(st.dates(datetime.date(1900, 1, 1)), max_size=2),
    pa.map_(pa.string(), pa.int8()): st.just([]) | st.just([("a", 1)]),
}


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(2, 6)), {}
    for name in draw(st.sets(TEXT.filter(lambda name: "\0" not in name), min_size=1, max_size=4)):
        of = draw(st.sampled_from(list(VALUES)))
        values = VALUES[of] | st.none() if draw(st.booleans()) else VALUES[of]
        columns[name] = pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), of)
    return pa.record_batch(columns)[1:]


def text_of(row):
    [text] = as_on_python_3_11([str(sorted(row.items()))])
    return text


def assert_hashed_as_in_python(table):
    expected = [splits.hash_of(text_of(row).encode()) for row in table.to_pylist()]
    assert split_hashes.of_rows(RowBatch.of_columns(table, 1)).tolist() == expected


@hypothesis.given(tables())
def test_a_row_of_any_types(table):
    assert_hashed_as_in_python(table)


@pytest.mark.parametrize("native", [row_writers.native, None], ids=["native", "python"])
def test_a_key_of_every_length(native, monkeypatch):
    monkeypatch.setattr(row_writers, "native", native)
    keys = ["x" * length for length in range(400)]
    table = pa.record_batch({"key": keys})
    hashes = split_hashes.of_keys(RowBatch.of_columns(table, 1), "key", None)
    assert hashes.tolist() == [splits.hash_of(key.encode()) for key in keys]
    assert_hashed_as_in_python(table)


def test_arrow_gives_a_fraction_the_digits_that_python_does():
    chance = np.random.default_rng(0)
    reals = chance.normal(size=4000) * 10.0 ** chance.integers(-6, 12, 4000)
    # The exact value of these can lie halfway between two shortest decimals.
    halves = chance.integers(1, 2**24, 4000) / 2.0 ** chance.integers(1, 30, 4000)
    powers = 2.0 ** np.arange(-20, 0)
    values = np.concatenate([reals, reals.round(2), halves, powers, np.nextafter(powers, 0)])
    assert_hashed_as_in_python(pa.record_batch({"x": values}))


def splits_in(path, **options):
    """Returns the split of each row, by its column `n`."""
    source = TableSource(str(path), TableOptions(**options), THIRDS)
    listing = source.list()
    return {
        example["n"]: item.split
        for item in listing.items
        for example in listing.loader.load(item, input_files(source.root, item))
    }


@pytest.mark.parametrize(
    "values",
    [
        [1, 1.0, 0.5, -0.0, 2.5e-9],
        [[], [1], [0.5, 1.0], [0.5, None], [0.25, 2.5e-9], [0.1, -0.7]],
        [[], [[]], [["a", "b"], []], [None], [["it's"]]],
        [[], [{"a": 1, "b": 2}], [{"b": 2, "a": 1}]],
    ],
    ids=["numbers", "lists", "nested lists", "objects"],
)
def test_a_line_of_json_is_hashed_as_it_is_written(values, tmp_path):
    chance = random.Random(0)
    others = [{}, {"x": None}, *({"x": value} for value in values)]
    rows = [{"t": "it's é", "n": n, **chance.choice(others)} for n in range(2000)]
    (path := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\r\n" for row in rows))
    split_of = splits.Fractions.parse(THIRDS).split_of
    assert splits_in(path) == {row["n"]: split_of(text_of(row)) for row in rows}


@pytest.mark.parametrize("spelling", ["{}", " {} ", "{}.0"])
def test_a_number_in_a_csv_file_is_one_key_however_it_is_spelled(spelling, tmp_path):
    lines = [f"{n},{spelling.format(n // 2)}\n" for n in range(60)]
    (path := tmp_path / "rows.csv").write_text("".join(["n,key\n", *lines]))
    split_of = splits.Fractions.parse(THIRDS).split_of
    assert splits_in(path, split_key="key") == {n: split_of(str(n // 2)) for n in range(60)}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_split_has_its_own_rows_and_names_their_lines(name, ending, tmp_path):
    rows = [{"n": n, "size": 1000 if n == 41 else 1} for n in range(60)]
    lines = list(map(json.dumps, rows))
    if name == "rows.csv":
        lines = ["n,size", *("{n},{size}".format(**row) for row in rows)]
    (path := tmp_path / name).write_bytes(ending.join(lines).encode())
    (schema := tmp_path / "schema").write_text('{"n": "int64", "size": "int8"}')
    source = TableSource(str(path), TableOptions(split_key="n", schema=str(schema)), THIRDS)
    listing, split_of = source.list(), splits.Fractions.parse(THIRDS).split_of
    assert listing.loader.has_a_row_on_each_line == (ending != "\n\n")
    line = 1 + (41 + len(lines) - len(rows)) * len(ending.splitlines())
    for item in listing.items:
        loaded = listing.loader.load(item, input_files(source.root, item))
        found = [
            each["n"] if isinstance(each, dict) else str(each).split(":")[0] for each in loaded
        ]
        its = (n for n in range(60) if split_of(str(n)) == item.split)
        assert found == [f"line {line}" if n == 41 else n for n in its]
