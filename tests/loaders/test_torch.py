"""With PyTorch's real DataLoader, torchdata's StatefulDataLoader and torch.distributed."""

import itertools
import json
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardwright
from shardwright import ImageLoader, UsageError
from tests.support import rows, samples

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")

COUNT = 103


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return shardwright.open(rows.build(tmp_path_factory.mktemp("t"), COUNT, config="avro"))


@pytest.fixture(scope="module")
def photos(pets, tmp_path_factory):
    return shardwright.open(samples.build(pets, tmp_path_factory.mktemp("d"), num_shards=2).path)


def numbers(batches):
    return [batch["number"].tolist() for batch in batches]


def is_whole(batches):
    return sorted(itertools.chain(*batches)) == list(range(COUNT))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_map_style_after_a_first_read(start, tmp_path, gcs):
    datasets = [
        shardwright.open(rows.build(tmp_path, 9, data_dir, config=name))
        for name in ("tfrecord", "avro")
        for data_dir in (tmp_path, "gs://bucket/d")
    ]
    wanted = [example for dataset in datasets for example in dataset]
    streamed = list(datasets[-1].to_torch())
    assert sorted(streamed, key=str) == sorted(wanted[-9:], key=str)
    every = torch.utils.data.ConcatDataset(datasets)
    assert list(DataLoader(every, None, num_workers=2, multiprocessing_context=start)) == wanted


@pytest.mark.parametrize(("start", "workers"), [("fork", 3), ("spawn", 2)])
def test_persistent_workers_follow_the_epoch(table, start, workers):
    stream, twin = table.to_torch(loader_batch_size=8), table.to_torch(loader_batch_size=8)
    loader = DataLoader(
        stream, 8, num_workers=workers, persistent_workers=True, multiprocessing_context=start
    )
    epochs = [numbers(loader) for _ in range(2)]
    assert all(map(is_whole, epochs))
    assert epochs[0] != epochs[1]
    fresh_workers = DataLoader(twin, 8, num_workers=workers)
    assert [numbers(fresh_workers) for _ in range(2)] == epochs
    stream.set_epoch(0)
    taken = numbers(itertools.islice(stream.track(loader), 3))
    state = stream.state_dict()
    assert numbers(loader) == epochs[1]
    stream.load_state_dict(state)
    assert taken + numbers(loader) == epochs[0] == numbers(DataLoader(table.to_torch(), 8))


class LateWorker(torch.utils.data.IterableDataset):
    """Worker 1 starts its first pass only once worker 0 has started its second."""

    def __init__(self, stream):
        self.stream, self.passes, self.overtaken = stream, 0, multiprocessing.Event()

    def __iter__(self):
        if torch.utils.data.get_worker_info().id == 1:
            assert self.overtaken.wait(60)
        examples = iter(self.stream)
        self.passes += 1
        if self.passes == 2:
            self.overtaken.set()
        return examples


def test_a_worker_that_is_late_for_a_peek_stays_in_step(table):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(LateWorker(table.to_torch()), 8, **options)
    next(iter(loader))
    assert is_whole(numbers(loader))
    assert is_whole(numbers(loader))


def test_epochs_differ_when_the_program_reseeds_pytorch(table):
    loader, epochs = DataLoader(table.to_torch(), 8, num_workers=2), []
    for _ in range(2):
        torch.manual_seed(0)
        epochs.append(numbers(loader))
    assert all(map(is_whole, epochs))
    assert epochs[0] != epochs[1]


def test_only_the_last_batch_is_short_if_the_stream_knows_the_size(table):
    loader = DataLoader(table.to_torch(loader_batch_size=10), 10, num_workers=3)
    batches = numbers(loader)
    assert is_whole(batches)
    assert list(map(len, batches)) == [10] * (len(loader) - 1) + [3]


def test_workers_may_outnumber_the_examples(table):
    found = numbers(DataLoader(table[:2].to_torch(), 4, num_workers=3))
    assert sorted(found) == [[example["number"]] for example in table[:2]]


@pytest.mark.parametrize(
    ("workers", "batch_size", "drop_last"), [(0, 9, False), (3, 17, False), (2, 13, True)]
)
def test_a_plain_data_loader_resumes_after_any_batch(table, workers, batch_size, drop_last):
    def made():
        stream = table.to_torch(shuffle_buffer=20, loader_batch_size=batch_size)
        return stream, DataLoader(stream, batch_size, num_workers=workers, drop_last=drop_last)

    wanted, found = numbers(made()[1]), []
    state = made()[0].state_dict()
    for _ in wanted:
        stream, loader = made()
        stream.load_state_dict(json.loads(json.dumps(state)))
        for batch in stream.track(loader):
            found += numbers([batch])
            state = stream.state_dict()
            break
    assert found == wanted
    assert state["epoch"] == 0  # Or `set_epoch(0)` would start that epoch again.


def test_single_examples_from_workers_resume_whatever_the_streams_batch_size(table):
    stream = table.to_torch(loader_batch_size=16)
    loader = DataLoader(stream, batch_size=None, num_workers=2)
    found = list(itertools.islice(stream.track(loader), 5))
    stream.load_state_dict(stream.state_dict())
    assert is_whole([[example["number"] for example in [*found, *stream]]])


