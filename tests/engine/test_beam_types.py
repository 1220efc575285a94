"""`WriteDataset` takes Beam's rows and Arrow batches, and infers their features."""

import collections
import dataclasses
import datetime
import decimal
import typing
import uuid
import zoneinfo

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils.timestamp import Timestamp

import shardwright
from shardwright import BuildError, WriteDataset
from shardwright.engine import beam_schema
from shardwright.formats import manifest
from shardwright.pipelines import verify
from shardwright.schema.field import Field, list_of
from shardwright.writer.keyed.elements import NO_KEY, unpack
from shardwright.writer.keyed.inferring import Inferrer
from tests.support import samples
from tests.support.tfds_builders import F


class Item(typing.NamedTuple):
    sku: str
    count: np.int32


class Order(typing.NamedTuple):
    id: int
    note: str | None
    price: float
    items: list[Item]
    gift: Item | None
    scores: typing.Mapping[str, float]
    placed: Timestamp


class Pair(typing.NamedTuple):
    id: int
    text: str


class Keyed(typing.NamedTuple):
    key: str
    example: dict


@dataclasses.dataclass
class Customer:
    id: int
    born: datetime.date | None


def write(folder, elements, *features, hint=None, workers=1, **options):
    with beam.Pipeline("FnApiRunner", PipelineOptions([], direct_num_workers=workers)) as root:
        create = beam.Create(elements)
        (
            root
            | (create.with_output_types(hint) if hint else create)
            | WriteDataset(folder, "d", *features, **options)
        )
    return f"{folder}/d/{options.get('format', 'tfrecord')}/1.0.0"


def read(path, split=None):
    return sorted(shardwright.open(path, split), key=lambda example: example["id"])


def test_a_named_tuple_gives_its_own_features(tmp_path):
    placed = datetime.datetime(2024, 5, 6, 7, 8, 9, 10, datetime.UTC)
    stamp = Timestamp.from_utc_datetime(placed)
    orders = [
        Order(0, None, 0.1, [], None, {}, stamp),
        Order(1, "é", 1e300, [Item("a", 2)], Item("b", 1), {"x": 0.1}, stamp),
    ]
    path = write(tmp_path, orders)
    assert read(path) == [
        {**orders[0]._asdict(), "placed": placed},
        {
            **orders[1]._asdict(),
            "items": [{"sku": "a", "count": 2}],
            "gift": {"sku": "b", "count": 1},
            "placed": placed,
        },
    ]
    assert verify.run(path).ok
    assert tfds.builder_from_directory(path).info.features["gift"]["count"].np_dtype == np.int32


def test_a_named_tuple_of_two_fields_is_a_row_unless_it_holds_one(tmp_path):
    row = {"id": 7, "text": "a"}
    assert read(write(tmp_path, [Pair(7, "a")] * 2)) == [row] * 2
    assert unpack(Pair(7, "a"), row.keys()) == (NO_KEY, row)
    assert unpack(Keyed("k", row), row.keys()) == ("k", row)


def test_the_schema_is_read_from_the_type_of_the_elements():
    def written(*hints):
        found = beam_schema.shared_fields(hints)
        return {name: field and (field.kind, field.nullable) for name, field in found.items()}

    root = beam.Pipeline("FnApiRunner") | beam.Create([1])
    rows = root | beam.Map(lambda n: (n, beam.Row(a=n / 2, b=n or None, c=[n], d=object())))
    assert written(rows.element_type) == {
        "a": ("double", False),
        "b": ("int", True),
        "c": ("list", False),
        "d": None,
    }
    assert written(Customer) == {"id": ("int", False), "born": ("date", True)}
    assert written(collections.namedtuple("Untyped", "a b")) == {"a": None, "b": None}
    assert written(Customer, Item) == written(typing.Any) == written(dict) == {}


@pytest.mark.parametrize("format_name", ["tfrecord", pytest.param("avro", marks=pytest.mark.slow)])
def test_rows_without_a_schema_keep_their_values_on_any_workers(format_name, tmp_path):
    paris = zoneinfo.ZoneInfo("Europe/Paris")
    rows = [
        {
            "id": n,
            "late_null": None if n == 39 else n,
            "number": n / 4 if n % 2 else n,
            "data": b"\xff\0" * n,
            "vector": np.full(n % 3, 0.1, np.float32),
            "when": datetime.datetime(2024, 10, 27, n % 24, tzinfo=paris),
            "exact": pd.Timestamp(n),
            "wait": datetime.timedelta(-n, n),
            "amount": decimal.Decimal(n) / 8,
            "uuid": uuid.UUID(int=n),
            "arguments": {"city": "Paris"} if n else {"n": 1},
            "point": {"x": n, "tags": ["a"] * (n % 2)},
        }
        for n in range(40)
    ]
    elements = [beam.Row(**row) for row in rows]
    path = write(tmp_path / "one", elements, hint=typing.Any, format=format_name)
    assert read(path) == [row | {"vector": row["vector"].tolist()} for row in rows]
    assert [field.name for field in manifest.load(path).fields if field.nullable] == ["late_null"]
    other = write(tmp_path / "two", rows[::-1], hint=typing.Any, format=format_name, workers=3)
    assert samples.contents(other) == samples.contents(path)


