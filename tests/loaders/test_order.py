"""The order of an epoch and its division among ranks, on datasets that exist only as sizes."""

import itertools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import UsageError
from shardwright.loaders import shuffles
from shardwright.loaders.order import EpochOrder, PartPlan
from shardwright.loaders.processes import Rank
from shardwright.loaders.ranks import Batching, cut_steps
from shardwright.loaders.reading import Reading, Turns

PHOTO, ROW = 110_000, 150
LOCAL = types.SimpleNamespace(path="/nowhere")


def plan(count, unit_bytes, share=None, of=None, first=0, buffer=None):
    fraction = share / of if of else None
    shuffle = shuffles.choose_shuffle(count, unit_bytes, fraction, buffer, unit_bytes < 1000)
    return PartPlan(range(first, first + count), None, unit_bytes, share or count, shuffle)


def mixture(counts, shares, unit_bytes=PHOTO):
    firsts = itertools.accumulate(counts, initial=0)
    parts = zip(counts, shares, firsts, strict=False)
    return [plan(count, unit_bytes, share, sum(shares), first) for count, share, first in parts]


def indexes(order, start=0, stop=None):
    return order.records(order.picks(start, order.size if stop is None else stop))[0]


def batches(order, batch_size, world_size, rank, start=0, turns=None):
    steps = cut_steps(start, order.size, Batching(batch_size), world_size, "uneven")
    return list(Reading(LOCAL, order, steps, Rank(rank, world_size), turns or Turns()).batches())


SIZES = st.sampled_from([ROW, 900, 9000, PHOTO, 900_000, 5_000_000])


@settings(max_examples=25)
@given(st.integers(1, 20_000), SIZES, st.sampled_from([None, 1, 300, 10**6]), st.integers(0, 9))
def test_an_order_has_each_unit_once_and_its_runs_hold_them(count, unit_bytes, buffer, seed):
    count = min(count, 500) if buffer == 1 else count
    order = EpochOrder([plan(count, unit_bytes, buffer=buffer)], seed, 3)
    whole = indexes(order)
    assert np.array_equal(np.sort(whole), np.arange(count))
    start = seed * count // 10
    part = order.picks(start, min(count, start + 40))
    assert np.array_equal(order.records(part)[0], whole[start : start + 40])
    starts, stops, untils = order.stretches(part, part.positions % 7 == 0, 1)
    for position, index in zip(part.positions, whole[start:], strict=False):
        assert ((starts <= index) & (index < stops) & (untils > position)).any()


def test_rounds_and_windows_of_small_rows_have_each_once():
    order = EpochOrder([plan(700_001, 600)], 0, 0)
    assert order.parts[0].shuffle.rounds == 3
    assert np.array_equal(np.sort(indexes(order)), np.arange(order.size))


@pytest.mark.parametrize("unit_bytes", [ROW, PHOTO, 5_000_000])
def test_the_end_of_a_trillion_examples_needs_no_table(unit_bytes):
    order = EpochOrder([plan(10**12, unit_bytes)], 0, 7)
    last = np.concatenate([each.indexes for each in batches(order, 50, 3, 1, order.size - 3000)])
    assert len(set(last)) == 1000
    assert last.max() - last.min() > 10**12 // 2


