"""JSON Lines, Parquet and Avro."""

import datetime
import decimal
import json
import uuid

import fastavro
import numpy as np
import pandas
import pyarrow as pa
import pytest

from shardwright import BuildError, UsageError
from shardwright.sources.base import input_files
from shardwright.sources.table import json_lines, json_values
from tests.support import samples
from tests.support.table_files import NESTED, TYPED, avro, lines, parquet

BOTH = pytest.mark.parametrize("name", ["tfrecord", "avro"])


@BOTH
@pytest.mark.parametrize("block_size", [1, 1 << 20])
def test_json_comes_back_exactly(name, block_size, rows, monkeypatch):
    monkeypatch.setattr(json_lines, "BLOCK_SIZE", block_size)
    assert repr(rows(lines(NESTED), "t.jsonl", config=name)) == repr(NESTED)


def test_stock_tfds_reads_exact_values_and_tells_null_from_them(build):
    first, null, last = samples.through_tfds(build(lines(NESTED), "t.jsonl"))
    assert (first["id"], first["price"], last["price"]) == (2**62 + 1, 0.1, 1e-310)
    assert (first["ok"], first["ok_is_null"], null["ok_is_null"]) == (False, False, True)
    assert (first["tags"], first["tags_is_null"], null["tags_is_null"]) == ([], False, True)
    assert (last["tags"], last["tags_item_is_null"]) == ([b"x", b""], [False, True])
    assert first["owner"]["pets"]["toys"] == [[[1], []]]
    assert first["a b/é"] == b"2024-01-01"


def test_a_json_type_fits_the_whole_file(rows, monkeypatch):
    monkeypatch.setattr(json_lines, "BLOCK_SIZE", 500)
    early = [{"late": None, "real": n, "huge": n} for n in range(300)]
    found = rows(lines([*early, {"late": "x", "real": 0.5, "huge": 2**70, "new": 1}]), "t.jsonl")
    assert repr(found[1]) == repr({"late": None, "real": 1.0, "huge": 1, "new": None})
    assert found[-1] == {"late": "x", "real": 0.5, "huge": 2**70, "new": 1}


def test_bad_json_is_named_by_line(build):
    content = '{"a": 1}\n\n{"a": \n[1]\n{"a": 1, "a": 2}\n{"a": 1e999}\n{"a": 2}\n'
    result = build(content, "t.jsonl", on_error="skip")
    assert samples.examples(result) == [{"a": 1}, {"a": 2}]
    assert [reason[:6] for _, reason in result.skipped] == [f"line {n}" for n in (3, 4, 5, 6)]


@BOTH
def test_parquets_types_come_back_exactly(name, rows):
    table = pa.table({key: pa.array([value, None], of) for key, (of, value) in TYPED.items()})
    expected = [{key: value for key, (_, value) in TYPED.items()}, dict.fromkeys(TYPED)]
    assert repr(rows(parquet(table), "t.parquet", config=name)) == repr(expected)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "one row group", "avro"])
def test_one_file_is_split_evenly_over_shards_in_its_order(kind, build):
    records = [{"n": n, "text": f"row {n:05}"} for n in range(9000)]
    content = {
        "csv": lambda: "n,text\n" + "".join(f"{r['n']},{r['text']}\n" for r in records),
        "jsonl": lambda: lines(records),
        "parquet": lambda: parquet(pa.Table.from_pylist(records), row_group_size=700),
        "one row group": lambda: parquet(pa.Table.from_pylist(records)),
        "avro": lambda: avro({"n": "long", "text": "string"}, records, codec="deflate"),
    }[kind]()
    result = build(content, "table", num_shards=7)
    assert samples.examples(result) == records
    sizes = [path.stat().st_size for path in samples.shard_paths(result.path)]
    assert len(sizes) == 7
    assert max(sizes) < 1.1 * min(sizes)
    assert samples.examples(build(content, "table", max_examples_per_split=5)) == records[:5]


def test_hugging_faces_embedded_images(rows):
    table = pa.table({"image": [{"bytes": samples.jpeg(), "path": None}]})
    assert rows(parquet(table), "t.parquet", image_column="image") == [{"image": samples.jpeg()}]


def logical(of, name, **more):
    return {"type": of, "logicalType": name, **more}


AVRO = {
    "first": (["null", "long"], 2**63 - 1, None),
    "last": (["string", "null"], None, ""),
    "real": (["float", "double"], 0.5, 0.1),
    "either": (["string", "long"], "1", 1),
    "suit": ({"type": "enum", "name": "Suit", "symbols": ["A", "B"]}, "A", "B"),
    "again": ({"type": "array", "items": "Suit"}, [], ["B"]),
    "map": ({"type": "map", "values": ["null", "double"]}, {}, {"k": None, "é": 0.1}),
    "fixed": ({"type": "fixed", "name": "Two", "size": 2}, b"\0\xff", b"ab"),
    "day": (logical("int", "date"), datetime.date(1969, 1, 1), datetime.date(2000, 1, 1)),
    "at": (
        logical("long", "timestamp-micros"),
        *(datetime.datetime(year, 1, 1, 0, 0, 0, 1, datetime.UTC) for year in (1900, 2999)),
    ),
    "money": (
        logical("bytes", "decimal", precision=9, scale=2),
        *map(decimal.Decimal, ["1.10", "-0.01"]),
    ),
    "uuid": (logical("string", "uuid"), uuid.UUID(int=1), uuid.UUID(int=2)),
    "nothing": ("null", None, None),
}


