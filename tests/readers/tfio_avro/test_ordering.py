import numpy as np
import pyarrow as pa
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.readers.tfio_avro import ordering


def tables(start, count, step):
    numbers = np.arange(start, start + count)
    return (pa.table({"x": numbers[at : at + step]}) for at in range(0, count, step))


def rows(stream):
    return [number for table in stream for number in table["x"].to_pylist()]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=7), st.integers(1, 4), st.integers(1, 20))
def test_files_are_interleaved_as_tf_data_does(counts, width, step):
    starts = 100 * np.arange(len(counts))
    bounds = tf.data.Dataset.from_tensor_slices((starts, starts + counts))
    each = tf.autograph.experimental.do_not_convert(lambda a, b: tf.data.Dataset.range(a, b))
    expected = bounds.interleave(each, cycle_length=width, block_length=width)
    files = (tables(start, count, step) for start, count in zip(starts, counts, strict=True))
    assert rows(ordering.interleaved(files, width)) == list(expected.as_numpy_iterator())


@given(st.integers(0, 300), st.integers(1, 100), st.integers(1, 40))
def test_a_shuffle_gives_each_record_once_and_holds_few(count, buffer_size, step):
    order = rows(ordering.shuffled(tables(0, count, step), buffer_size, np.random.default_rng(0)))
    assert sorted(order) == list(range(count))
    assert all(number <= at + 1.25 * buffer_size + step for at, number in enumerate(order))


def test_a_shuffle_draws_from_the_whole_buffer():
    order = rows(ordering.shuffled(tables(0, 5000, 10), 1000, np.random.default_rng(0)))
    assert 400 < np.mean(order[:100]) < 800
    assert np.mean(np.abs(np.diff(order))) > 300


@given(st.integers(0, 100), st.integers(1, 30), st.integers(1, 40), st.booleans())
def test_batches_are_whole_but_for_the_last(count, size, step, drop):
    groups = list(ordering.batched(tables(0, count, step), size, drop))
    sizes = [each for table, each in groups for _ in range(len(table) // each)]
    assert sizes == [size] * (count // size) + ([count % size] if count % size and not drop else [])
    assert rows(table for table, _ in groups) == list(range(sum(sizes)))
