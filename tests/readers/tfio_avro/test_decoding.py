"""Both decoders and schema resolution, against what was written and against fastavro."""

import io
import itertools

import fastavro
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.formats.avro import arrays, types
from shardwright.formats.avro.container import encode_long
from shardwright.formats.avro.decoding import Decoder, Encoded, UndecodableError
from shardwright.readers.tfio_avro import evolution
from tests.readers.tfio_avro.files import array, enum, mapping, record

VALUES = {
    "null": st.none(),
    "boolean": st.booleans(),
    "int": st.integers(-(2**31), 2**31 - 1),
    "long": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(width=32, allow_nan=False),
    "double": st.floats(allow_nan=False),
    "bytes": st.binary(max_size=20),
    "string": st.text("aé\0", max_size=20),
    "fixed": st.binary(min_size=3, max_size=3),
    "enum": st.sampled_from("ABC"),
}
WIDER = {"int": "long", "long": "double", "float": "double"}


@st.composite
def tables(draw, plain):
    """A schema, a later version of it, and rows. Each value of a `plain` schema takes bytes."""
    names = (f"N{number}" for number in itertools.count())

    def fields(depth):
        drawn = {f"f{n}": a_type(depth) for n in range(draw(st.integers(int(plain), 3)))}
        old = {name: each[0] for name, each in drawn.items()}
        new = {name: each[1] for name, each in reversed(drawn.items()) if draw(st.integers(0, 4))}
        return old, new, {name: each[2] for name, each in drawn.items()}

    def a_type(depth, in_union=False):
        kinds = [kind for kind in VALUES if kind != "null" or not (plain or in_union)]
        nested = ["record", "array", "map"] + ([] if in_union else ["union"] * 2)
        kind = draw(st.sampled_from(nested if depth and draw(st.integers(0, 2)) else kinds))
        name = next(names)
        if kind == "record":
            old, new, values = fields(depth - 1)
            new["added"] = array("string"), {"default": ["new"]}
            return record(name, **old), record(name, **new), st.fixed_dictionaries(values)
        if kind in ("array", "map"):
            old, new, values = a_type(depth - 1)
            if kind == "array":
                return array(old), array(new), st.lists(values, max_size=3)
            return mapping(old), mapping(new), st.dictionaries(VALUES["string"], values, max_size=3)
        if kind == "union":
            old, new, values = a_type(depth - 1, in_union=True)
            more = draw(st.sampled_from([["null"], [], ["null", "boolean"], ["boolean"]]))
            more = [each for each in more if each != old]
            orders = (draw(st.permutations([each, *more])) for each in (old, new))
            return *orders, st.one_of(values, *(VALUES[each] for each in more))
        if kind == "enum":
            return enum(*"ABC", name=name), enum(*"CDAB", name=name), VALUES[kind]
        if kind == "fixed":
            return *[{"type": "fixed", "name": name, "size": 3}] * 2, VALUES[kind]
        return kind, WIDER.get(kind, kind) if draw(st.booleans()) else kind, VALUES[kind]

    old, new, values = fields(3)
    rows = st.lists(st.fixed_dictionaries({**values, "id": VALUES["long"]}), min_size=1, max_size=6)
    return record(**old, id="long"), record(**new), draw(rows)


def encoded(schema, rows):
    out, parsed = io.BytesIO(), fastavro.parse_schema(schema)
    for row in rows:
        fastavro.schemaless_writer(out, parsed, row)
    return out.getvalue()


def from_arrow(value, of):
    """As fastavro gives it."""
    if value is None:
        return None
    if of.kind == "union":
        held = [value] if len(of.options) == 1 else value.values()
        return next(
            from_arrow(v, o) for v, o in zip(held, of.options, strict=True) if v is not None
        )
    if of.kind == "record":
        return {each.name: from_arrow(value[each.name], each.type) for each in of.members}
    if of.kind in ("array", "map"):
        items = [from_arrow(item, of.items) for item in value]
        return items if of.kind == "array" else {item["key"]: item["value"] for item in items}
    return value.decode() if of.kind in ("string", "enum") else value


def prepared(schema, reader_schema=None):
    writer, reader = types.parse(schema), types.parse(reader_schema or schema)
    plan = evolution.plan(writer, reader)

    def read(decoder, *blocks):
        records = plan.convert(decoder.decode(blocks), 0)
        records.validate(full=True)
        assert records.type == arrays.arrow_type(reader)
        return [from_arrow(row, reader) for row in records.to_pylist()]

    return Decoder(writer, plan.stored), read


