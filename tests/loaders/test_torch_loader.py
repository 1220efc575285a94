"""`TorchLoader`, and the collation of `to_torch`. tests/integration/frameworks trains with them."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import shardwright
from shardwright import TorchLoader, UsageError
from shardwright.schema.field import Field, list_of
from tests.support import rows


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    examples = [{"n": number} for number in range(129)]
    return rows.store(tmp_path_factory.mktemp("rows"), [Field("n", "int")], examples)


def values(batches):
    return [batch["n"].tolist() for batch in batches]


def test_a_stream_has_equal_steps_where_a_data_loader_cannot(numbers):
    loaders = [TorchLoader(numbers.to_torch(rank=n, world_size=2), 16) for n in range(2)]
    epochs = list(map(values, loaders))
    assert list(map(len, loaders)) == list(map(len, epochs)) == [5, 5]
    assert sorted(itertools.chain(*epochs[0], *epochs[1])) == list(range(129))
    dropping = TorchLoader(numbers[:127].to_torch(rank=0, world_size=2), 16, drop_last=True)
    assert len(dropping) == len(values(dropping)) == 3


@pytest.mark.parametrize("is_stream", [True, False])
def test_the_state_is_exact_while_workers_read_ahead(is_stream, numbers):
    def loader(**options):
        if is_stream:
            return TorchLoader(numbers.to_torch(seed=3), 16, **options)
        return TorchLoader(numbers.batches(16, shuffle=True, seed=3), **options)

    unbroken = loader()
    first, second = values(unbroken), values(unbroken)
    broken, resumed, skipping = loader(num_workers=2), loader(), loader()
    assert values(itertools.islice(broken, 3)) == first[:3] != second[:3]
    resumed.load_state_dict(broken.state_dict())
    skipping.set_epoch(0, step=3)
    assert skipping.state_dict() == resumed.state_dict()
    assert values(resumed) + values(resumed) == first[3:] + second
    assert values(skipping) == first[3:]


def test_wrong_arguments_are_named(numbers):
    for loader, options, message in [
        (numbers, {}, "Give TorchLoader a loader"),
        (numbers.batches(4), {"batch_size": 4}, "makes its own batches"),
        (numbers.to_torch(), {"shuffle": True}, "takes no shuffle"),
        (numbers.to_torch(), {"batch_size": 0}, "batch_size must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            TorchLoader(loader, **options)


@pytest.mark.filterwarnings("error")  # PyTorch warns of an array that is read-only.
@pytest.mark.parametrize("count", [4, 64])  # Many examples are decoded together.
@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_tensors_and_lists_of_numbers_collate_into_one_tensor(name, count, tmp_path):
    fields = [
        Field("tokens", "tensor", dtype="int32", shape=(512,)),
        list_of("ids", Field("", "int")),
        Field("inner", "record", children=(list_of("grid", list_of("", Field("", "float"))),)),
    ]
    examples = [
        {"tokens": np.full(512, n, np.int32), "ids": [n, 1, 2], "inner": {"grid": [[n / 2]] * 2}}
        for n in range(count)
    ]
    dataset = rows.store(tmp_path, fields, examples, name)
    stream = dataset.to_torch(shuffle=False)
    batch = next(iter(torch.utils.data.DataLoader(stream, 4)))
    assert batch["tokens"].equal(torch.arange(4, dtype=torch.int32)[:, None].expand(4, 512))
    assert batch["ids"].tolist() == [[n, 1, 2] for n in range(4)]
    assert batch["inner"]["grid"].tolist() == [[[n / 2]] * 2 for n in range(4)]
    assert (batch["ids"].dtype, batch["inner"]["grid"].dtype) == (torch.int64, torch.float32)
    example = pickle.loads(pickle.dumps(next(iter(stream))))
    assert example["ids"] + [0] == [*dataset[0]["ids"], 0]  # A collate_fn still gets a list.


def test_lists_of_different_lengths_ask_for_a_collate_fn(tmp_path):
    examples = [{"ids": [1]}, {"ids": [2, 3]}]
    rows.store(tmp_path, [list_of("ids", Field("", "int"))], examples)
    stream = shardwright.open(tmp_path).to_torch(shuffle=False)
    with pytest.raises(UsageError, match="collate_fn"):
        list(TorchLoader(stream, 2))
    assert list(TorchLoader(stream, 2, collate_fn=list)) == [examples]
