"""Where Arrow parses or casts, it gives what Python's strict parsers and converters give."""

import csv
import io
import random

import pytest

from shardwright import BuildError, formats
from shardwright.sources.base import input_files
from shardwright.sources.table import csv_file, csv_parsing, json_lines, text_file
from shardwright.sources.table.csv_header import Dialect, Header
from shardwright.sources.table.source import TableSource

# The usual cells of a column, and its rare ones.
CELLS = [
    (["0", "-5", "123"], ["00123", " 7 ", "9007199254740993", "-0", "NA", ""]),
    (["1.5", ".5", "5.", "1e5"], ["+1.5", "-nan", "Infinity", "1e-320", "-0.0", "", "7 "]),
    (["true", "False"], ["tRuE", " true", ""]),
    (["2024-02-29"], ["0000-01-01", "9999-12-31", " 2020-01-01", "NA"]),
    (["2024-03-31 02:30"], ["2024-03-31T02:30.5", "2024-03-31T02:30:00.123456789", ""]),
    (["2024-03-31T02:30+02"], ["2024-03-31T02:30Z", "2024-03-31T02:30+02:75"]),
    (["a", "é😀", "x, y"], ['q"q', "l1\nl2", "r\r\nn", "\ufeffz", "c0", " ", "", "\0"]),
]
ODD_ROWS = ["", ",", "  ", "c0,c1", "\ufeffc0,c1", '"x"y,1', '5" disk,1', '"open', "a,b,c"]
VALUES = [
    (["0", "-7"], ["-0", "9007199254740993", "9223372036854775808", "1.0", '"s"', "null"]),
    (["1.5", "2", "0.0"], ["NaN", "Infinity", "Inf", "-NaN", "1e999", "1e-999", "-0", "1e300"]),
    (['"é"', '"2024-01-01"'], ['"\\ud800"', '"\\udc00"', '"\\u0000"', "1", "null"]),
    (["[]", '[{"k": 1}]'], ["[null]", "[{}]", '[{"k": 1, "k": 2}]', '[{"j": []}]', "[[1]]"]),
    (["null"], ["[]", "{}", "true"]),
]
ODD_LINES = ["", '{"a": 1}{"a": 2}', "[1]", '{"a":\n1}', "{}"]


def outcome(path, in_batches):
    try:
        found = TableSource(str(path)).list()
    except BuildError as error:
        return str(error)
    load = found.loader.load_batches if in_batches else found.loader.load
    loaded = [each for item in found.items for each in load(item, input_files(str(path), item))]
    errors, parts = [str(each) for each in loaded if isinstance(each, Exception)], []
    rows = (each for each in loaded if not isinstance(each, Exception))
    formats.create("avro", "none", found.fields).write(rows, parts.append)
    return found.fields, found.items, found.notes, found.rejected, errors, parts


def pick(rng, usual, rare):
    return rng.choice(rare if rng.random() < 0.07 else usual)


@pytest.mark.parametrize("seed", range(40))
def test_csv(seed, tmp_path, monkeypatch):
    rng, out = random.Random(seed), io.StringIO()
    ending, columns = rng.choice(["\n", "\r\n", "\r"]), rng.choices(CELLS, k=2)
    writer = csv.writer(out, lineterminator=ending)
    writer.writerow(["c0", "c1"])
    for _ in range(30):
        writer.writerow([pick(rng, *cells) for cells in columns])
        out.write(rng.choice(ODD_ROWS) + ending if rng.random() < 0.04 else "")
    (path := tmp_path / "t.csv").write_bytes(out.getvalue().encode())
    monkeypatch.setattr(csv_file, "BLOCK_SIZE", rng.choice([20, 150]))
    monkeypatch.setattr("shardwright.sources.table.csv_header._SAMPLE_SIZE", 20)
    fast = outcome(path, in_batches=True)
    monkeypatch.setattr(csv_parsing, "size_of_whole_rows", lambda *_: None)
    monkeypatch.setattr(text_file, "native", None)
    assert fast == outcome(path, in_batches=False)


@pytest.mark.parametrize("quote", ['"', "'", "none"])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("native", [text_file.native, None], ids=["native", "arrow"])
def test_any_block_is_parsed_as_by_the_csv_module(quote, width, native, monkeypatch):
    monkeypatch.setattr(text_file, "native", native)
    rng, header = random.Random(width), Header(Dialect(",", quote), list("abc")[:width], None)
    usual = ["", "x", "é" * 9, "y" * 40, '"a,b"', '""', '"q""q"', '""""', '"l\r\nl"', "'s''s'"]
    rare = ['"', 'x"', '"x"y', "\r", "\n", ",", "\0", " "]
    for _ in range(120):
        rows = [",".join(pick(rng, usual, rare) for _ in range(width)) for _ in range(3)]
        text = rng.choice(["\n", "\r\n"]).join(rows) + rng.choice(["", "\n", "\r\n", "\r"])
        whole = csv_parsing.size_of_whole_rows(text.encode(), header.dialect)
        with monkeypatch.context() as patch:  # It decides where blocks end, which a ledger records.
            patch.setattr(text_file, "native", None)
            assert csv_parsing.size_of_whole_rows(text.encode(), header.dialect) == whole
        found = csv_parsing.parse(header, text.encode(), 1)
        strict = csv_parsing.parse_strictly(header, text_file.lines_of(text), 1, True)
        assert found.batch.rows == strict.batch.rows
        assert list(found.batch.numbers()) == strict.batch.numbers()
        assert list(found.problems) == strict.problems


@pytest.mark.parametrize("seed", range(40))
def test_json_lines(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    first, second = rng.choices(VALUES, k=2)
    rows = (f'{{"a": {pick(rng, *first)}, "b": {pick(rng, *second)}}}' for _ in range(30))
    text = "".join(pick(rng, [row], ODD_LINES) + "\n" for row in rows)
    (path := tmp_path / "t.jsonl").write_text('{"a": null}\n' + text, encoding="utf-8")
    monkeypatch.setattr(json_lines, "BLOCK_SIZE", rng.choice([20, 90]))
    fast = outcome(path, in_batches=True)
    monkeypatch.setattr(text_file, "native", None)
    assert fast == outcome(path, in_batches=True)
    monkeypatch.setattr(json_lines, "_read_columns", lambda *_: None)
    assert fast == outcome(path, in_batches=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'a,b,c,d\n1,"x\n""y""",2024-01-01T00:00Z,\n\n2,z,2024-01-02T00:00Z,0.5\n'),
        ("t.jsonl", '{"a": [0.0, 1.5], "b": {"c": "é", "d": null}}\r\n' * 999),
    ],
    ids=["csv", "jsonl"],
)
def test_an_ordinary_block_never_becomes_python_objects(name, content, listing, monkeypatch):
    found = listing(content, name)
    monkeypatch.delattr(csv_parsing, "parse_strictly")
    monkeypatch.setattr(json_lines, "_parse_strictly", lambda *_: 1 / 0)
    monkeypatch.delattr("shardwright.sources.table.row_batch.RowBatch.values")
    [item] = found.items
    [batch] = found.loader.load_batches(item, input_files(listing.root, item))
    assert len(batch) == item.count
