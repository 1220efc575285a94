"""The order, the shares and the saved states of `to_torch` and `ImageLoader`, in one process."""

import copy
import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright
from shardwright import ImageLoader, UsageError
from shardwright.loaders.order import EpochOrder, divide
from shardwright.storage.local import LocalFile
from tests.support import rows, samples


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return shardwright.open(rows.build(tmp_path_factory.mktemp("t"), 20_000, config="avro"))


@pytest.fixture(scope="module")
def photos(pets, tmp_path_factory):
    return shardwright.open(samples.build(pets, tmp_path_factory.mktemp("d"), num_shards=2).path)


def numbers(examples):
    return [example["number"] for example in examples]


@given(st.integers(1, 3000), st.integers(1, 200), st.integers(0, 9))
def test_an_order_has_each_position_once(count, run, seed):
    order = EpochOrder(count, run, np.random.default_rng(seed))
    assert sorted(order.positions(0, count)) == list(range(count))


@given(st.integers(0, 200), st.integers(1, 6), st.integers(1, 20))
def test_lanes_taken_in_turn_give_the_same_batches_and_the_short_one_last(count, parts, size):
    def batches(lane):
        return [lane[at : at + size] for at in range(0, len(lane), size)]

    whole = range(5, 5 + count)
    rounds = itertools.zip_longest(*map(batches, divide(whole, parts, size)))
    found = list(itertools.chain(*rounds))[: -(-count // size)]
    assert sorted(found, key=min) == batches(whole)
    assert all(len(batch) == size for batch in found[:-1])


@given(
    st.integers(0, 1200), st.integers(1, 5), st.sampled_from([None, "pad", "drop"]), st.booleans()
)
def test_ranks_share_an_epoch(table, count, world_size, even_ranks, shuffle):
    options = {"world_size": world_size, "even_ranks": even_ranks, "shuffle": shuffle}
    streams = [table[:count].to_torch(rank=rank, **options) for rank in range(world_size)]
    shares = [numbers(stream) for stream in streams]
    sizes, found = list(map(len, shares)), list(itertools.chain(*shares))
    assert sizes == list(map(len, streams))
    assert max(sizes) - min(sizes) <= (even_ranks is None)
    change = {None: 0, "pad": -count % world_size, "drop": -(count % world_size)}[even_ranks]
    assert len(found) == count + change
    assert len(set(found)) == min(count, len(found))
    assert set(found) <= set(numbers(table[:count]))


def test_every_layout_streams_its_own_examples(any_dataset):
    dataset = shardwright.open(any_dataset)
    assert list(dataset.to_torch(shuffle=False)) == list(dataset)
    assert sorted(dataset[::-3].to_torch(), key=str) == sorted(dataset[::-3], key=str)
    assert next(iter(shardwright.open(any_dataset, decode=True).to_torch()))["image"].ndim == 3


def test_the_seed_and_the_epoch_decide_the_order(table):
    stream, again = table[:900].to_torch(seed=3), table[:900].to_torch(seed=3)
    first, second = numbers(stream), numbers(stream)
    again.set_epoch(1)
    assert numbers(again) == second != first != numbers(table[:900].to_torch(seed=4))


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 2000}, {"rank": 1, "world_size": 8}])
def test_sorted_rows_mix_like_a_full_shuffle(table, options):
    found = np.array(numbers(table.to_torch(**options)))
    tenths = (found % 2 * 5 + found // 4000)[: len(found) // 100 * 100].reshape(-1, 100)
    counts = np.array([np.bincount(batch, minlength=10) for batch in tenths])
    assert counts.std() < 1.2 * np.sqrt(100 * 0.1 * 0.9)  # The binomial's.
    assert np.mean(np.abs(np.diff(found)) == 2) < 0.01


def test_an_epoch_reads_runs_and_not_rows(table, monkeypatch):
    sizes, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda f, at, n: sizes.append(n) or read(f, at, n))
    assert len(list(table.to_torch())) == 20_000
    assert len(sizes) < 20
    assert sum(sizes) < 1.1 * sum(path.stat().st_size for path in samples.shard_paths(table.path))


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_on_gcs_a_row_costs_one_request_and_a_stream_few(name, gcs, tmp_path):
    dataset = shardwright.open(rows.build(tmp_path, 3000, "gs://bucket/d", config=name))
    wanted = numbers(dataset)
    gcs.log.clear()
    assert numbers(dataset[n] for n in range(0, 3000, 300)) == wanted[::300]
    assert len(gcs.log) == 10
    gcs.log.clear()
    assert sorted(numbers(dataset.to_torch())) == sorted(wanted)
    assert len(gcs.log) < 10


