"""Rows come back as they went in, and go to the same split on every Python."""

import base64
import ctypes
import json
import random
import sys
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import BuildError, formats
from shardwright.schema import stable_repr
from shardwright.schema.splits import Fractions
from shardwright.sources.table import TableOptions, json_array, json_lines, text_file
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.summary import BlockSummary
from tests.support import samples
from tests.support.table_files import lines

CHAT = [
    {"id": 1, "messages": [{"role": "tool", "arguments": {"city": "Paris"}}]},
    {"id": 2, "messages": [{"role": "tool", "arguments": {"city": None, "n": 3}}]},
    {"id": 3, "messages": [{"role": "user", "arguments": {}}, {"role": "", "arguments": None}]},
]
HALVES = Fractions.parse("train=0.5,test=0.5")


@pytest.mark.parametrize("config", formats.NAMES)
def test_objects_keep_their_own_keys(config, build):
    dataset = shardwright.open(build(lines(CHAT), "t.jsonl", config=config).path)
    assert [dataset[n] for n in range(len(CHAT))] == CHAT


@pytest.mark.parametrize("options", [{}, {"split_key": "id"}, {"split_key": "extra"}])
def test_the_extension_changes_no_byte_of_them(options, build, monkeypatch):
    text = lines({**CHAT[n % 3], "id": n, "extra": {str(n % 2): n}} for n in range(400))
    options = {"split_fractions": "train=0.5,test=0.5", **options}
    results = [build(text, "t.jsonl", **options)]
    monkeypatch.setattr(text_file, "native", None)
    results.append(build(text, "t.jsonl", **options))
    fast, slow = (samples.shard_paths(each.path) for each in results)
    assert fast
    assert [path.read_bytes() for path in fast] == [path.read_bytes() for path in slow]


def as_read(stored, field):
    if stored is None or field.kind == "json":
        return stored and json.loads(stored)
    if field.kind == "list":
        return [as_read(each, field.element) for each in stored]
    if field.kind == "record":
        return {child.name: as_read(stored[child.name], child) for child in field.children}
    return stored


@pytest.mark.parametrize("way", ["native", "arrow", "array", "files"])
def test_one_object_with_other_keys_is_found_anywhere(
    way, listing, listed_rows, monkeypatch, tmp_path
):
    for module in (json_lines, json_array):
        monkeypatch.setattr(module, "BLOCK_SIZE", 300)
    if way == "arrow":
        monkeypatch.setattr(text_file, "native", None)
    rng = random.Random(0)
    for number, odd in enumerate([{}, {"a": 1}, {"b": None}, {"a": 1, "b": 2, "c": 3}] * 2):
        objects = [{"a": rng.choice([1, None]), "b": rng.choice([2, None])} for _ in range(120)]
        objects[rng.randrange(60, 120)] = odd
        given = [{"r": {"k": 0, "of": [each] if number < 4 else each}} for each in objects]
        source, name = lines(given), "t.jsonl"
        if way == "array":
            source, name = json.dumps(given), "t.json"
        elif way == "files":
            parts = {f"{n:02}.jsonl": lines(given[n : n + 60]).encode() for n in (0, 60)}
            source = samples.write_files(tmp_path / f"files{number}", parts)
        [field] = listing(source, name).fields
        assert field.kind == "record"
        assert [{"r": as_read(row["r"], field)} for row in listed_rows(source, name)] == given


def splits_of(batch, **options):
    summary = BlockSummary(TableOptions(**options), HALVES, "train", {}, is_csv=False)
    summary.add(batch)
    names, codes = summary.splits()
    return [names[code] for code in codes]


def test_a_character_of_unicode_15_is_hashed_as_python_3_11_shows_it():
    texts = [f"é😀\U0001fae8\u0cf3{n}" for n in range(40)]
    shown = [rf"'é😀\U0001fae8\u0cf3{n}'" for n in range(40)]
    rows = [{"t": text} for text in texts]
    expected = [HALVES.split_of(f"[('t', {each})]") for each in shown]
    columns = RowBatch.of_columns(pa.RecordBatch.from_pylist(rows), 1)
    assert splits_of(columns) == splits_of(RowBatch.of_rows(rows, range(40))) == expected
    assert splits_of(columns, split_key="t") == list(map(HALVES.split_of, texts))
    lists = RowBatch.of_rows([{"t": [text]} for text in texts], range(40))
    assert splits_of(lists, split_key="t") == [HALVES.split_of(f"[{each}]") for each in shown]


@pytest.mark.skipif(unicodedata.unidata_version != "14.0.0", reason="Python 3.11 is the reference")
def test_exactly_the_characters_that_python_3_11_escapes_are_escaped(monkeypatch):
    monkeypatch.setattr(unicodedata, "unidata_version", "99.0.0")
    text = "".join(map(chr, [*range(0x80, 0x33000), *range(0xE0000, 0xE0200), sys.maxunicode]))
    assert list(stable_repr.as_on_python_3_11([text])) == [repr(text)[1:-1]]


def test_a_fixed_size_list_may_be_null_in_parquet(listed_rows):
    pair = pa.list_(pa.float32(), 2)
    given = [
        {"e": [0.5, 1.0], "r": {"in": [[1.0, 2.0], None]}, "code": "a"},
        {"e": None, "r": None, "code": "b"},
        {"e": [None, 3.0], "r": {"in": []}, "code": "a"},
    ] * 2
    code = pa.dictionary(pa.int32(), pa.string())
    stated = pa.schema({"e": pair, "r": pa.struct({"in": pa.list_(pair)}), "code": code})
    plain = pa.list_(pa.float32())
    written = pa.schema({"e": plain, "r": pa.struct({"in": pa.list_(plain)}), "code": code})
    # As polars does, write plain lists, and give their size only in the Arrow schema.
    out = pa.BufferOutputStream()
    with pq.ParquetWriter(out, written, store_schema=False) as writer:
        writer.write_table(pa.Table.from_pylist(given, written), row_group_size=4)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(stated.serialize())})
    assert listed_rows(out.getvalue().to_pybytes(), "t.parquet") == given


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jsonl", '{"a": "x\\ud83d"}\n{"a": ""}', r"line 1: .*half of a surrogate pair"),
        ("t.jsonl", '{"a": [1, "\\udc99"]}\n{"a": ""}', r"line 1: .*half of a surrogate pair"),
        ("t.jsonl", '{"a": 1}\n{"a": DEEP}', "line 2: its JSON is nested too deeply"),
        ("t.json", '[{"a": 1}, {"a": DEEP}]', "row 2: its JSON is nested too deeply"),
    ],
)
def test_json_that_cannot_be_stored_gets_its_true_cause(name, content, cause, build):
    with pytest.raises(BuildError, match=cause):
        build(content.replace("DEEP", "[" * 10**6 + "]" * 10**6), name)


@pytest.mark.parametrize("code", [b"tiM", b"tiD", b"tin"])
def test_each_kind_of_interval_is_refused_by_its_column(code, listing):
    # pyarrow makes two of these types only from the C interface, whose struct starts with a code.
    struct = (ctypes.c_char_p * 9)()
    pa.int32()._export_to_c(ctypes.addressof(struct))
    struct[0] = code
    interval = pa.DataType._import_from_c(ctypes.addressof(struct))
    out = pa.BufferOutputStream()
    pa.ipc.new_file(out, pa.schema({"wait": pa.list_(interval)})).close()
    with pytest.raises(BuildError, match=r"'wait' has the type \w+_interval, which cannot be"):
        listing(out.getvalue().to_pybytes(), "t.arrow")
