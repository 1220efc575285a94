"""Columns give the records and the statistics that encoding examples one by one gives."""

import datetime

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import row_writers
from shardwright.formats.tfds.exact import exact_features
from shardwright.schema import decoding
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import Field
from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder
from shardwright.writer.keyed.serializing import Serializer
from tests.support.tfds_builders import F

FEATURES = {
    "text": F.Text(),
    "bytes": np.str_,
    "int": np.int32,
    "large": np.uint64,
    "float": np.float32,
    "double": np.float64,
    "bool": np.bool_,
    "label": F.ClassLabel(names=["a", "b"]),
    "list": F.Sequence(np.int64),
    "lists": F.Sequence(F.Sequence(F.Text())),
    "records": F.Sequence({"x": np.float32, "inner": {"y": np.bool_}}),
}
TEXTS = st.text("aé\0", max_size=3)
FLOATS = st.floats(width=32) | st.floats(-1, 1) | st.integers(-9, 9)
NUMBERS = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3)
EXAMPLES = st.fixed_dictionaries(
    {
        "text": TEXTS | TEXTS.map(str.encode),
        "bytes": st.binary(max_size=3) | TEXTS,
        "int": st.integers(-(2**31), 2**31 - 1) | st.integers(0, 9).map(np.int8),
        "large": st.integers(0, 2**64 - 1),
        "float": FLOATS,
        "double": FLOATS,
        "bool": st.booleans(),
        "label": st.sampled_from([-1, 0, 1, "a", "b"]),
        "list": NUMBERS | NUMBERS.map(lambda numbers: np.array(numbers, np.int64)),
        "lists": st.lists(st.lists(TEXTS, max_size=2), max_size=2),
        "records": st.lists(
            st.fixed_dictionaries(
                {"x": FLOATS, "inner": st.fixed_dictionaries({"y": st.booleans()})}
            ),
            max_size=2,
        ),
    }
)


def encode(features, examples, is_exact=True):
    features = F.FeaturesDict(features)
    features = exact_features(features) if is_exact else features
    encoder = KeyedEncoder(Encoding(features, "train", is_exact=is_exact), 1)
    batches = [batch for pair in enumerate(examples) for batch in encoder.add(pair)]
    batches += encoder.flush()
    records = [record for batch in batches for record in batch.records.to_pylist()]
    return records, encoder.take_summary().statistics.to_dict()


def one_by_one(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_writers, "can_write", lambda fields: False)
        return encode(*arguments)


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(EXAMPLES, min_size=1, max_size=3), st.booleans())
def test_columns_give_what_the_features_of_tfds_give(examples, is_exact):
    assert encode(FEATURES, examples, is_exact) == one_by_one(FEATURES, examples, is_exact)


def test_usual_values_take_the_columns(monkeypatch):
    batches, serialize = [], Serializer._serialize_stored
    monkeypatch.setattr(
        Serializer, "_serialize_stored", lambda *given: batches.append(given) or serialize(*given)
    )
    scalars = {"text": "a", "bytes": b"", "label": "b", "bool": True, "float": 0.1, "double": 0.1}
    lists = {"list": np.arange(2), "lists": [["a"]], "records": [{"x": 1, "inner": {"y": True}}]}
    encode(FEATURES, [{"int": 1, "large": 2**63, **scalars, **lists}])
    assert len(batches) == 1


def test_an_example_may_change_once_it_is_given():
    features = {"n": np.int64, "list": F.Sequence(np.int64), "array": F.Sequence(np.int64)}

    def reused():
        example = {"n": 0, "list": [], "array": np.zeros(1, np.int64)}
        for number in range(3):
            example["n"] = example["array"][0] = number
            example["list"].append(number)
            yield example

    fresh = [{"n": n, "list": list(range(n + 1)), "array": [n]} for n in range(3)]
    assert encode(features, reused()) == encode(features, fresh)


def test_a_bad_value_among_good_ones_names_its_key():
    with pytest.raises(BuildError, match=r"key 2: .* does not fit in int64.* 'n'"):
        encode({"n": np.int64}, [{"n": 0}, {"n": 1}, {"n": 2.5}, {"n": 3}])


@hypothesis.given(
    st.sampled_from(["timestamp", "time", "duration", "date"]),
    st.sampled_from(["s", "ms", "us", "ns"]),
    st.sampled_from([None, "UTC", "Europe/Paris", "+02:00"]),
    st.integers(-(2**31), 2**31 - 1) | st.integers(-(2**63) + 1, 2**63 - 1),
)
def test_a_time_that_was_read_is_stored_as_it_was(kind, unit, zone, ticks):
    field = Field("t", kind, unit=None if kind == "date" else unit)
    field = field.replace(zone=zone) if kind == "timestamp" else field
    ticks = ticks % 2**31 if field.range_dtype == "int32" else ticks
    assert make_value_encoder(field)(decoding.value_decoder(False, field)(ticks)) == ticks


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime.datetime(2020, 1, 1), "needs a time zone"),
        (datetime.datetime(2020, 1, 1, 0, 0, 0, 1, datetime.UTC), "finer than the unit ms"),
        (np.datetime64(1, "ns"), "does not fit"),
    ],
)
def test_a_time_that_would_change_is_refused(value, message):
    with pytest.raises(BadInputError, match=message):
        make_value_encoder(Field("t", "timestamp", unit="ms", zone="UTC"))(value)
