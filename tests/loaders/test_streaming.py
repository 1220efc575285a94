"""Epochs from a bucket. Every size in bytes is a hundredth of the real one, the dataset's too."""

import gc
import itertools
import os
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shardwright
from shardwright import DatasetError, Field, ImageLoader
from shardwright.loaders import order, reading, shuffles
from shardwright.readers import read_ahead, shard
from shardwright.storage import sharing
from tests.support import rows, samples

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

SLOW = pytest.mark.slow
SCALE, COUNT = 100, 3400
FIELDS = [Field("number", "int"), Field("padding", "bytes")]


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for module in (order, reading, shuffles, read_ahead, sharing):
        for name, value in vars(module).items():
            if "_BYTES" in name:
                monkeypatch.setattr(module, name, value // SCALE)
    monkeypatch.setattr(shard, "MAX_GAP", shard.MAX_GAP // SCALE)


def store(folder, numbers, name="tfrecord"):
    examples = [{"number": n, "padding": random.Random(n).randbytes(1050)} for n in numbers]
    return rows.store(folder, FIELDS, examples, name)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return store(tmp_path_factory.mktemp("rows"), range(COUNT))


@pytest.fixture
def url(gcs, local):
    return gcs.put_folder(local.path, "rows")


def numbers(batches):
    return [batch["number"].tolist() for batch in batches]


def measured(gcs, read):
    """Returns the result, the multiple of the bucket that it took, and the real MB a request."""
    stored = sum(int(each["size"]) for each in gcs.objects.values())
    gcs.log.clear()
    gcs.downloaded = 0
    return read(), gcs.downloaded / stored, stored * SCALE / len(gcs.log) / 1e6


@pytest.mark.parametrize(
    ("world_size", "workers", "batch_size"),
    [(3, 0, 8), (2, 2, 64), pytest.param(1, 0, 64, marks=SLOW), pytest.param(3, 4, 2, marks=SLOW)],
)
def test_ranks_download_their_own_part_in_large_requests(
    gcs, url, local, world_size, workers, batch_size, tmp_path
):
    def epoch(path, rank, workers=0):
        options = {"shuffle": True, "seed": 0, "rank": rank, "world_size": world_size}
        batches = shardwright.open(path).batches(batch_size, **options)
        found = numbers(DataLoader(batches, None, num_workers=workers) if workers else batches)
        assert not list(tmp_path.glob("*/*"))
        return found

    ranks = range(world_size)
    found, multiple, request = measured(gcs, lambda: [epoch(url, rank, workers) for rank in ranks])
    assert found == [epoch(local.path, rank) for rank in ranks]
    assert multiple <= 1.1
    assert request >= 2
    openings = [line for line in gcs.log if "rows-train" in line and "/download" not in line]
    assert len(openings) == 2 * world_size


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_image_loader_streams_the_batches_of_a_local_copy(gcs, tmp_path, shuffle):
    fields = [Field("number", "int"), Field("image", "image")]
    images = [samples.jpeg(n, (24, 24)) for n in range(7)]
    copy = rows.store(tmp_path, fields, [{"number": n, "image": images[n % 7]} for n in range(900)])
    remote = shardwright.open(gcs.put_folder(copy.path, "photos"))

    def epoch(dataset):
        loader = ImageLoader(dataset, 50, 4, shuffle=shuffle)
        return [(batch["number"].tolist(), batch["image"].tobytes()) for batch in loader]

    found, multiple, request = measured(gcs, lambda: epoch(remote))
    assert found == epoch(copy)
    assert multiple <= 1
    assert request >= 2


def test_a_loader_that_is_made_in_workers_has_new_orders_and_leaves_no_files(url, tmp_path):
    dataset = shardwright.open(url)[:200]

    class Wrapper(IterableDataset):
        def __iter__(self):
            for batch in dataset.batches(50, shuffle=True):
                yield {**batch, "padding": 0, "files": len(list(tmp_path.glob("shardwright-*")))}

    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(Wrapper(), batch_size=None, num_workers=2, generator=generator)
    first, second = list(loader), list(loader)
    assert sorted(itertools.chain(*numbers(first))) == list(range(200))
    assert numbers(first) != numbers(second)
    assert not any(batch["files"] for batch in first)


def test_a_ranks_loader_that_is_made_in_a_worker_needs_the_epoch(url):
    dataset = shardwright.open(url)[:200]

    class Wrapper(IterableDataset):
        epoch = None

        def __iter__(self):
            batches = dataset.batches(50, shuffle=True, rank=0, world_size=2)
            if self.epoch is not None:
                batches.set_epoch(self.epoch)
            return iter(batches)

    loader = DataLoader(Wrapper(), batch_size=None, num_workers=1)
    with pytest.raises(shardwright.UsageError, match="cannot know the epoch"):
        list(loader)
    Wrapper.epoch = 0
    first = numbers(loader)
    Wrapper.epoch = 1
    assert numbers(loader) != first


def test_a_resume_in_the_bucket_downloads_only_the_rest(gcs, url, local):
    first = local.to_torch()
    examples = iter(first)
    assert len(list(itertools.islice(examples, COUNT * 2 // 3))) == 2266
    resumed = shardwright.open(url).to_torch()
    resumed.load_state_dict(first.state_dict())
    found, multiple, _ = measured(gcs, lambda: list(resumed))
    assert found == list(examples)
    assert multiple <= 0.55


def test_a_mixture_streams_on_several_ranks(gcs, url, local, tmp_path):
    other = store(tmp_path, range(COUNT, COUNT + 1500), "array_record")
    paths = [url, gcs.put_folder(other.path, "other")]

    def epoch(paths, rank):
        mixed = shardwright.mix([shardwright.open(path) for path in paths])
        return numbers(mixed.batches(8, shuffle=True, seed=0, rank=rank, world_size=3))

    found, multiple, request = measured(gcs, lambda: [epoch(paths, rank) for rank in range(3)])
    assert found == [epoch([local.path, other.path], rank) for rank in range(3)]
    assert found[1] == epoch([local.path, paths[1]], 1)
    assert multiple <= 1.1
    assert request >= 2


def test_it_holds_a_few_rounds_and_not_the_dataset(gcs, url, monkeypatch):
    monkeypatch.setattr(shuffles, "ROUND_BYTES", 400_000)
    monkeypatch.setattr(shuffles, "_WINDOW_BYTES", 130_000)
    for name in ("_AHEAD_BYTES", "_MIN_AHEAD_BYTES"):
        monkeypatch.setattr(reading, name, 260_000)
    made, start = [], read_ahead.Download.__init__

    def noted(download, *arguments):
        start(download, *arguments)
        made.append(weakref.ref(download))

    monkeypatch.setattr(read_ahead.Download, "__init__", noted)
    gc.disable()
    try:
        held = [
            sum(len(each.records) for each in [ref() for ref in made] if each)
            for _ in shardwright.open(url).batches(50, shuffle=True)
        ]
    finally:
        gc.enable()
    assert COUNT / 10 < max(held) <= 4 * COUNT / 10


def test_damage_and_failed_downloads_reach_the_loop(gcs, url):
    name = "rows/rows-train.tfrecord-1-of-2"
    loader = shardwright.open(url).batches(64, shuffle=True)
    assert len(list(loader)) == len(loader)
    data = bytearray(gcs.contents("rows")[name.removeprefix("rows/")])
    data[len(data) // 2] ^= 1
    gcs.put(name, bytes(data))
    with pytest.raises(FileNotFoundError, match="1-of-2: it was replaced"):
        list(loader)
    with pytest.raises(DatasetError, match=r"1-of-2, record 8\d\d"):
        list(shardwright.open(url).batches(64, shuffle=True))


def test_a_team_fetches_once_and_goes_on_without_a_folder(tmp_path, capsys):
    fetched, content = [], os.urandom(50_000)

    def fetch():
        fetched.append(1)
        return content

    team = sharing.Team(str(tmp_path / "loader/pass"), 2)
    shared = [team.get("run", fetch) for _ in range(2)]
    assert [each[7:49_000] for each in shared] == [content[7:49_000]] * 2
    assert (len(fetched), os.listdir(team.folder)) == (1, [])
    (tmp_path / "file").touch()
    assert sharing.Team(str(tmp_path / "file/pass"), 2).get("run", fetch) == content
    assert "Set TMPDIR" in capsys.readouterr().err
