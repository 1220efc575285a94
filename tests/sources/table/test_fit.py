"""A block that is said to fit the known types has exactly what a strict parse finds in it."""

import json
import random

import pyarrow as pa
import pytest

from shardwright.schema.inference import merge_columns, widen
from shardwright.sources.table import (
    cell_types,
    csv_fit,
    csv_parsing,
    json_fit,
    json_lines,
    json_values,
    text_file,
)
from shardwright.sources.table.csv_header import Dialect, Header

ROUNDS = 1500
ESCAPES = 'é\n😀"\\/\0' * 3
ROWS = [
    {"i": 0, "d": 1.5, "b": True, "t": ESCAPES, "l": [[1], []], "r": {"k": "x", "n": None}},
    {"i": -999999999999999, "d": -2e-30, "b": None, "t": "", "l": [], "r": None, "o": 2**59},
    {"t": "a" * 40 + "\u20ac", "i": 7, "d": 3, "l": [None, [2, 3]], "r": {"n": None, "k": ""}},
]
JSON_EDITS = [*'{}[]",:\\-+.eE0159 \t\r\n\0udcn', "", ""]
JSON_EDITS += ["null", "-0", "1e999", '"i":1,', "\\ud83d"]
CELLS = {
    "int": ["0", "-12", "999999999999999"],
    "large": ["9007199254740993", "1"],
    "nullable": ["5", "NA", ""],
    "double": ["1.25", "-3e10", "7", "1234.500"],
    "bool": ["true", "FALSE"],
    "date": ["2024-02-29", "1999-12-31", "2021-04-30"],
    "local": ["2024-02-28 23:59", "2001-01-31T00:00:59.123456"],
    "utc": ["2024-02-28 23:59Z", "2001-01-31T00:00:59+00:00"],
    "text": ["a", '"x, ""y"""', "é"],
    "null": ["", "NULL"],
}
CSV_EDITS = [*'",.-+eE012369 \r\nT:', "", "", "", "\ufeff", "NA", "0000"]


def edited(rng, text, edits):
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(edits) + text[at + rng.choice([0, 1, 1, 2]) :]
    return text


def test_the_extension_is_built():
    assert text_file.native, "run `pip install -v -e .` to see the compiler's errors"


def test_lines_and_characters_are_counted():
    rng = random.Random(0)
    for size in [*range(40), 239, 240, 241, 3000]:
        text = "".join(rng.choices("\r\né😀a", k=size))
        assert text_file.native.characters(text.encode()) == size
        assert text_file.count_lines(text.encode()) == len(text_file.lines_of(text))


def test_json_lines():
    rng, known, fitting = random.Random(0), json_values.infer_columns(ROWS), 0
    for _ in range(ROUNDS):
        lines = [json.dumps(row, ensure_ascii=rng.random() < 0.5) for row in rng.sample(ROWS, 2)]
        text = rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])
        data, problems = edited(rng, text, JSON_EDITS).encode(), []
        rows, columns = json_fit.count_rows(data, known), json_fit.split(data, known)
        assert rows == (len(columns) if columns else 0)
        if rows:
            fitting += 1
            strict = json_lines._parse_strictly(data, 1, problems)
            assert (list(strict.numbers()), problems) == (list(range(1, rows + 1)), [])
            types = json_values.infer_columns(strict.rows)
            assert merge_columns([known, types], "json", False) == known
            columns.validate(full=True)
            expected = pa.RecordBatch.from_pylist(strict.rows, columns.schema)
            assert repr(columns.to_pylist()) == repr(expected.to_pylist())
    assert ROUNDS / 6 < fitting < ROUNDS / 2


def test_values_of_any_type_become_the_text_that_python_stores():
    rng, fitting = random.Random(0), 0
    known = json_values.infer_columns([{"j": 1}, {"j": ""}])
    scalars = [None, True, False, 0, -12, 10**17, 1.5, -0.0, 10.0, 0.0001, 0.123456789, 'é\n😀"\\/']

    def value(depth):
        shape = rng.choice([list, dict] + [None] * depth)
        members = {key: value(depth + 1) for key in rng.sample("abi", rng.randrange(3)) if shape}
        return {list: list(members.values()), dict: members, None: rng.choice(scalars)}[shape]

    for _ in range(2 * ROUNDS):
        separators = rng.choice([(",", ":"), (" , ", " : ")])
        text = json.dumps({"j": value(0)}, ensure_ascii=rng.random() < 0.5, separators=separators)
        data = edited(rng, text, [*JSON_EDITS, "\\/", "\\u0022", "\\u001b", "000"]).encode()
        if columns := json_fit.split(data, known):
            fitting += 1
            [row] = json_lines._parse_strictly(data, 1, []).rows
            assert columns["j"][0].as_py() == json.dumps(row["j"], ensure_ascii=False).encode()
    assert fitting > ROUNDS / 3


def test_json_rows_with_a_few_of_many_keys_do_not_become_columns():
    known = json_values.infer_columns([{}, dict.fromkeys(map(str, range(100)), 1)])
    assert json_fit.split(b"{}\n" * 1000, known) is None


@pytest.mark.parametrize("kind", CELLS)
def test_csv(kind):
    rng, cells, fitting = random.Random(0), CELLS[kind], 0
    header = Header(Dialect(",", '"'), ["a", "b"], ["a", "b"])

    def parse(text):
        parsed = csv_parsing.parse_strictly(header, text_file.lines_of(text), 1, True)
        return parsed, [cell_types.infer_column(n, parsed.batch.column(n), None) for n in "ab"]

    known = parse("".join(f"{cell},1\n" for cell in cells))[1]
    pattern = csv_fit.row_pattern(header, known)
    for _ in range(ROUNDS // 15):
        text = edited(rng, f"{rng.choice(cells)},1\n{rng.choice(cells)},2\r\n", CSV_EDITS)
        if rows := csv_fit.count_rows(text.encode(), pattern):
            fitting += 1
            parsed, types = parse(text)
            assert parsed[1:] == (rows, [], 0)
            assert parsed.batch.size == rows
            if kind == "text":
                assert not cell_types.has_empty(parsed.batch.column("a"))
                types[0] = known[0]
            assert [widen(*pair, "text") for pair in zip(known, types, strict=True)] == known
    assert fitting > ROUNDS / 150


@pytest.mark.parametrize(("name", "cells"), [("7", ["1"]), ("a", ["1", ""]), ("a", ["x"])])
def test_no_csv_block_fits_if_a_row_could_be_blank_or_the_header(name, cells):
    known = cell_types.infer_column(name, pa.array(cells), None)
    assert csv_fit.row_pattern(Header(Dialect(",", '"'), [name], [name]), [known]) is None


@pytest.mark.parametrize(
    ("name", "header", "row"), [("t.csv", "a,b\n", "1.5,x\n"), ("t.jsonl", "", '{"a": [1.5]}\n')]
)
def test_the_scan_parses_only_the_first_blocks(name, header, row, listing, monkeypatch):
    module, parses = csv_parsing if header else json_lines, []
    read = module._read_columns
    monkeypatch.setattr(module, "_read_columns", lambda *given: parses.append(1) or read(*given))
    monkeypatch.setattr("shardwright.util.concurrency.core_count", lambda: 2)
    for owner in ("csv_file.BLOCK_SIZE", "json_lines.BLOCK_SIZE", "csv_header._SAMPLE_SIZE"):
        monkeypatch.setattr(f"shardwright.sources.table.{owner}", 100)
    assert sum(item.count for item in listing(header + row * 600, name).items) == 600
    assert len(parses) <= 4