@pytest.mark.parametrize(
    ("name", "codec"),
    [("tfrecord", c) for c in ("null", "deflate", "snappy")]
    + [("avro", c) for c in ("zstandard", "bzip2", "xz")],
)
def test_avros_types_and_codecs_come_back_exactly(name, codec, rows):
    records = [{key: each[n] for key, each in AVRO.items()} for n in (1, 2)]
    content = avro({key: each[0] for key, each in AVRO.items()}, records, codec=codec)
    assert repr(rows(content, "t.avro", config=name)) == repr(records)


@pytest.mark.parametrize(
    ("of", "value", "why"), [(["null", "R"], None, "recursive"), (["bytes", "long"], 1, "union")]
)
def test_a_schema_that_cannot_be_stored_is_refused_by_field(of, value, why, build):
    with pytest.raises(BuildError, match=rf"t\.avro: the field 'next' .*{why}"):
        build(avro({"next": of}, [{"next": value}]), "t.avro", on_error="skip")


def test_a_file_with_no_records_adds_none(build, tmp_path):
    files = {"a.avro": avro({"n": "long"}, []), "b.avro": avro({"n": "long"}, [{"n": 1}])}
    assert samples.examples(build(samples.write_files(tmp_path / "in", files))) == [{"n": 1}]
    with pytest.raises(BuildError, match="has no rows"):
        build(tmp_path / "in/a.avro")


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_a_truncated_file_is_named_and_can_be_skipped(kind, build, tmp_path):
    records = [{"n": n} for n in range(99)]
    whole = (
        parquet(pa.Table.from_pylist(records))
        if kind == "parquet"
        else avro({"n": "long"}, records)
    )
    source = samples.write_files(tmp_path / "in", {f"a.{kind}": whole, f"b.{kind}": whole[:-30]})
    with pytest.raises(BuildError, match=rf"in/b\.{kind}: truncated or corrupt"):
        build(source)
    assert samples.examples(build(source, on_error="skip")) == records


def test_avros_own_test_files(shared_data, rows):
    folder = shared_data / "avro"
    weather = [json.loads(line) for line in (folder / "weather.json").read_text().splitlines()]
    for path in sorted(folder.glob("*.avro")):
        if path.name == "syncInMeta.avro":  # Its header is beyond fastavro.
            assert [row["ID"] for row in rows(path)] == list(range(1, 6002))
            continue
        with path.open("rb") as file:
            expected = weather if path.name.startswith("weather") else list(fastavro.reader(file))
        assert rows(path) == expected


def test_a_named_range_index_of_pandas_is_a_column(rows):
    frame = pandas.DataFrame({"n": range(7)}, pandas.RangeIndex(30, 9, -3, name="id"))
    found = rows(frame.to_parquet(row_group_size=4), "t.parquet", num_shards=3)
    assert found == frame.reset_index().to_dict("records")


def test_times_beside_a_nested_column_of_nulls(listed_rows):
    day = datetime.date(1970, 1, 3)
    content = parquet(pa.table({"a": [[{"on": day, "x": None}] * 3, []]}))
    assert listed_rows(content, "t.parquet") == [{"a": [{"on": 2, "x": None}] * 3}, {"a": []}]


def test_arrows_views_and_extension_types(build):
    pairs = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    tensors = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.int8(), [2, 1], permutation=[0, 1]), pairs
    )
    table = pa.table({"view": pa.array(["a", None], pa.string_view()), "grid": tensors})
    result = build(parquet(table), "t.parquet")
    assert samples.examples(result) == [
        {"view": "a", "grid": [1, 2]},
        {"view": None, "grid": [3, 4]},
    ]
    assert "'grid' holds tensors" in result.notes[0]


@pytest.mark.parametrize(
    ("column", "why"),
    [
        (pa.array([1], pa.timestamp("us", "Mars/Olympus")), "unknown time zone"),
        (pa.StructArray.from_arrays([[1], [2]], ["x", "x"]), "two fields named 'x'"),
    ],
)
def test_a_parquet_column_that_could_not_be_read_back_is_refused(column, why, build):
    with pytest.raises(BuildError, match=rf"t\.parquet: the column 'a' has .*{why}"):
        build(parquet(pa.table({"a": column})), "t.parquet")


