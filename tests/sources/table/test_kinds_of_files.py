"""JSON arrays, Arrow files, compressed tables, and files that only look like tables."""

import bz2
import gzip
import io
import json
import lzma
import random

import pandas
import pyarrow as pa
import pyarrow.feather
import pytest

from shardwright import BuildError, UsageError
from shardwright.sources.table import json_array
from tests.support import samples
from tests.support.table_files import NESTED, TYPED, lines

ROWS = [{"text": f"line, {n}", "score": n} for n in range(5)]
FRAME = pandas.DataFrame(ROWS)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def test_every_codec_is_read_beside_the_others(rows, tmp_path):
    codecs = {"": bytes, ".bz2": bz2.compress, ".gz": gzip.compress, ".xz": lzma.compress}
    files = {
        f"{row['score']}.jsonl{suffix}": compress(lines([row]).encode())
        for row, (suffix, compress) in zip(ROWS, {**codecs, ".zst": zstd}.items(), strict=True)
    }
    assert rows(samples.write_files(tmp_path / "in", files)) == ROWS
    assert rows(zstd(FRAME.to_csv(sep="\t", index=False).encode()), "t.tsv.zst") == ROWS


@pytest.mark.parametrize("seed", range(12))
def test_a_json_array_gives_its_rows(seed, listed_rows, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_array, "BLOCK_SIZE", rng.choice([9, 200, 1 << 20]))
    text = json.dumps(NESTED * 2, indent=rng.choice([None, 2]), ensure_ascii=False)
    data = f"\n{text}\n".encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    found = listed_rows(data, rng.choice(["t.json", "t.jsonl", "t"]))
    assert found == listed_rows(lines(NESTED * 2), "t.jsonl")


def test_a_bad_element_is_named_and_a_broken_array_is_refused(build, listing):
    result = build('[{"a": 1}, 7, {"a": 1, "a": 2}, {"a": 2}]', "t.json", on_error="skip")
    assert samples.examples(result) == [{"a": 1}, {"a": 2}]
    assert [reason[:5] for _, reason in result.skipped] == ["row 2", "row 3"]
    for content, why in [
        ('[{"a": 1},\n{"a": }]', "row 2: not valid JSON (Expecting value) at line 2"),
        ('[{"a": 1}, {"a": 2}', "row 2: neither a comma nor the end"),
        ('[{"a": 1}]\n[{"a": 2}]', "more follows its JSON array"),
    ]:
        [(_, reason)] = listing(content, "t.json").rejected
        assert reason.startswith(why)


@pytest.mark.parametrize(
    ("content", "name", "why"),
    [
        (json.dumps({"version": 1, "data": ROWS}), "t.json", r"jq -c '\.data\[\]'"),
        (json.dumps({"a b": {"docs": ROWS}}, indent=1), "t.json", r"""jq -c '\."a b"\.docs\[\]'"""),
        (json.dumps(FRAME.to_dict("list")), "t.json", "whole columns"),
        (FRAME.to_json(), "t.jsonl", "orient='records'"),
        (FRAME.to_json(indent=2), "t.json", "orient='records'"),
        (FRAME.to_json(orient="index"), "t.json", "orient='records'"),
        (FRAME.to_json(orient="split"), "t.json", "orient='records'"),
    ],
    ids=range(7),
)
def test_one_object_that_holds_the_rows_is_refused(content, name, why, build):
    with pytest.raises(BuildError, match=rf"{name}: it is .*one JSON object.*{why}"):
        build(content, name)


def test_an_object_can_still_be_an_example(listing, tmp_path):
    content = json.dumps({"turns": ROWS}).encode()
    assert len(listing(content, "t.jsonl").items) == 1
    found = listing(samples.write_files(tmp_path / "in", {"a.json": content, "b.json": content}))
    assert len(found.items) == 2
    assert found.notes[0].startswith("Each JSON object is one example. a.json")


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_come_back_exactly(writer, rows, listing):
    table = pa.table({key: pa.array([value, None], of) for key, (of, value) in TYPED.items()})
    out, options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression="zstd")
    with writer(out, table.schema, options=options) as opened:
        opened.write_table(pa.concat_tables([table] * 3))
    expected = [{key: value for key, (_, value) in TYPED.items()}, dict.fromkeys(TYPED)]
    assert repr(rows(out.getvalue(), "t", num_shards=4)) == repr(expected * 3)
    [(_, reason)] = listing(out.getvalue()[:-8], "t.arrow").rejected
    assert reason.startswith("truncated or corrupt Arrow IPC")


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_compressed_arrow_file_is_measured_before_it_expands(
    writer, is_dictionary, listing, monkeypatch
):
    values = pa.array(["x" * (8 << 20)])
    table, out = (
        pa.table({"t": values.dictionary_encode() if is_dictionary else values}),
        io.BytesIO(),
    )
    with writer(out, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as opened:
        opened.write_table(table)
    assert listing(out.getvalue(), "t.arrow").items
    monkeypatch.setattr("shardwright.storage.compression._ALWAYS_ALLOWED", 1 << 20)
    monkeypatch.delattr("shardwright.sources.table.arrow_columns.Layout.scan_block")
    [(_, reason)] = listing(out.getvalue(), "t.arrow").rejected
    assert reason.startswith("it expands to over")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda of, value: (of, value, value),
        lambda of, value: (pa.list_(of), [value, None], [value, None]),
        lambda of, value: (pa.list_(of, 1), [value], [value]),
        lambda of, value: (pa.map_(pa.string(), of), [("k", value)], {"k": value}),
    ],
    ids=["record", "list", "fixed list", "map"],
)
def test_a_list_of_nulls_is_read_beside_a_dictionary(wrap, listed_rows, monkeypatch):
    of = pa.struct({"d": pa.dictionary(pa.int32(), pa.string()), "l": pa.list_(pa.null())})
    of, given, read = wrap(of, {"d": "x", "l": [None] * 7})
    table = pa.table({"c": pa.array([given, None, given] * 2, of), "l": [[None] * 9] * 6})
    monkeypatch.setattr("shardwright.sources.table.arrow_file._SLICE_ROWS", 4)
    pa.feather.write_feather(table, out := io.BytesIO())
    expected = [{"c": each, "l": [None] * 9} for each in [read, None, read] * 2]
    assert listed_rows(out.getvalue(), "t.arrow") == expected