@pytest.mark.parametrize("shuffle_buffer", [None, 1, 300])
@pytest.mark.parametrize(("first", "second"), [(0, 1), (233, 233), (234, 465), (699, 1), (9, 699)])
def test_a_stream_resumes_anywhere_and_again(table, first, second, shuffle_buffer):
    def stream():
        return table[: 12 if shuffle_buffer == 1 else 700].to_torch(shuffle_buffer=shuffle_buffer)

    whole, found = stream(), []
    state = whole.state_dict()
    for count in (first % len(whole), second % len(whole), None):
        resumed = stream()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        if state["epoch"] == 0:
            resumed.set_epoch(0)
            found += itertools.islice(resumed, count)
            state = resumed.state_dict()
    assert found == list(whole)
    assert state["epoch"] == 1
    assert len(json.dumps(state)) < 300
    assert list(resumed) == list(whole)


@pytest.mark.parametrize("taken", [0, 3, 5])
def test_an_image_loader_resumes_with_the_same_crops(photos, taken):
    def loader(workers):
        return ImageLoader(photos, 7, 16, 2, workers, rank=1, world_size=2)

    def images(batches):
        return [batch["image"].tobytes() for batch in batches]

    whole, first, resumed = loader(1), loader(3), loader(2)
    found = images(itertools.islice(first, taken))
    resumed.load_state_dict(first.state_dict())
    assert found + images(resumed) == images(whole)
    assert images(resumed) == images(whole)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [[4, 4, 1]] * 4 + [[4, 4]] * 3),
        ({"even_ranks": "pad"}, [[4, 4, 1]] * 7),
        ({"even_ranks": "drop"}, [[4, 4]] * 7),
        ({"drop_remainder": True}, [[4, 4]] * 7),
    ],
)
def test_ranks_share_an_image_loaders_epoch(photos, options, sizes):
    loaders = [ImageLoader(photos, 4, 8, rank=rank, world_size=7, **options) for rank in range(7)]
    shares = [[batch["filename"] for batch in loader] for loader in loaders]
    assert [list(map(len, share)) for share in shares] == sizes
    assert list(map(len, loaders)) == list(map(len, sizes))
    names = {name for share in shares for batch in share for name in batch}
    assert len(names) == min(60, sum(map(sum, sizes)))


def test_a_state_fits_only_its_dataset_and_settings(table, photos, tmp_path):
    state = table[:100].to_torch().state_dict()
    moved = shardwright.open(shutil.copytree(table.path, tmp_path / "moved"))
    moved[:100].to_torch().load_state_dict(state)
    for name, other in [
        ("dataset", table[1:101].to_torch()),
        ("dataset", ImageLoader(photos)),
        ("seed", table[:100].to_torch(seed=1)),
        ("world_size", table[:100].to_torch(rank=0, world_size=2)),
        ("shuffle_buffer", table[:100].to_torch(shuffle_buffer=5)),
    ]:
        with pytest.raises(UsageError, match=f"another {name}"):
            other.load_state_dict(state)
    with pytest.raises(UsageError, match="another batch_size: 32, not 8"):
        ImageLoader(photos, 8).load_state_dict(ImageLoader(photos).state_dict())
    for damaged in (None, {}, {**state, "done": 3}, {**state, "done": [-1]}):
        with pytest.raises(UsageError, match="state"):
            table[:100].to_torch().load_state_dict(damaged)


def test_a_copy_has_epochs_of_its_own(table):
    stream = table[:50].to_torch()
    stream.set_epoch(4)
    copies = [pickle.loads(pickle.dumps(stream)), copy.deepcopy(stream)]
    assert numbers(stream) == numbers(copies[0]) == numbers(copies[1])


@pytest.mark.parametrize(
    "wrong",
    [
        {"rank": 0},
        {"rank": 1, "world_size": 1},
        {"world_size": 0, "rank": 0},
        {"even_ranks": True},
        {"shuffle_buffer": 0},
        {"loader_batch_size": 0},
    ],
)
def test_a_wrong_argument_is_named(table, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        table.to_torch(**wrong)
