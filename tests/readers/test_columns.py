"""`batches` and `to_tf` give each column's stored values, with the C decoders and without."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

import shardwright
from shardwright import formats
from shardwright.formats.serialized import Serialized, fast_path
from shardwright.formats.tfrecord import framing
from shardwright.formats.tfrecord.batch_layout import BatchLayout
from shardwright.formats.tfrecord.columns import Columns, nest
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers.view import view_of
from shardwright.schema.field import Field, list_of
from tests.support import rows, samples
from tests.support.nested_fields import comparable, tables
from tests.support.shards import read_backwards, write


def tensor(name, shape, dtype="int16", **details):
    return Field(name, "tensor", shape=shape, dtype=dtype, **details)


def grid(*shape, dtype="int16"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


# Each field, and its value in the example with the number `n`.
REGULAR = {
    Field("id", "int", dtype="uint64"): lambda n: 2**64 - 1 - n,
    Field("label", "label", nullable=True): lambda n: n or None,
    Field("half", "float", dtype="float16", nullable=True): lambda n: n / 2 or None,
    Field("text", "text", nullable=True): lambda n: "é" * n if n != 1 else None,
    tensor("mask", (2,), "bool"): lambda n: grid(2, dtype="bool"),
    tensor("hashes", (2,), "uint64"): lambda n: grid(2, dtype="uint64"),
    tensor("tokens", (None,)): grid,
    tensor("points", (None, 2), "float64", packing="bytes"): lambda n: grid(n, 2, dtype="float64"),
    list_of("boxes", tensor("", (2, 2), "float32")): lambda n: [grid(2, 2, dtype="float32")] * n,
    list_of("pair", "int", shape=(2,)): lambda n: [n, -n],
    list_of("keyed", "text", shape=(2,), packing="keyed"): lambda n: [str(n), ""],
    list_of("deep", list_of("", list_of("", "double"))): lambda n: [[[0.1] * n] * (n % 2), []],
}
IRREGULAR = {
    tensor("free", (None, None), packing="zlib"): lambda n: grid(n + 1, 2 + n % 2),
    tensor("columns", (2, None)): lambda n: grid(2, n + 1),
    list_of("strips", tensor("", (2, None, 3), packing="bytes")): lambda n: [
        grid(2, 1, 3),
        grid(2, n + 1, 3),
    ][: n + 1],
    list_of("ids", tensor("", (None,), packing="zlib")): lambda n: [grid(n), grid(1)][:n],
    tensor("fixed", (2,)): lambda n: grid(2),
    list_of("pair", "int", shape=(2,)): lambda n: [n, -n],
}
NULLS = {
    tensor("maybe", (2,), nullable=True): lambda n: grid(2) if n else None,
    list_of("pair", "int", shape=(2,), nullable=True): lambda n: [n, -n] if n else None,
}
STEPS = {
    Field("id", "int"): int,
    list_of("times", "double", packing="steps"): lambda n: [0.1] * n,
    list_of("points", list_of("", "float"), packing="steps"): lambda n: [[0.5] * n, []],
}


def table_of(kinds):
    return tuple(kinds), [{f.name: value(n) for f, value in kinds.items()} for n in range(5)]


def expected_examples(fields, examples):
    columns = Columns(fields)
    paths = [column.path for column in columns.all]
    return comparable([nest(zip(paths, columns.split(each), strict=True)) for each in examples])


def unbatched(batch):
    if not isinstance(batch, dict):
        return list(batch)
    columns = zip(*map(unbatched, batch.values()), strict=True)
    return [dict(zip(batch, values, strict=True)) for values in columns]


def examples_in(batches):
    return comparable(list(itertools.chain.from_iterable(map(unbatched, batches))))


def check_batches(dataset, fields, examples, uses_c=True):
    expected = expected_examples(fields, examples)
    assert examples_in(dataset.batches(3)) == expected
    assert examples_in(dataset[::-2].batches(2)) == expected[::-2]
    assert comparable([view_of(dataset).read(n) for n in range(len(dataset))]) == comparable(
        examples
    )
    if uses_c:  # `batches` would hide a decoder that gave up.
        view, layout = view_of(dataset), BatchLayout(fields, fields)
        arrays = view.selection.column_decoder().decode(view.read_serialized(np.arange(len(view))))
        ours, general = layout.batch(arrays), layout.batch(layout.from_examples(examples))
        ours.validate(full=True)
        assert ours.schema == general.schema
        assert comparable(ours.to_pylist()) == comparable(general.to_pylist())


def check_tensorflow(dataset, fields, examples):
    expected = expected_examples(fields, examples)
    assert comparable(list(map(samples.as_python, dataset.to_tf()))) == expected
    assert examples_in(map(samples.as_python, dataset.to_tf(batch_size=2))) == expected


def has_null_tensors(fields, is_in_null=False):
    return any(
        (field.kind == "tensor" and (field.nullable or is_in_null))
        or has_null_tensors(
            field.children, field.kind == "record" and (field.nullable or is_in_null)
        )
        for field in fields
    )


@pytest.mark.parametrize("name", formats.NAMES)
@settings(max_examples=40)
@given(table=tables())
def test_batches_of_generated_tables(tmp_path_factory, name, table):
    dataset = rows.store(tmp_path_factory.mktemp("t"), *table, name)
    check_batches(dataset, *table, uses_c=name != "avro" or not has_null_tensors(table[0]))
    last = table[0][-1]
    alone = shardwright.open(dataset.path, features=[last.name])
    every = expected_examples(*table)
    for found, whole in zip(examples_in(alone.batches(2)), every, strict=True):
        assert last.name in found
        assert found == {key: whole[key] for key in found}


@settings(max_examples=4)
@given(table=tables())
def test_tensors_of_generated_tables(tmp_path_factory, table):
    """Single examples come from TensorFlow's parser, and batches from ours."""
    check_tensorflow(rows.store(tmp_path_factory.mktemp("t"), *table), *table)


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
@pytest.mark.parametrize("kinds", [REGULAR, IRREGULAR, NULLS, STEPS])
def test_tensors_and_unusual_lists(tmp_path, name, kinds):
    table = table_of(kinds)
    dataset = rows.store(tmp_path, *table, name)
    check_batches(dataset, *table, uses_c=kinds is not (NULLS if name == "avro" else STEPS))
    check_tensorflow(dataset, *table)
    spec = dataset.to_tf(batch_size=2).element_spec
    assert "pair" not in spec or spec["pair"].shape.as_list() == [None, 2]


