"""`cache_dir` of `shardwright.open`. tests/storage/test_cache.py tests the folder itself."""

import pickle

import pytest

import shardwright
from shardwright import storage
from shardwright.builders.table import Table
from shardwright.errors import DatasetError
from tests.support import samples


def upload(folder, url):
    for name, data in samples.contents(folder).items():
        storage.write(f"{url}/{name}", data)
    return url


def requests_for_shards(server):
    found = [line for line in server.log if "-of-" in line]
    server.log.clear()
    return found


def table(folder, word):
    rows = "".join(f"{number},{word}\n" for number in range(50))
    source = samples.write_files(folder, {"t.csv": f"n,word\n{rows}".encode()}) / "t.csv"
    return samples.build(source, folder / "out", Table, num_shards=2).path


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Two datasets whose files have the same names and sizes."""
    return [table(tmp_path_factory.mktemp(word), word) for word in ("old", "new")]


def test_a_cached_epoch_makes_no_request_in_any_format(any_dataset, gcs, tmp_path):
    url = gcs.put_folder(any_dataset, "pets")

    def epoch(dataset):
        return [batch["image"].tobytes() for batch in shardwright.ImageLoader(dataset, 8, 16)]

    first = epoch(shardwright.open(url, cache_dir=tmp_path))
    assert requests_for_shards(gcs)
    again = pickle.loads(pickle.dumps(shardwright.open([url], cache_dir=tmp_path)))
    assert epoch(again) == first
    assert list(again) == list(shardwright.open(any_dataset))
    assert again[7] == shardwright.open(any_dataset)[7]
    assert not requests_for_shards(gcs)


def test_a_replaced_dataset_is_never_served(bucket, tables, tmp_path):
    old, new = tables
    url = upload(old, f"{bucket.root}/rows")
    opened = shardwright.open(url, cache_dir=tmp_path, cache_size="1MB")
    assert opened[0]["word"] == "old"
    upload(new, url)
    with pytest.raises(DatasetError):  # The second shard was not cached.
        list(opened)
    for is_cached in (False, True):
        bucket.log.clear()
        assert list(shardwright.open(url, cache_dir=tmp_path)) == list(shardwright.open(new))
        assert bool(requests_for_shards(bucket)) != is_cached


def test_a_damaged_object_is_forgotten_so_that_its_repair_is_read(gcs, tables, tmp_path):
    url, shard = gcs.put_folder(tables[0], "rows"), samples.shard_paths(tables[0])[0]
    gcs.put(f"rows/{shard.name}", shard.read_bytes().replace(b"old", b"bad", 1))
    with pytest.raises(DatasetError, match="record 0"):
        list(shardwright.open(url, cache_dir=tmp_path))
    gcs.put(f"rows/{shard.name}", shard.read_bytes())
    assert list(shardwright.open(url, cache_dir=tmp_path)) == list(shardwright.open(tables[0]))


def test_external_files_are_cached_by_their_version(gcs, tables, tmp_path):
    for folder, word in zip(tables, (b"old", b"new"), strict=True):
        gcs.put("loose/a.tfrecord", samples.shard_paths(folder)[0].read_bytes())
        for is_cached in (False, True):
            dataset = shardwright.open("gs://bucket/loose", cache_dir=tmp_path)
            gcs.log.clear()
            assert {row["word"] for row in dataset} in ({word}, {word.decode()})
            assert bool(gcs.log) != is_cached


def test_a_local_dataset_is_not_copied(tables, tmp_path):
    assert len(list(shardwright.open(tables[0], cache_dir=tmp_path))) == 50
    assert not list(tmp_path.rglob("*.segment"))
