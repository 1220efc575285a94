"""A stored batch gives exactly the bytes, statistics and fingerprints of its rows."""

import random

import numpy as np
import pyarrow as pa
import pytest

from shardwright import BadInputError, formats
from shardwright.formats import row_writers
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.schema import batch_rows, batches, typed_batches
from shardwright.schema.field import Field, list_of
from tests.support import samples

EDGES = [sign * (1 << bits) + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
LEAVES = [
    (Field("", "int"), [0, -(2**63), 2**63 - 1, *EDGES]),
    (Field("", "int", dtype="uint64"), [0, 2**63, 2**64 - 1, *map(abs, EDGES)]),
    (Field("", "int", dtype="int8"), [-128, 0, 127]),
    (Field("", "date"), [-719162, 0, 20000]),
    (Field("", "timestamp", unit="us", zone="UTC"), EDGES),
    (Field("", "label", class_names=("a", "b")), [-1, 0, 1]),
    (Field("", "bool"), [False, True]),
    (Field("", "float"), [0.1, -0.0, 3e38, 1e-50]),
    (Field("", "double"), [0.1, -0.0, float("inf"), float("nan"), 1e-320]),
    (Field("", "text"), ["", "a", "é😀", "x" * 127, "y" * 128, "z" * 17_000]),
    (Field("", "json"), ["{}", '["é"]']),
    (Field("", "bytes"), [b"", b"\xff\0", bytes(200)]),
]


def make_field(rng, name, depth=0):
    """Returns a random field, and a function that makes its values."""
    kind = rng.choice(["leaf", "leaf", "list", "record"] if depth < 4 else ["leaf"])
    if kind == "list":
        element, make_element = make_field(rng, name, depth + 1)
        field = list_of(name, element)

        def make():
            return [make_element() for _ in range(rng.choice([0, 1, 3]))]
    elif kind == "record":
        parts = [make_field(rng, each, depth + 1) for each in rng.sample(["z", "é b", "a"], 2)]
        field = Field(name, "record", children=tuple(child for child, _ in parts))

        def make():
            return {child.name: make_child() for child, make_child in parts}
    else:
        field, values = rng.choice(LEAVES)

        def make():
            return rng.choice(values)

    nulls = rng.choice([0, 0, 0.3, 0.3, 1])
    field = field.replace(name=name, nullable=bool(nulls))
    return field, lambda: None if rng.random() < nulls else make()


def stored(records, fields, layout):
    collector, parts = StatisticsCollector(fields), []
    index = formats.create(*layout, fields).write(map(collector.add, records), parts.append)
    return b"".join(parts), index, collector.fingerprints, collector.statistics().to_dict()


def test_the_extension_is_built():
    assert row_writers.native, "run `pip install -v -e .` to see the compiler's errors"


@pytest.mark.parametrize("seed", range(60))
def test_a_batch_is_stored_as_its_rows_are(seed, monkeypatch):
    rng = random.Random(seed)
    columns = [make_field(rng, name) for name in ["b", "a", "c" * 130][: rng.randint(1, 3)]]
    fields = [field for field, _ in columns]
    rows = [{field.name: make() for field, make in columns} for _ in range(40)]
    schema = pa.schema({field.name: batches.stored_type(field) for field in fields})
    batch = batches.as_stored(pa.RecordBatch.from_pylist(rows, schema), fields)
    mixed = [batch[:3], batch[3:3], rows[3], batch[4:29], *rows[29:31], batch[31:]]
    layout = rng.choice(samples.LAYOUTS)
    for each in {layout, ("tfrecord", "none"), ("avro", "none")}:
        assert stored(mixed, fields, each) == stored(rows, fields, each)
    monkeypatch.setattr(row_writers, "native", None)
    assert stored(mixed, fields, layout) == stored(rows, fields, layout)


@pytest.mark.parametrize("packing", [None, "bytes"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "float64"])
def test_a_batch_of_tensors_is_stored_as_its_rows_are(dtype, packing, monkeypatch):
    def tensor(name, *shape):
        return Field(name, "tensor", shape=shape, dtype=dtype, packing=packing)

    def grid(*shape):
        return rng.integers(-200, 200, shape).astype(dtype)

    rng = np.random.default_rng(0)
    fields = [
        tensor("tokens", None),
        tensor("points", None, 2, 3),
        list_of("pair", "text", shape=(2,)),
        list_of("objects", Field("", "record", children=(tensor("box", 4),)), nullable=True),
        list_of("deep", list_of("", tensor("", 2, 1))),
    ]
    rows = [
        {
            **{"tokens": grid(n % 5), "points": grid(n % 3, 2, 3), "pair": ["a", str(n)]},
            "objects": [{"box": grid(4)} for _ in range(n % 3)] if n % 4 else None,
            "deep": [[grid(2, 1) for _ in range(n % 3)], []][: n % 5],
        }
        for n in range(20)
    ]
    assert batches.can_hold(fields) == (dtype != "float64" or packing == "bytes")
    batch = batch_rows.from_examples(rows, fields)
    (nested,) = typed_batches.grouped([batch], fields, typed_batches.schema(fields), 1 << 20)
    assert batches.as_stored(nested, fields) == batches.as_stored(batch, fields) == batch
    mixed = [batch[:1], batch[1:1], rows[1], batch[2:13], batch[13:]]
    for layout in [("tfrecord", "none"), ("avro", "none")] * batches.can_hold(fields):
        assert stored(mixed, fields, layout) == stored(rows, fields, layout)
        with monkeypatch.context() as patch:
            patch.setattr(row_writers, "native", None)
            assert stored(mixed, fields, layout) == stored(rows, fields, layout)


@pytest.mark.parametrize("name", ["t", "k" * 90])
def test_every_size_of_row_has_the_bytes_and_the_fingerprint_of_python(name):
    """The hash and the Example each change their method with the size."""
    rng, fields = random.Random(0), [Field(name, "text")]
    sizes = [*range(330), *range(1000, 1100), 2043, 2044, 5000]
    rows = [{name: "é"[: n % 2] + "".join(rng.choices("abc", k=n))} for n in sizes]
    rows += [{name: "é"[: 1 - n % 2] + "a" * n} for n in sizes]
    batch, layout = pa.RecordBatch.from_pylist(rows), ("tfrecord", "none")
    assert stored([batches.as_stored(batch, fields)], fields, layout) == stored(
        rows, fields, layout
    )


@pytest.mark.parametrize("layout", [("tfrecord", "none"), ("avro", "none")])
def test_embeddings_stay_float32(layout):
    fields = [list_of("v", "float")]
    rows = [{"v": [n / 4] * (n % 700)} for n in range(900)]
    batch = pa.RecordBatch.from_pylist(rows, pa.schema({"v": pa.list_(pa.float32())}))
    assert stored([batches.as_stored(batch, fields)], fields, layout) == stored(
        rows, fields, layout
    )


@pytest.mark.parametrize(
    ("field", "values", "error"),
    [
        (Field("a", "int", dtype="int8"), [128], BadInputError),
        (Field("a", "label", class_names=("x",)), [1], BadInputError),
        (Field("a", "double"), [2**53 + 1], BadInputError),
        (Field("a", "float"), [1e39], BadInputError),
        (Field("a", "text"), [b"\xff"], BadInputError),
        (
            Field("a", "tensor", dtype="int64", shape=(None, 2)),
            [[[1, 2, 3], [4, 5, 6]]],
            BadInputError,
        ),
        (list_of("a", "int", shape=(2,)), [[1]], BadInputError),
        (Field("a", "int"), [0.5], TypeError),
        (Field("a", "int"), [1, None], TypeError),
        (list_of("a", "int"), [[1, None]], TypeError),
        (Field("a", "record", children=(Field("x", "int"),)), [{"x": 1, "y": 2}], TypeError),
        (Field("a", "record", children=(Field("x", "int"),)), [{"x": None}], TypeError),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(field, values, error):
    with pytest.raises(error):
        formats.create("avro", "none", [field]).write([pa.record_batch({"a": values})], len)