def test_a_uniform_shuffle_is_uniform():
    units = shuffles.UniformShuffle(9000, 1).units(shuffles.key_of(0), np.arange(9000))
    assert np.array_equal(np.sort(units), np.arange(9000))
    for other in (np.arange(9000), np.roll(units, 1)):
        pairs = np.bincount(units // 1500 * 6 + other // 1500)
        assert ((pairs - 250) ** 2 / 250).sum() < 53  # This is chi-squared's quantile at 0.999.


@pytest.mark.parametrize(
    ("count", "unit_bytes"), [(2000, PHOTO), (50_000, PHOTO), (3_000_000, ROW)]
)
@pytest.mark.parametrize("classes", [10, 100])
def test_a_dataset_sorted_by_class_mixes_as_in_a_full_shuffle(count, unit_bytes, classes):
    def variety(found):
        labels = np.sort((found * classes // count)[:1920].reshape(-1, 64))
        return 1 + (np.diff(labels) > 0).sum(axis=1)

    epochs = [indexes(EpochOrder([plan(count, unit_bytes)], 0, epoch), 0, 1920) for epoch in (0, 1)]
    uniform = variety(np.random.default_rng(0).permutation(count))
    assert variety(epochs[0]).min() >= 0.75 * uniform.min()
    assert np.mean(epochs[0] == epochs[1]) < 0.01
    assert np.mean(np.abs(np.diff(epochs[0])) == 1) < 0.01


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 7), st.integers(1, 3), st.data())
def test_the_ranks_and_workers_share_each_step_of_the_order(count, size, ranks, workers, data):
    is_mixed = data.draw(st.booleans())
    parts = mixture([60, 99, 7], [count, 50, 11], 400_000) if is_mixed else [plan(count, 400_000)]
    order = EpochOrder(parts, 1, 2)
    start = data.draw(st.integers(0, order.size - 1))
    of_ranks = [batches(order, size, ranks, rank, start) for rank in range(ranks)]
    position, whole = start, indexes(order)
    for step in itertools.zip_longest(*of_ranks, fillvalue=()):
        sizes = list(map(len, step))
        assert max(sizes) <= min(size, min(sizes) + 1)
        assert min(sizes) or size == 1 or order.size - start < ranks
        found = [
            pair for each in step if each for pair in zip(each.positions, each.indexes, strict=True)
        ]
        assert sorted(found) == list(enumerate(whole))[position : position + sum(sizes)]
        position += sum(sizes)
    assert position == order.size
    order.regular_share = lambda *_: None  # The general way must agree with this shortcut.
    turn = data.draw(st.integers(0, workers - 1))
    own = batches(order, size, ranks, 0, start, Turns(turn, workers))
    assert [list(each.indexes) for each in own] == [
        list(each.indexes) for each in of_ranks[0][turn::workers]
    ]


@pytest.mark.parametrize(("count", "batching"), [(9, Batching(1)), (1, Batching(8))])
def test_it_stops_where_arithmetic_forbids_equal_steps(count, batching):
    with pytest.raises(UsageError, match="even_ranks"):
        cut_steps(0, count, batching, 2, None)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(3, 90), st.integers(1, 120)), min_size=2, max_size=5))
def test_a_mixture_is_even_and_repeats_nothing_early(parts):
    counts, shares = zip(*parts, strict=True)
    plans = mixture(counts, shares, 400_000)
    orders = [EpochOrder(plans, 0, epoch) for epoch in range(3)]
    found = np.concatenate([indexes(order) for order in orders])
    assert np.array_equal(
        indexes(orders[0], sum(shares) // 2), found[sum(shares) // 2 : sum(shares)]
    )
    for part in plans:
        is_own = (found >= part.records.start) & (found < part.records.stop)
        assert is_own.reshape(3, -1).sum(axis=1).tolist() == [part.share] * 3
        ideal = np.arange(1, len(found) + 1) * part.share / sum(shares)
        assert np.abs(is_own.cumsum() - ideal).max() <= len(parts) / 2
        own, count = found[is_own].tolist(), len(part.records)
        cycles = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(cycle)) == len(cycle) for cycle in cycles)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 90), min_size=40, max_size=200).filter(any), st.booleans())
def test_units_of_records_come_once_and_within_their_records_time(counts, is_whole):
    counts = np.array(counts)
    total, records = int(counts.sum()), int(np.count_nonzero(counts))
    shuffle = shuffles.UniformShuffle(total, 100)
    if is_whole:
        shuffle = shuffles.choose_shuffle_of_records(total, 900_000, records, None, None)
    order = EpochOrder([PartPlan(range(len(counts)), counts, 900_000, total, shuffle)], 0, 1)
    found = order.records(order.picks(0, total))
    wanted = [(index, offset) for index, count in enumerate(counts) for offset in range(count)]
    assert sorted(zip(found.indexes, found.offsets, strict=True)) == wanted
    untils, reads = {}, 0
    for position, (index, until) in enumerate(zip(found.indexes, found.untils, strict=True)):
        reads += untils.get(index, 0) <= position
        untils[index] = max(until, untils.get(index, 0))
    assert reads <= records + shuffle.lanes
