"""`shardwright.mix`, through the loaders."""

import collections
import itertools
import pickle

import pytest

import shardwright
from shardwright import Field, ImageLoader, UsageError, mix
from tests.support import rows, samples

FIELDS = [Field("number", "int"), Field("image", "image")]


def store(folder, numbers, name="tfrecord"):
    image = samples.jpeg(0, (24, 24))
    return rows.store(folder, FIELDS, [{"number": n, "image": image} for n in numbers], name)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return store(tmp_path_factory.mktemp("web"), range(90))


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    return store(tmp_path_factory.mktemp("books"), range(100, 110), "avro")


def flat(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


LOADERS = {
    "batches": lambda mixed: flat_epochs(mixed.batches(7, shuffle=True), flat),
    "stored order": lambda mixed: flat_epochs(mixed.batches(7), flat),
    "images": lambda mixed: flat_epochs(ImageLoader(mixed, 7, 4), flat),
    "to_torch": lambda mixed: flat_epochs(mixed.to_torch(), lambda s: [e["number"] for e in s]),
}


def flat_epochs(loader, read):
    return [read(loader) for _ in range(3)]


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_has_exact_shares_and_no_example_repeats_early(web, books, name):
    mixed = pickle.loads(pickle.dumps(mix([web, books], weights=[0.7, 0.3])))
    epochs = LOADERS[name](mixed)
    assert len(mixed) == 100
    for epoch in epochs:
        assert [sum(n >= 100 for n in epoch[at : at + 10]) for at in range(0, 100, 10)] == [3] * 10
    for part in (range(90), range(100, 110)):
        own = [number for number in itertools.chain(*epochs) if number in part]
        for start in range(0, len(own) - len(part) + 1, len(part)):
            assert sorted(own[start : start + len(part)]) == list(part)


def test_the_size_the_weights_and_slices(web, books):
    def counts(*arguments, **options):
        return collections.Counter(flat(mix(*arguments, **options).batches(9, shuffle=True)))

    assert counts([web[::-30], books[8:]]) == dict.fromkeys([89, 59, 29, 108, 109], 1)
    assert counts([web[:1], web[1:2], books[:1]], [1, 1, 1], size=10) == {0: 4, 1: 3, 100: 3}
    assert counts([web[:0], books[:2]], [0, 5], size=6) == {100: 3, 101: 3}


def test_a_repeated_example_gets_a_new_crop(web, books):
    (batch,) = ImageLoader(mix([web[:1], books[:1]], size=8), 8, 4)
    assert len({image.tobytes() for image in batch["image"]}) == 8


def test_it_resumes_on_other_ranks_and_only_with_its_weights(web, books):
    def loader(batch_size, weights=(2, 1), **rank):
        return mix([web, books], weights).batches(batch_size, shuffle=True, seed=0, **rank)

    first = loader(12)
    first.set_epoch(1)
    batches = iter(first)
    next(batches)
    ranks = [loader(4, rank=rank, world_size=3) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(first.state_dict())
    with pytest.raises(UsageError, match="another dataset"):
        loader(12, (1, 1)).load_state_dict(first.state_dict())
    steps = [sorted(flat(step)) for step in zip(*ranks, strict=True)]
    assert steps == [sorted(flat([batch])) for batch in batches]


def test_only_the_features_that_are_read_must_agree(web, tmp_path):
    other = rows.store(tmp_path, FIELDS[:1], [{"number": -1}])
    with pytest.raises(UsageError, match="only one has the feature 'image'"):
        mix([web, other])
    narrowed = shardwright.open(web.path, features=["number"])
    assert sorted(flat(mix([narrowed, other]).batches(50))) == list(range(-1, 90))


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")], ["1", "2"], 3])
def test_wrong_weights_are_refused(web, weights):
    with pytest.raises(UsageError, match="weights must"):
        mix([web, web], weights)


def test_other_wrong_arguments_are_refused(web):
    for datasets, size, message in [
        ([], None, "a list of datasets"),
        (web, None, "a list of datasets"),
        ([web, web.path], None, "shardwright.open returned"),
        ([web, web[:0]], None, "is empty"),
        ([web, shardwright.open(web.path, decode=True)], None, "same `decode`"),
        ([web, web], 0, "size"),
    ]:
        with pytest.raises(UsageError, match=message):
            mix(datasets, [1, 1], size=size)


def test_a_joined_part_keeps_the_columns_of_each_of_its_datasets(tmp_path):
    fields, row = [Field("a", "int"), Field("b", "int")], {"a": 1, "b": 2}
    for name, order in (("ab", fields), ("ba", fields[::-1])):
        (tmp_path / name).mkdir()
        rows.store(tmp_path / name, order, [row] * 4, "avro")
    joined = shardwright.open([tmp_path / "ab", tmp_path / "ba"])
    [batch] = mix([joined]).batches(8)
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([1] * 8, [2] * 8)