def test_a_categorical_column_of_polars_is_text(listed_rows):
    texts = pa.array(["x", "y" * 20], pa.string_view())
    column = pa.DictionaryArray.from_arrays([1, None, 0], texts)
    table = pa.table({"c": column, "l": pa.ListArray.from_arrays([0, 1, 1, 3], column)})
    pa.feather.write_feather(table, out := io.BytesIO())
    assert listed_rows(out.getvalue(), "t.arrow") == table.to_pylist()


def test_arrow_files_hold_64_bit_dates_and_dictionaries_of_lists(listed_rows):
    days = pa.array([[2 * 86_400_000], None], pa.list_(pa.date64()))
    table = pa.table({"l": days, "d": pa.DictionaryArray.from_arrays([1, 0], days)})
    pa.feather.write_feather(table, out := io.BytesIO())
    assert listed_rows(out.getvalue(), "t.arrow") == [{"l": [2], "d": None}, {"l": None, "d": [2]}]


def test_feather_files_are_used_unless_there_are_other_tables(listed_rows, tmp_path):
    (tmp_path / "in").mkdir()
    frame = FRAME[["text"]].rename_axis("score")
    pa.feather.write_feather(pa.Table.from_pandas(frame), tmp_path / "in/a.feather")
    assert listed_rows(tmp_path / "in") == ROWS
    assert listed_rows(samples.write_files(tmp_path / "in", {"b.csv": b"n\n1\n"})) == [{"n": 1}]


def test_a_workbook_is_refused_by_name(listing, tmp_path):
    (tmp_path / "in").mkdir()
    book = samples.archive(tmp_path / "b.zip", {"xl/workbook.xml": b"<a/>", "_rels/.rels": b""})
    book = book.rename(tmp_path / "in/book.xlsx")
    for source in (book, book.parent):
        with pytest.raises(BuildError, match=r"book\.xlsx is an Excel workbook"):
            listing(source)
    assert listing("a\tb\n1\t2\n", "export.xls").items


def test_json_lines_may_start_with_a_bad_line_that_is_a_list(listing, listed_rows):
    content = '["a"]\n{"a": 1}\n'
    assert listed_rows(content, "t.jsonl") == [{"a": 1}]
    assert list(listing(content, "t.jsonl").rejected) == [("t.jsonl", "line 1: not a JSON object")]


def test_columns_between_double_colons(listed_rows):
    content = '1::"Heat", Cut (1995)::A|B\n2::Up::C\n'
    assert [list(row.values()) for row in listed_rows(content, "movies.dat", header="no")] == [
        [1, '"Heat", Cut (1995)', "A|B"],
        [2, "Up", "C"],
    ]
    for headless in (content, "1::100::5\n2::137::4\n"):
        with pytest.raises(BuildError, match="--header no"):
            listed_rows(headless, "t.dat")
    assert listed_rows("a~|~b\n1~|~2\n", delimiter="~|~") == [{"a": 1, "b": 2}]
    assert listed_rows("a::b,n\nstd::map,1\n") == [{"a::b": "std::map", "n": 1}]
    with pytest.raises(UsageError, match="delimiter"):
        listed_rows("a\n", delimiter="comma")


def test_plain_text_is_not_taken_for_a_column_with_a_name(listed_rows):
    with pytest.raises(BuildError, match=r"t\.txt: found no delimiter.*build text.*--delimiter"):
        listed_rows("First line\nSecond line\n", "t.txt")
    assert listed_rows("name\nAl\n", "t.txt", header="yes") == [{"name": "Al"}]


@pytest.mark.parametrize(
    ("cell", "what"),
    [
        *((cell, "dates") for cell in ["01/02/2024", "3 Jan 2024", "Mar 3, 2024 10:00 PM"]),
        ("2024-01-02 10:00:00 UTC", "dates"),
        *((cell, "numbers with a unit") for cell in ["$12.50", "1.200,50 €", "12%", "($3)"]),
        *((cell, None) for cell in ["May", "1.2.3", "555-123-4567", "US 12"]),
    ],
)
def test_text_that_looks_like_a_date_or_an_amount_gets_a_note(cell, what, listing):
    notes = listing(f'a,b\n1,"{cell}"\n2,\n').notes
    assert len(notes) == bool(what)
    assert all(f"'b' is text, since it holds {what}" in n and repr(cell) in n for n in notes)
