import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright import BuildError, FileRange, Item
from shardwright.formats.settings import Settings
from shardwright.writer import plan

WEIGHTS = st.lists(st.integers(1, 1000), min_size=1, max_size=80).map(np.array)


def item(key, size=100, split="train", group=""):
    return Item(split, key, (FileRange(key, size),), group=group)


def shard_weights(weights, bounds):
    assert (bounds[0], bounds[-1]) == (0, len(weights))
    assert all(start < stop for start, stop in itertools.pairwise(bounds))
    return [weights[start:stop] for start, stop in itertools.pairwise(bounds)]


@given(WEIGHTS, st.integers(1, 100))
def test_a_number_of_shards_gives_even_shards_and_no_empty_one(weights, wanted):
    shards = shard_weights(weights, plan.cut(weights, wanted, 1))
    assert len(shards) == min(wanted, len(weights))
    assert max(s.sum() for s in shards) <= weights.sum() / len(shards) + 2 * weights.max()


@given(WEIGHTS, st.integers(1, 5000))
def test_a_shard_size_is_kept_with_the_fewest_shards(weights, size):
    shards = shard_weights(weights, plan.cut(weights, None, size))
    assert all(shard.sum() <= size or len(shard) == 1 for shard in shards)
    fewest, room = 0, -1
    for weight in weights:
        fewest, room = (fewest, room - weight) if weight <= room else (fewest + 1, size - weight)
    assert len(shards) == fewest


def test_a_shard_size_leaves_no_runt():
    weights = np.random.default_rng(0).integers(50, 150, 2100)
    sums = [shard.sum() for shard in shard_weights(weights, plan.cut(weights, None, 100_000))]
    assert len(sums) == 3
    assert max(sums) - min(sums) <= 300


@given(st.sets(st.text(min_size=1, max_size=6), min_size=1, max_size=50), st.randoms())
def test_the_plan_holds_each_item_once_whatever_the_listing_order(keys, shuffler):
    items = [item(key, len(key), "ab"[len(key) % 2], key[0]) for key in sorted(keys)]
    shuffled = shuffler.sample(items, len(items))
    shards, _ = plan.make_plan("d", items, Settings(num_shards=3))
    assert plan.make_plan("d", shuffled, Settings(num_shards=3))[0] == shards
    assert sorted(each for shard in shards for each in shard.items) == sorted(items)
    assert all(each.split == shard.split for shard in shards for each in shard.items)


@given(st.integers(2, 6), st.integers(0, 1000))
def test_even_tiny_shards_mix_the_classes(classes, salt):
    items = [item(f"{c}/{salt}-{n:02}", group=str(c)) for c in range(classes) for n in range(30)]
    shards, _ = plan.make_plan("d", items, Settings(num_shards=len(items) // 3))
    assert all(len({each.group for each in shard.items}) > 1 for shard in shards)


def test_the_order_is_pinned():
    # A change here would give other bytes for the same input.
    assert "".join(each.key for each in plan.shuffle([*map(item, "abcdefghij")])) == "eifjhgadcb"


def test_the_order_does_not_follow_the_keys():
    order = [int(each.key) for each in plan.shuffle([item(f"{n:04}") for n in range(2000)])]
    assert abs(np.corrcoef(order, range(2000))[0, 1]) < 0.1


def test_duplicate_keys_name_the_key_and_both_sources():
    items = [Item("train", "k", (FileRange(path, 1),)) for path in ("a.jpg", "b.jpg")]
    with pytest.raises(BuildError, match=r"'k': a\.jpg and b\.jpg"):
        plan.make_plan("d", items, Settings())


@pytest.mark.parametrize("split", ["../up", "all", "a b", "", "-"])
def test_a_split_name_that_tfds_cannot_take_is_refused(split):
    with pytest.raises(BuildError, match="cannot name a split"):
        plan.make_plan("d", [item("k", split=split)], Settings())


def test_more_shards_than_items_gives_fewer_with_a_note():
    shards, notes = plan.make_plan("d", [item("a"), item("b")], Settings(num_shards=5))
    assert [shard.name for shard in shards] == [
        f"d-train.tfrecord-0000{n}-of-00002" for n in (0, 1)
    ]
    assert "2 shards, not 5" in notes[0]


def test_a_sample_covers_the_classes():
    items = [item(f"{c}/{n}", group=c) for c in "abcd" for n in range(50)]
    random.Random(0).shuffle(items)
    (shard,), _ = plan.make_plan("d", items, Settings(max_examples_per_split=8))
    assert sorted(each.group for each in shard.items) == list("aabbccdd")


def test_equal_places_are_ordered_by_key_as_the_release_did():
    items = [item(key) for key in "cadb"]
    assert plan._argsort(np.array([1.0, 1.0, 0.5, 1.0]), items).tolist() == [2, 1, 3, 0]