def test_one_ranks_state_resumes_other_ranks_and_workers(table):
    def made(batch_size, workers, **rank):
        stream = table.to_torch(**rank)
        return stream, DataLoader(stream, batch_size, num_workers=workers)

    def joined(of_ranks):
        return [sorted(itertools.chain(*step)) for step in zip(*of_ranks, strict=True)]

    wanted, found = joined([numbers(made(12, 0)[1])]), []
    first, loader = made(6, 2, rank=1, world_size=2)
    assert len(list(itertools.islice(first.track(loader), 3))) == 3
    for rank in range(3):
        stream, loader = made(4, rank, rank=rank, world_size=3)
        stream.load_state_dict(first.state_dict())
        found.append(numbers(stream.track(loader)))
    assert joined(found) == wanted[3:]


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 6), (True, 5)])
def test_tracked_ranks_take_equal_steps_and_end_alike(table, drop_last, steps):
    states = []
    for rank in range(2):
        stream = table[:95].to_torch(rank=rank, world_size=2)
        loader = DataLoader(stream, 8, num_workers=2 * rank, drop_last=drop_last)
        states.append([stream.state_dict() for _ in stream.track(loader)])
    assert states[0] == states[1]
    assert len(states[0]) == steps
    stream.load_state_dict(states[0][-1])
    assert numbers(loader) == []


def test_a_rank_that_peeks_through_workers_never_goes_astray(table):
    def made():
        batches = table.batches(4, shuffle=True, seed=0, rank=0, world_size=2)
        return batches, DataLoader(batches, None, num_workers=2)

    twin = made()[1]
    wanted, (batches, loader) = [numbers(twin), numbers(twin)], made()
    next(batches.track(loader))
    assert [numbers(batches.track(loader)), numbers(loader)] == wanted
    next(iter(loader))
    with pytest.raises(UsageError, match="set_epoch"):
        next(iter(loader))


def test_persistent_workers_take_the_seed_of_a_state(table):
    first, resumed = (table.batches(10, shuffle=True) for _ in range(2))
    loader = DataLoader(resumed, None, num_workers=1, persistent_workers=True)
    rest = iter(first)
    assert numbers([next(rest)]) != numbers(loader)[:1]
    resumed.load_state_dict(first.state_dict())
    assert numbers(loader) == numbers(rest)


def test_a_state_that_would_be_wrong_is_refused(table):
    stream = table.to_torch()
    loader = DataLoader(stream, 8, num_workers=2)
    next(iter(loader))
    with pytest.raises(UsageError, match=r"track\(loader\)"):
        stream.state_dict()
    stream.set_epoch(1)
    assert stream.state_dict()["epoch"] == 1
    with pytest.raises(UsageError, match="this same dataset"):
        next(table.to_torch().track(loader))
    stateful = StatefulDataLoader(table.to_torch(), 8, num_workers=2)
    next(iter(stateful))
    other = StatefulDataLoader(table[:].to_torch(loader_batch_size=8), 8, num_workers=2)
    other.load_state_dict(stateful.state_dict())
    with pytest.raises(UsageError, match="only with the same ranks"):
        next(iter(other))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_data_loader_resumes(table, workers, persistent):
    def made():
        options = {"num_workers": workers, "persistent_workers": persistent}
        return StatefulDataLoader(table.to_torch(), 20, **options)

    loader = made()
    numbers(loader)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    ended, following = loader.state_dict(), numbers(loader)
    for taken in (1, len(batches)):
        resumed = made()
        resumed.load_state_dict(states[taken - 1])
        assert numbers(resumed) == numbers(batches[taken:])
        assert numbers(resumed) == following
    resumed = made()
    resumed.load_state_dict(ended)
    assert numbers(resumed) == following


def test_an_image_loader_in_workers_gives_its_own_batches_once_and_resumes(photos):
    def made():
        images = ImageLoader(photos, 8, 16)
        return images, DataLoader(images, None, num_workers=3)

    def pixels(batches):
        return [bytes(torch.as_tensor(batch["image"]).numpy()) for batch in batches]

    wanted = pixels(made()[1])
    assert sorted(wanted) == sorted(pixels(made()[0]))
    (images, loader), (resumed, rest) = made(), made()
    found = pixels(itertools.islice(images.track(loader), 4))
    resumed.load_state_dict(images.state_dict())
    assert found + pixels(rest) == wanted


RANKS = """
import json, multiprocessing, pathlib, sys
import torch.distributed
from torch.utils.data import DataLoader
import shardwright

def train(rank, stream, images):
    store = f"file://{pathlib.Path('store').absolute()}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    start = ["fork", "spawn"][rank]
    loader = DataLoader(stream, 8, num_workers=3 - 2 * rank, multiprocessing_context=start)
    numbers = [batch["number"].tolist() for batch in loader]
    names = [name for batch in images for name in batch["filename"]]
    pathlib.Path(f"{rank}.json").write_text(json.dumps([numbers, names]))
    torch.distributed.barrier()
    assert "tensorflow" not in sys.modules

if __name__ == "__main__":
    table, photos = map(shardwright.open, sys.argv[1:])
    readers = table.to_torch(loader_batch_size=8), shardwright.ImageLoader(photos, size=8)
    torch.multiprocessing.start_processes(train, readers, nprocs=2, start_method="fork")
"""


def test_ranks_come_from_torch_distributed(table, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(RANKS)
    samples.run("python", "train.py", table.path, photos.path, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert is_whole(first[0] + second[0])
    assert len(first[1]) == len(second[1])
    assert sorted(first[1] + second[1]) == sorted(example["filename"] for example in photos)