def test_arrow_batches_and_tables_give_their_schema(tmp_path):
    count = 80
    table = pa.table(
        {
            "id": pa.array(range(count), pa.int32()),
            "city": pa.array(["Oslo", "Rome"] * (count // 2)).dictionary_encode(),
            "late_null": pa.array([*range(count - 1), None]),
            "at": pa.array(range(count), pa.timestamp("ms", "UTC")),
            "day": pa.array(range(count), pa.date32()),
            "vector": pa.array([[0.5, n] for n in range(count)], pa.list_(pa.float32(), 2)),
            "point": pa.array([{"x": n} if n % 2 else None for n in range(count)]),
        }
    )
    rare = table.append_column("price", pa.array([decimal.Decimal("1.50")] * count)).append_column(
        "map", pa.array([{"k": n} for n in range(count)], pa.map_(pa.string(), pa.int8()))
    )
    for name, given in {"plain": table, "rare": rare}.items():
        path = write(tmp_path / name, [given[:40].to_batches()[0], given[:0], given[40:]])
        assert read(path) == given.to_pylist(maps_as_pydicts="strict")
        nullable = [field.name for field in manifest.load(path).fields if field.nullable]
        assert nullable == ["late_null", "point"]


def test_an_arrow_schema_declares_the_features_and_where_nulls_may_be(tmp_path):
    tags = pa.list_(pa.field("item", pa.string(), nullable=False))
    schema = pa.schema([pa.field("id", pa.int16(), nullable=False), pa.field("tags", tags)])
    rows = [{"id": 0, "tags": None}, {"id": 1, "tags": ["a"]}]
    path = write(tmp_path, rows, schema)
    assert read(path) == rows
    assert manifest.load(path).fields == (
        Field("id", "int", dtype="int16"),
        list_of("tags", "text", nullable=True),
    )


def test_batches_and_dicts_give_the_same_dataset_for_the_same_features(tmp_path):
    features = {"id": np.int64, "kind": F.ClassLabel(names=["a", "b"]), "x": np.float64}
    rows = [{"id": n, "kind": n % 2, "x": n / 7} for n in range(80)]
    named = [row | {"kind": "ab"[row["kind"]]} for row in rows[40:]]
    batches = list(map(pa.RecordBatch.from_pylist, [rows[:40], named]))
    paths = write(tmp_path / "rows", rows, features), write(tmp_path / "arrow", batches, features)
    assert samples.contents(paths[0]) == samples.contents(paths[1])
    assert read(paths[1]) == rows


def test_an_update_has_the_stored_features(tmp_path):
    write(tmp_path, [(0, {"id": 0, "x": None, "y": 0.5}), (1, {"id": 1, "x": 1, "y": None})])
    path = write(tmp_path, [(1, {"x": None, "id": 1, "y": 2})], update=True)
    assert read(path) == [{"id": 0, "x": None, "y": 0.5}, {"id": 1, "x": None, "y": 2.0}]


def test_an_empty_split_is_named_and_the_others_are_written(tmp_path, caplog):
    with beam.Pipeline("FnApiRunner") as root:
        rows = root | beam.Create([Customer(1, None)])
        splits = {"test": rows | beam.Filter(lambda _: False), "train": rows}
        splits | WriteDataset(tmp_path, "d")
    path = f"{tmp_path}/d/tfrecord/1.0.0"
    assert list(tfds.builder_from_directory(path).info.splits) == ["train"]
    assert read(path, "train") == [{"id": 1, "born": None}]
    assert "Split test is empty" in caplog.text


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([], "no value from which to infer"),
        ([3], "takes rows, .* and not 3"),
        ([{"x": {1, 2}}], "No feature can be inferred for 'x'"),
        ([{"x": {1: 2}}], "keys of .* must be str"),
        ([pa.table({"x": [1]}), pa.table({"x": ["1"]})], "'x' is int in one place and text"),
    ],
)
def test_what_has_no_features_says_why(elements, message):
    def infer():
        inferrer = Inferrer({})
        for element in elements:
            inferrer.add(element)
        inferrer.flush()
        inferrer.types.fields({})

    with pytest.raises(BuildError, match=message):
        infer()


@pytest.mark.parametrize(
    ("elements", "features", "message"),
    [
        ([Item("a", 2**40)], None, "count, 1099511627776, does not fit in int32"),
        ([Item(None, 1)], None, "'sku' takes str, not null"),
        ([pa.table({"y": range(40)})], {"x": np.int64}, r"has the columns \['y'\], not \['x'\]"),
        ([pa.table({"x": [0.5] * 40})], {"x": np.int64}, "0.5 does not fit in int64.* 'x'"),
    ],
)
def test_a_value_that_does_not_fit_names_its_feature(elements, features, message, tmp_path):
    with pytest.raises(BuildError, match=message):
        write(tmp_path, elements, features)
