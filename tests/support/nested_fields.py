"""Generates nested, nullable and typed fields, with examples that fit them."""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shardwright.schema.field import Field, list_of

INT64 = st.integers(-(2**63), 2**63 - 1)
LEAVES = {
    Field("", "text"): st.text(max_size=4),
    Field("", "bytes"): st.binary(max_size=4),
    Field("", "bool"): st.booleans(),
    Field("", "int"): INT64,
    Field("", "int", dtype="int8"): st.integers(-128, 127),
    Field("", "int", dtype="uint64"): st.integers(0, 2**64 - 1),
    Field("", "float"): st.floats(width=32, allow_nan=False),
    Field("", "double"): st.floats(),
    Field("", "timestamp", unit="ns", zone="UTC"): INT64,
    Field("", "timestamp", unit="us"): INT64,
    Field("", "date"): st.integers(-(2**31), 2**31 - 1),
    Field("", "tensor", dtype="int32", shape=(2,)): arrays.arrays("int32", 2),
    Field("", "tensor", dtype="float64", shape=(2,), packing="zlib"): arrays.arrays("float64", 2),
}
NAMES = st.sampled_from(["a", "b c", "é", "1", "a_is_null", "x/y"])


def records(parts):
    return st.dictionaries(NAMES, parts, min_size=1, max_size=3).map(
        lambda named: Field(
            "", "record", children=tuple(f.replace(name=n) for n, f in named.items())
        )
    )


def maybe_null(fields):
    return st.builds(
        lambda field, nullable: field.replace(nullable=nullable), fields, st.booleans()
    )


TYPES = st.recursive(
    maybe_null(st.sampled_from(list(LEAVES))),
    lambda inner: maybe_null(
        inner.map(lambda field: list_of("", field))
        | inner.map(lambda field: Field("", "map", children=(field,)))
        | records(inner)
    ),
    max_leaves=4,
)


def values(field):
    if field.kind == "record":
        present = st.fixed_dictionaries({child.name: values(child) for child in field.children})
    elif field.kind == "list":
        present = st.lists(values(field.element), max_size=3)
    elif field.kind == "map":
        present = st.dictionaries(st.text(max_size=2), values(field.element), max_size=2)
    else:
        present = LEAVES[field.replace(name="", nullable=False)]
    return st.none() | present if field.nullable else present


@st.composite
def tables(draw):
    whole = draw(records(TYPES))
    drawn = draw(st.lists(values(whole), min_size=1, max_size=4))
    return whole.children, drawn


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(comparable, value.tolist() if isinstance(value, np.ndarray) else value))
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return "nan" if math.isnan(value) else value.hex()
    return value.encode() if isinstance(value, str) else value
