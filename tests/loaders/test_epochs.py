"""The loaders' epochs, ranks and saved states, in one process."""

import copy
import itertools
import json
import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright
from shardwright import ImageLoader, UsageError
from shardwright.storage.local import LocalFile
from shardwright.util import concurrency
from tests.support import rows, samples


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return shardwright.open(rows.build(tmp_path_factory.mktemp("t"), 20_000, config="avro"))


@pytest.fixture(scope="module")
def photos(pets, tmp_path_factory):
    return shardwright.open(samples.build(pets, tmp_path_factory.mktemp("d"), num_shards=2).path)


def numbers(examples):
    return [example["number"] for example in examples]


@given(
    st.integers(0, 300),
    st.integers(1, 5),
    st.sampled_from(["uneven", "pad", "drop"]),
    st.booleans(),
)
def test_ranks_share_an_epoch(table, count, world_size, even_ranks, shuffle):
    options = {"world_size": world_size, "even_ranks": even_ranks, "shuffle": shuffle}
    streams = [table[:count].to_torch(rank=rank, **options) for rank in range(world_size)]
    shares = [numbers(stream) for stream in streams]
    sizes, found = list(map(len, shares)), list(itertools.chain(*shares))
    assert sizes == list(map(len, streams))
    assert max(sizes) - min(sizes) <= (even_ranks == "uneven")
    change = {"uneven": 0, "pad": -count % world_size, "drop": -(count % world_size)}[even_ranks]
    assert len(found) == count + change
    assert len(set(found)) == min(count, len(found))
    assert set(found) <= set(numbers(table[:count]))


def steps(loaders, name="number", count=None):
    """Returns the examples of each step, and checks that the ranks have equal steps."""
    of_ranks = [list(itertools.islice(loader, count)) for loader in loaders]
    together = zip(*of_ranks, strict=True)
    return [sorted(each for batch in step for each in batch[name]) for step in together]


def ranks_of(dataset, batch_size, world_size, **options):
    options = {"shuffle": True, "seed": 0, "world_size": world_size, **options}
    return [dataset.batches(batch_size, rank=rank, **options) for rank in range(world_size)]


def test_the_last_step_borrows_so_that_ranks_take_equal_steps(table):
    loaders = ranks_of(table[:129], 16, 2)
    found = steps(loaders)
    assert list(map(len, found)) == [32, 32, 32, 31, 2]
    assert list(map(len, loaders)) == [5, 5]
    assert sorted(itertools.chain(*found)) == numbers(table[:129])


def test_a_stream_stops_if_its_data_loaders_cannot_take_equal_steps(table):
    def stream(count, size):
        return table[:count].to_torch(rank=1, world_size=2, loader_batch_size=size)

    assert len(list(stream(131, 16))) == 65
    with pytest.raises(UsageError, match=r"129 examples in batches of 16\. Pass even_ranks"):
        list(stream(129, 16))
    with pytest.raises(UsageError, match=r"loader_batch_size.*even_ranks"):
        list(stream(131, 1))


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"shuffle_buffer": 70}])
def test_steps_and_states_do_not_depend_on_the_ranks(table, options):
    data = table[:500]
    wanted = steps(ranks_of(data, 24, 1, **options))
    loaders = ranks_of(data, 8, 3, **options)
    assert steps(loaders, count=7) == wanted[:7]
    state = json.loads(json.dumps(loaders[0].state_dict()))
    assert [loader.state_dict() for loader in loaders] == [state] * 3

    def rest(batch_size, world_size):
        resumed = ranks_of(data, batch_size, world_size, **options)
        for loader in resumed:
            loader.load_state_dict(state)
        return steps(resumed)

    assert rest(6, 4) == wanted[7:]
    assert sorted(itertools.chain(*rest(7, 5))) == sorted(itertools.chain(*wanted[7:]))


def test_a_framework_can_resume_by_the_step(table):
    wanted, loaders = steps(ranks_of(table[:129], 16, 2)), ranks_of(table[:129], 16, 2)
    for step, done in [(2, 64), (4, 127), (5, 129), (9, 129)]:
        for loader in loaders:
            loader.set_epoch(0, step)
        assert loaders[1].state_dict()["done"] == done
        assert steps(loaders) == wanted[step:]


