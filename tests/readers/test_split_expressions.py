import pytest
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.errors import UsageError
from shardwright.readers.split_expressions import resolve

NUMBERS = st.one_of(st.integers(-6, 6), st.integers(-110, 110), st.sampled_from(["1_0", "12.5"]))
BOUNDS = st.one_of(
    st.just(""), st.builds("{}{}".format, NUMBERS, st.sampled_from(["", "%", "shard"]))
)
SLICES = st.one_of(
    st.just(""),
    st.builds("[{}:{}]".format, BOUNDS, BOUNDS),
    st.builds("[{}shard]".format, st.integers(-4, 4)),
    st.builds("[{}]".format, BOUNDS),
)
TERMS = st.builds(str.__add__, st.sampled_from(["train"] * 6 + ["a-b", "all", "none"]), SLICES)
SHARDS = st.lists(st.integers(0, 60), min_size=4, max_size=7)


def with_tfds(text, lengths):
    try:
        split = tfds.core.splits.AbstractSplit.from_spec(text)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(str(error)) from error
    return resolve(split, lengths)


@settings(max_examples=400)
@given(st.lists(TERMS, min_size=1, max_size=2), st.sampled_from(["+", " + "]), SHARDS, SHARDS)
def test_an_expression_selects_what_it_does_in_tfds(terms, plus, train, other):
    text, lengths = plus.join(terms), {"train": train, "a-b": other}
    try:
        expected = with_tfds(text, lengths)
    except UsageError:
        with pytest.raises(UsageError, match="Cannot select"):
            resolve(text, lengths)
        return
    assert resolve(text, lengths) == expected


def test_tfds_objects_are_splits_too():
    lengths = {"train": [5, 5]}
    assert resolve(tfds.Split.TRAIN, lengths) == [("train", 0, 10)]
    assert resolve(tfds.even_splits("train", 2)[1], lengths) == [("train", 5, 10)]
