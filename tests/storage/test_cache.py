import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.errors import UsageError
from shardwright.storage import cache
from shardwright.storage.cache import Cache, CachedFile, open_cache

BLOCK, SEGMENT = 16, 128
SEGMENT_FILE = SEGMENT + 8 * SEGMENT // BLOCK


@pytest.fixture(autouse=True, scope="module")
def small_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_BLOCK_SIZE", BLOCK)
        patch.setattr(cache, "_SEGMENT_SIZE", SEGMENT)
        yield


class Original:
    """Random bytes behind a cache. `fetched` has the size of each download."""

    def __init__(self, folder, limit=None, number=0, size=1000):
        self.data, self.fetched = random.Random(number).randbytes(size), []
        self.cache, key = Cache(str(folder), limit), f"{number:032x}"
        self.cache.wanted.add(key)
        self.file = CachedFile(self.cache, f"{key}-shard", size, self._fetch)

    def _fetch(self, offset, size):
        self.fetched.append(size)
        return self.data[offset : offset + size]

    def epoch(self):
        """Checks every byte, and returns the number that were downloaded."""
        self.fetched.clear()
        for offset in range(0, len(self.data), 64):
            assert self.file.read(offset, 64) == self.data[offset : offset + 64]
        return sum(self.fetched)


def segments(folder):
    return sorted(folder.glob("segments/*.segment"))


def used(folder):
    return sum(path.stat().st_size for path in segments(folder))


@given(
    reads=st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 400)), max_size=12),
    limit=st.none() | st.integers(1, 2000),
)
def test_any_read_is_right_takes_one_request_and_keeps_the_limit(tmp_path_factory, reads, limit):
    folder = tmp_path_factory.mktemp("cache")
    original = Original(folder, limit)
    for again in (False, True):
        for offset, size in reads:
            original.fetched.clear()
            assert original.file.read(offset, size) == original.data[offset : offset + size]
            assert len(original.fetched) <= (0 if again and limit is None else 1)
            assert sum(original.fetched) < size + 2 * BLOCK
    assert limit is None or used(folder) <= limit


def test_a_file_that_is_too_large_keeps_its_first_part(tmp_path):
    assert Original(tmp_path, 3 * SEGMENT_FILE).epoch() == 1000
    assert Original(tmp_path, 3 * SEGMENT_FILE).epoch() == 1000 - 3 * SEGMENT


def test_the_least_recently_used_file_makes_room_and_the_users_files_stay(tmp_path):
    first, second, third = (Original(tmp_path, 4 * SEGMENT_FILE, n, 2 * SEGMENT) for n in range(3))
    first.epoch(), second.epoch()
    (tmp_path / "segments/notes.txt").write_bytes(bytes(5000))
    for path in (*segments(tmp_path), tmp_path / "segments/notes.txt"):
        os.utime(path, (0, 0))
    first.epoch(), third.epoch()
    assert [each.epoch() for each in (first, third, second)] == [0, 0, 2 * SEGMENT]
    assert (tmp_path / "segments/notes.txt").exists()


def test_a_lower_limit_shrinks_the_cache_and_a_small_disk_keeps_some_room(tmp_path, monkeypatch):
    Original(tmp_path).file.read(0, 900)
    segments(tmp_path)[0].unlink()
    Original(tmp_path, 2 * SEGMENT_FILE).epoch()
    assert 0 < used(tmp_path) <= 2 * SEGMENT_FILE

    def disk_usage(_):
        return types.SimpleNamespace(free=1000 - used(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    Original(tmp_path, number=1).epoch()
    assert 700 < used(tmp_path) <= 900


def test_scattered_reads_take_the_space_that_they_will_fill(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_BLOCK_SIZE", 1 << 10)
    monkeypatch.setattr(cache, "_SEGMENT_SIZE", 64 << 10)
    disk = 512 << 10

    def disk_usage(_):
        taken = sum(512 * path.stat().st_blocks for path in segments(tmp_path))
        return types.SimpleNamespace(free=disk - taken)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    file = Original(tmp_path, size=2 * disk).file
    for offset in range(0, file.size, 64 << 10):
        file.read(offset, 1)
    assert disk / 2 < used(tmp_path) <= 0.9 * disk


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "remove"])
def test_damage_only_costs_a_download(damage, tmp_path):
    original = Original(tmp_path)
    original.epoch()
    path, other = segments(tmp_path)[:2]
    data = path.read_bytes()
    if damage == "remove":
        shutil.rmtree(tmp_path)
    else:
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        path.write_bytes({"flip": flipped, "cut": data[:100], "swap": other.read_bytes()}[damage])
    assert original.epoch() > 0
    assert original.epoch() == 0


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def test_processes_share_a_small_cache_while_others_are_killed(tmp_path):
    def read(number, epochs):
        for _ in range(epochs):
            Original(tmp_path, 5 * SEGMENT_FILE, number).epoch()

    readers = [in_child(lambda n=n: read(n % 2, 20)) for n in range(3)]
    for number in range(5):
        victim = in_child(lambda n=number: read(n, 10**9))
        victim.join(0.01 * (number + 1))
        victim.kill()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL
    for reader in readers:
        reader.join()
        assert reader.exitcode == 0
    assert used(tmp_path) <= 5 * SEGMENT_FILE
    assert [Original(tmp_path, 20 * SEGMENT_FILE).epoch() for _ in range(2)][1] == 0


def test_a_disk_that_refuses_writes_gives_one_note(tmp_path, capsys):
    original = Original(tmp_path)
    original.file.read(0, 1)  # Its segment exists, and the others cannot be made.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        original.epoch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("goes on without the cache") == 1
    assert len(segments(tmp_path)) == 1
    assert int.from_bytes((tmp_path / "segments/usage").read_bytes()) == SEGMENT_FILE
    assert original.epoch() > 0
    assert original.epoch() == 0


def test_a_value_is_checked_and_counted(tmp_path):
    values = Cache(str(tmp_path), 100)
    values.put("a", b"x" * 60)
    values.put("b", b"y" * 60)
    assert [pickle.loads(pickle.dumps(values)).get(key) for key in "ab"] == [b"x" * 60, None]
    (path,) = segments(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    assert values.get("a") is None


def test_wrong_options_are_named(tmp_path):
    (tmp_path / "file").touch()
    for folder, size, message in [
        (None, "1GB", "needs cache_dir"),
        (tmp_path, "much", "not a size"),
        (tmp_path, 0, "cache_size must be"),
        ("s3://bucket/cache", None, "local folder"),
        (tmp_path / "file", None, "cannot be made a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_cache(folder, size)