def test_a_peek_keeps_a_restored_position(table):
    wanted, (loader,) = steps(ranks_of(table[:129], 16, 1)), ranks_of(table[:129], 16, 1)
    steps([loader], count=3)
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    loader.set_epoch(0)
    assert steps([loader]) == wanted[3:]


def test_a_peek_inside_the_loop_does_not_take_over_the_state(table):
    (loader,) = ranks_of(table[:128], 16, 1)
    for step, _ in enumerate(loader, 1):
        state = loader.state_dict()
        assert (state["epoch"], state["done"]) == (0, 16 * step)
        next(iter(loader))


def test_an_example_has_the_same_augmentation_on_any_ranks(photos):
    def noisy(image, rng):
        return image + rng.integers(99)

    def pixels(batch_size, world_size):
        options = {"world_size": world_size, "transform": noisy}
        loaders = [ImageLoader(photos, batch_size, 8, rank=n, **options) for n in range(world_size)]
        pairs = (zip(b["filename"], b["image"], strict=True) for b in itertools.chain(*loaders))
        return {name: image.tobytes() for name, image in itertools.chain(*pairs)}

    assert pixels(60, 1) == pixels(4, 3)


def test_batches_without_a_seed_have_a_new_order_at_each_call(table):
    def order(**options):
        return steps([table[:91].batches(10, shuffle=True, **options)])

    assert order() != order()
    assert order(seed=0) == order(seed=0)
    first, resumed = (table[:91].batches(10, shuffle=True) for _ in range(2))
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert steps([resumed]) == steps([batches])


@pytest.mark.parametrize("seed", [0, None])
def test_a_rank_that_peeks_stays_in_step(table, seed):
    data, epochs = table[:488], []
    kept = ranks_of(data, 16, 2) if seed == 0 else None
    for _ in range(2):
        peeked = kept[0] if kept else data.batches(16, shuffle=True, rank=0, world_size=2)
        next(iter(peeked))
        loaders = kept or ranks_of(data, 16, 2, seed=None)
        epochs.append(steps(loaders, count=len(loaders[0])))  # It never asks beyond the last.
        assert sorted(itertools.chain(*epochs[-1])) == numbers(data)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("taken", [[2], [1, 1]])
def test_a_rank_that_left_a_pass_must_be_told_the_epoch(table, taken):
    loader = ranks_of(table[:200], 16, 2)[0]
    for count in taken:
        steps([loader], count=count)
    with pytest.raises(UsageError, match="set_epoch"):
        next(iter(loader))
    loader.set_epoch(1)
    assert len(steps([loader])) == 7


def test_a_rank_may_leave_a_pass_in_the_stored_order(table):
    loader = ranks_of(table[:200], 16, 2, shuffle=False)[0]
    assert steps([loader], count=2) == steps([loader])[:2]


def test_a_launched_rank_without_a_group_stops(table, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = pickle.loads(pickle.dumps(table[:9].batches(4)))  # The group may come later.
    for use in (len, list):
        with pytest.raises(UsageError, match=r"WORLD_SIZE is 2.*pass rank"):
            use(loader)
    assert len(list(table[:9].batches(4, rank=0, world_size=1))) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_continue_a_pass_but_can_start_one(photos):
    def child():
        for begun in (batches, mapped):
            with pytest.raises(UsageError, match="forked process"):
                list(begun)
        assert len(list(loader)) == 30

    loader = ImageLoader(photos, 2, 8)
    batches = iter(loader)
    mapped = concurrency.ordered_map(abs, range(99), 2)  # A loop over a bucket reads with this.
    next(zip(batches, mapped, strict=True))
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert len(list(batches)) == 29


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
        ({}, [[4, 4, 1]] * 4 + [[4, 3, 1]] * 3),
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
        ("shuffle", table[:100].to_torch(shuffle=False)),
    ]:
        with pytest.raises(UsageError, match=f"another {name}"):
            other.load_state_dict(state)
    other = table[:100].to_torch(shuffle_buffer=5)
    other.load_state_dict(state)
    with pytest.raises(UsageError, match="another shuffle_buffer: None, not 5"):
        other.load_state_dict({**state, "done": 3})
    for damaged in (None, {}, *({**state, "done": done} for done in (-1, 101, [3]))):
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