@pytest.mark.parametrize(
    ("declared", "cell", "config"),
    [
        ("date", "%d", "tfrecord"),
        ("date?", "%d", "avro"),
        ({"map": "date?"}, '{"k": %d}', "avro"),
        ({"list": "time[ms]"}, "[%d]", "tfrecord"),
    ],
)
def test_a_time_that_needs_over_32_bits_is_a_bad_row(declared, cell, config, build, tmp_path):
    (schema := tmp_path / "schema").write_text(json.dumps({"a": declared}))
    lines = "".join(f'{{"a": {cell % value}}}\n' for value in (2**31 - 1, 2**32))
    with pytest.raises(BuildError, match=r"t\.jsonl: line 2: its a, 4294967296, does not fit"):
        build(lines, "t.jsonl", schema=str(schema), config=config)


@pytest.mark.parametrize(
    ("declared", "cell"),
    [("decimal", "true"), ({"map": "text"}, '["ab"]'), ({"map": "text"}, '[{"a": 1}]')],
)
def test_a_value_of_another_kind_is_a_bad_row(declared, cell, listed_rows, tmp_path):
    (schema := tmp_path / "schema").write_text(json.dumps({"a": declared}))
    (error,) = listed_rows(f'{{"a": {cell}}}', "t.jsonl", schema=str(schema))
    assert str(error).startswith("line 1: feature 'a' takes")


@pytest.mark.parametrize(
    "column",
    [pa.array([uuid.UUID(int=7).bytes], pa.uuid()), pa.array([7], pa.decimal32(3, 0))],
    ids=["uuid", "decimal32"],
)
def test_classes_of_a_type_that_arrow_cannot_hash(column, rows, listing, tmp_path):
    content, names = parquet(pa.table({"a": column})), ["other", str(column[0].as_py())]
    with pytest.raises(UsageError, match="cannot hold classes"):
        listing(content, "t.parquet", label_column="a")
    (schema := tmp_path / "schema").write_text(json.dumps({"a": {"label": names}}))
    assert rows(content, "t.parquet", schema=str(schema)) == [{"a": 1}]


def test_a_timestamp_whose_local_time_pandas_cannot_hold(rows):
    table = pa.table({"a": pa.array([2**63 - 1], pa.timestamp("ns", "Asia/Tokyo"))})
    assert rows(parquet(table), "t.parquet") == [{"a": np.datetime64(2**63 - 1, "ns")}]


def test_a_schema_changes_no_value_of_a_typed_file(rows, tmp_path):
    schema = tmp_path / "schema"
    schema.write_text('{"a": "bytes?"}')
    assert rows('{"a": ""}', "t.jsonl", schema=str(schema)) == [{"a": b""}]
    schema.write_text('{"a": "json"}')
    with pytest.raises(UsageError, match="'a' holds times"):
        rows(parquet(pa.table({"a": [[datetime.date.min]]})), "t.parquet", schema=str(schema))


def test_a_decimal_past_its_stated_precision_is_not_rounded(rows):
    records = [{"a": decimal.Decimal("1234567.89")}]
    content = avro({"a": logical("bytes", "decimal", precision=9, scale=2)}, records)
    assert rows(content.replace(b'"precision": 9', b'"precision": 4'), "t.avro") == records


def test_keys_are_counted_over_the_whole_file(build, monkeypatch):
    monkeypatch.setattr(json_lines, "BLOCK_SIZE", 1)
    monkeypatch.setattr(json_values, "_MAX_COLUMNS", 3)
    with pytest.raises(BuildError, match="over 3 different keys"):
        build(lines({key: 1} for key in "abcd"), "t.jsonl")


def test_a_large_avro_block_is_checked_before_any_of_it_is_used(build, rows, monkeypatch):
    monkeypatch.setattr("shardwright.formats.avro.table.BLOCK_SIZE", 1)
    records = [{"n": n} for n in range(9)]
    content = avro({"n": "long"}, records)
    assert rows(content, "t.avro", num_shards=2) == records
    with pytest.raises(BuildError, match="left over after its records"):
        build(content.replace(b"\x12\x12\0\2", b"\x10\x12\0\2"), "t.avro")


def test_files_whose_types_clash_or_that_have_no_columns_are_named(build, tmp_path):
    files = {f"{value}.parquet": parquet(pa.table({"a": [value]})) for value in (1, "x")}
    with pytest.raises(BuildError, match=r"x\.parquet differs.*'a' is int .* text"):
        build(samples.write_files(tmp_path / "in", files))
    with pytest.raises(BuildError, match=r"t\.jsonl has no columns"):
        build("{}\n", "t.jsonl")


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_a_row_keeps_its_matrix_when_a_split_starts_inside_a_batch(name, listing):
    grids = np.random.default_rng(0).integers(-128, 128, (60, 2, 3)).tolist()
    of = pa.list_(pa.list_(pa.int8(), 3), 2)
    table = pa.table({"n": range(60), "grid": pa.array(grids, of)})
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    data = parquet(table) if name == "t.parquet" else sink.getvalue().to_pybytes()
    found, loaded = listing(data, name, "train=0.4,test=0.3,val=0.3"), {}
    for item in found.items:
        for batch in found.loader.load_batches(item, input_files(listing.root, item)):
            loaded |= {row["n"]: row["grid"] for row in batch.to_pylist()}
    assert loaded == dict(enumerate(grids))