@pytest.mark.parametrize("plain", [True, False])
@settings(max_examples=120)
@given(data=st.data())
def test_the_decoders_agree_with_fastavro_under_either_schema(plain, data):
    old, new, rows = data.draw(tables(plain))
    blocks = [Encoded(0, len(part), encoded(old, part)) for part in (rows[:2], rows[2:])]
    for reader in (old, new):
        stream = io.BytesIO(encoded(old, rows))
        expected = [fastavro.schemaless_reader(stream, old, reader) for _ in rows]
        decoder, read = prepared(old, reader)
        assert read(decoder.general, *blocks) == expected
        if plain:
            assert read(decoder.native, *blocks) == expected


def test_lists_written_in_several_pieces_and_with_sizes():
    decoder, read = prepared(record(x=array("int")))
    data = b"".join(map(encode_long, [1, 5, -2, 2, 6, 7, 0, 0]))
    for each in (decoder.native, decoder.general):
        assert read(each, Encoded(0, 2, data)) == [{"x": [5, 6, 7]}, {"x": []}]


@pytest.mark.parametrize("kind", ["null", array("null"), record("Empty"), ["null", "Row"]])
def test_recursive_schemas_and_values_of_no_bytes_go_to_fastavro(kind):
    writer = types.parse(record(x=kind, y="int"))
    assert Decoder(writer, types.parse(record(y="int"))).native is None


@pytest.mark.parametrize("wanted", [record(flag="boolean"), record(text="string")])
@pytest.mark.parametrize(
    ("count", "cut", "message"),
    [
        (4, 0, "records 10 to 13: .* 6 bytes are left over"),
        (6, 0, "record 15: a record does not decode"),
        (5, 3, "record 14: a record does not decode"),
        (2**50, 0, "too small for the records"),
    ],
)
def test_a_wrong_count_or_length_is_noticed(wanted, count, cut, message):
    schema = record(flag="boolean", text="string")
    data = encoded(schema, [{"flag": True, "text": "text"}] * 5)
    decoder, read = prepared(schema, wanted)
    with pytest.raises(UndecodableError, match=message):
        read(decoder, Encoded(10, count, data[: len(data) - cut]))


def test_the_c_decoder_decodes_only_the_fields_asked_for():
    schema = record(photo="bytes", label="int", more=array("float"))
    decoder, _ = prepared(schema, record(label="int"))
    block = Encoded(0, 1, encoded(schema, [{"photo": b"large", "label": 3, "more": [1.0]}]))
    assert decoder.native.decode([block]).type == pa.struct({"label": pa.int64()})


@pytest.mark.parametrize(("kind", "number"), [("int", 2**31), (enum("A"), 1), (enum("A"), -1)])
def test_a_number_outside_its_type_is_refused(kind, number):
    decoder, read = prepared(record(x=kind))
    with pytest.raises(arrays.BadValueError, match=r"^x "):
        read(decoder, Encoded(0, 1, encode_long(number)))


def test_recursive_data_that_is_very_deep_or_truncated_is_refused():
    decoder, read = prepared(record(x="double", next=["null", "Row"]), record(x="double"))
    link, end = bytes(8) + b"\2", bytes(9)
    assert read(decoder, Encoded(0, 1, link * 100 + end)) == [{"x": 0}]
    with pytest.raises(UndecodableError, match="record 0: it nests too deep"):
        read(decoder, Encoded(0, 1, link * 200_000 + end))
    for size in range(1, 18):
        with pytest.raises(UndecodableError, match="record 0: a record does not decode"):
            read(decoder, Encoded(0, 1, (link + end)[:size]))


def test_defaults_of_every_type():
    added = {
        "raw": ("bytes", {"default": "\u00ff"}),
        "nothing": (["null", "int"], {"default": None}),
        "either": (["string", "int"], {"default": "é"}),
        "inner": (record("In", a="double", b=(enum("A"), {"default": "A"})), {"default": {"a": 1}}),
        "pairs": (mapping("long"), {"default": {"k": 2}}),
    }
    decoder, read = prepared(record(x="int"), record(**added))
    assert read(decoder, Encoded(0, 1, b"\0")) == [
        {
            "raw": b"\xff",
            "nothing": None,
            "either": "é",
            "inner": {"a": 1.0, "b": "A"},
            "pairs": {"k": 2},
        }
    ]
    with pytest.raises(evolution.MismatchError, match="default of y is wrong"):
        prepared(record(x="int"), record(y=("int", {"default": "1"})))


def test_named_types_are_found_by_namespace():
    first, second = enum("A", name="a.E"), enum("B", name="E")
    schema = {**record(p=first, q=second, r="a.E", s="E", t="b.E"), "namespace": "b"}
    symbols = [member.type.symbols for member in types.parse(schema).members]
    assert symbols == [("A",), ("B",), ("A",), ("B",), ("B",)]