@pytest.mark.parametrize("name", formats.NAMES)
@pytest.mark.parametrize("kinds", [REGULAR, IRREGULAR])
def test_the_results_are_the_same_without_the_c_extension(tmp_path, monkeypatch, name, kinds):
    for module in ("avro.native", "tfrecord.example"):
        monkeypatch.setattr(f"shardwright.formats.{module}.fast_path", None)
    dataset = rows.store(tmp_path, *table_of(kinds), name)
    assert view_of(dataset).selection.column_decoder() is None
    check_batches(dataset, *table_of(kinds), uses_c=False)


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_c_never_accepts_a_changed_record_with_other_values_than_python(tmp_path, name):
    # In TFRecord, Python would put the filler in place of a value whose flag has changed to null.
    # An Avro record is always our own, so only its checksum vouches for a tensor's shape.
    kinds = {
        field: value
        for field, value in REGULAR.items()
        if (field.kind != "tensor" if name == "avro" else not field.nullable)
    }
    fields, examples = table_of({**kinds, Field("flag", "bool"): bool})
    view, layout = (
        view_of(rows.store(tmp_path, fields, examples, name)),
        BatchLayout(fields, fields),
    )
    (valid,), _ = view.read_serialized(np.array([2])).take(np.array([0]))
    start, stop = view.read_serialized(np.array([2])).spans[0, 1:]
    decoder, random, accepted = view.selection.column_decoder(), np.random.default_rng(0), 0
    avro = formats.create("avro", "none", fields)
    for _ in range(1000):
        record = bytearray(valid[start:stop])
        record[random.integers(len(record))] ^= 1 << random.integers(8)
        arrays = decoder.decode(Serialized([record], np.array([[0, 0, len(record)]])))
        if arrays:
            accepted += 1
            if name == "avro":
                data, index = write(avro, [bytes(record)])
                general = read_backwards(avro, data, index)
            else:
                general = [ExampleCodec(fields).decode(bytes(record))]
            expected = layout.batch(layout.from_examples(general)).to_pylist()
            assert comparable(layout.batch(arrays).to_pylist()) == comparable(expected)
    assert 50 < accepted < 950


def test_c_parses_one_changed_record_as_protobuf_does(monkeypatch):
    fields, examples = table_of(REGULAR)
    codec, random = ExampleCodec(fields), np.random.default_rng(0)
    changed = [bytearray(codec.encode(examples[2])) for _ in range(500)]
    for record in changed:
        record[random.integers(len(record))] ^= 1 << random.integers(8)

    def outcome(record):
        try:
            return comparable(codec.decode(bytes(record)))
        except formats.DamageError as error:
            return str(error)

    with_c = list(map(outcome, changed))
    monkeypatch.setattr("shardwright.formats.tfrecord.example.fast_path", None)
    pairs = list(zip(with_c, map(outcome, changed), strict=True))
    assert all(ours == theirs or type(ours) is type(theirs) is str for ours, theirs in pairs)
    assert 20 < sum(isinstance(each, dict) for each in with_c) < 480


def test_c_checks_every_byte_of_the_framing():
    valid = b"".join(part for size in (0, 5, 21) for part in framing.frame(bytes(range(size))))
    assert framing.split(valid).spans[:, 1:].tolist() == [[12, 12], [28, 33], [49, 70]]
    for at in range(len(valid)):
        assert framing.split(valid[:at] + bytes([valid[at] ^ 4]) + valid[at + 1 :]) is None
        assert at in (0, 16, 37) or framing.split(valid[:at]) is None


def test_c_finds_the_ends_of_the_records_that_python_finds(monkeypatch):
    valid = b"".join(part for size in (0, 5, 21) for part in framing.frame(bytes(size)))
    flipped = [valid[:at] + bytes([valid[at] ^ 4]) + valid[at + 1 :] for at in range(len(valid))]
    files = [valid, *flipped, *(valid[:at] for at in range(len(valid)))]

    def outcome(data):
        ends = []
        try:
            ends.extend(framing.record_ends(data))
        except formats.DamageError as error:
            ends.append(str(error))
        return ends

    with_c = list(map(outcome, files))
    assert with_c[0] == [16, 37, 74]
    monkeypatch.setattr(framing, "fast_path", None)
    assert with_c == list(map(outcome, files))


def test_the_c_extension_is_built():
    assert fast_path, "run `pip install -v -e .` to see the compiler's errors"
