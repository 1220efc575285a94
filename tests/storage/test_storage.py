"""What every storage must do, locally and on GCS."""

import contextlib
import functools
import gc
import random

import pytest
from google.cloud.storage import Client
from google.oauth2.credentials import Credentials

from shardwright import storage
from shardwright.storage import checksums, gcs_lock
from shardwright.storage import gcs as gcs_storage
from tests.support.cloud.gcs import Fault

LARGE = random.Random(0).randbytes(900_000)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(gcs_storage, "_UPLOAD_CHUNK", 256 << 10)
    monkeypatch.setattr(gcs_lock, "_RENEW_SECONDS", 0.05)


@pytest.fixture(params=["local", "gcs"])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue("gcs")
    return "gs://bucket/some [folder] é"


def stream(path, data):
    with storage.get_filesystem(path).create(path) as write:
        for start in range(0, len(data), 70_000):
            write(data[start : start + 70_000])


@pytest.mark.parametrize("size", [0, 10, 512 << 10, len(LARGE)])
def test_a_file_comes_back_whole_and_in_ranges(root, size):
    files, path, data = storage.get_filesystem(root), f"{root}/a/b #1?.bin", LARGE[:size]
    stream(path, data)
    assert files.read(path) == data
    assert files.size_and_crc32c(path) == (size, checksums.crc32c(data))
    file = files.open(path)
    assert [file.read(3, 5), file.read(size - 1 + (not size), 9), file.read(size, 9)] == [
        data[3:8],
        data[-1:],
        b"",
    ]


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_write_that_fails_leaves_the_old_file(root, size):
    def fail():
        with storage.get_filesystem(root).create(f"{root}/a") as write:
            write(LARGE[:size])
            raise KeyboardInterrupt

    storage.write(f"{root}/a", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    gc.collect()
    assert (storage.get_filesystem(root).names(root), storage.read(f"{root}/a")) == (["a"], b"old")


def test_folders_are_listed_over_many_pages_and_kept_apart(root):
    files, names = storage.get_filesystem(root), [f"in/{n % 30}/{n}" for n in range(60)]
    for name in [*names, "in/.hidden/x", "in_too/x"]:
        storage.write(f"{root}/{name}", b"12")
    found = files.walk(f"{root}/in", lambda name: name.startswith("."))
    assert sorted(entry[:2] for entry in found) == sorted((name[3:], 2) for name in names)
    assert len(files.names(f"{root}/in")) == 31
    files.remove_tree(f"{root}/in")
    assert (files.has_files(f"{root}/in"), files.names(root)) == (False, ["in_too"])
    for missing in (files.read, files.open, files.size_and_crc32c):
        with pytest.raises(FileNotFoundError):
            missing(f"{root}/in/0/0")


def test_a_lock_keeps_others_out_until_it_is_freed(root):
    files, path = storage.get_filesystem(root), f"{root}/work/lock"
    with files.lock(path) as still_held:
        with pytest.raises(BlockingIOError), files.lock(path):
            pytest.fail("locked twice")
        assert still_held()
    with files.lock(path) as still_held:
        assert still_held()
    assert not files.has_files(root)


def test_a_dead_holders_lock_is_taken_over_and_a_lost_one_is_noticed(gcs, monkeypatch):
    monkeypatch.setattr(gcs_lock, "_STALE_SECONDS", 0.3)
    gcs.put("lock", b"a dead build")
    with storage.get_filesystem("gs://bucket").lock("gs://bucket/lock") as still_held:
        assert still_held()
        gcs.put("lock", b"the next build")
        assert not still_held()
    assert storage.read("gs://bucket/lock") == b"the next build"


def test_folder_markers_are_not_files(gcs):
    for name in ("in/", "in/a/", "in/a/1", "in/empty/"):
        gcs.put(name, b"")
    found = storage.get_filesystem("gs://bucket").walk("gs://bucket/in", lambda name: False)
    assert sorted(entry.path for entry in found) == ["a/1", "empty/"]


@pytest.mark.parametrize("status", [429, 503, None])
def test_a_large_upload_streams_and_survives_faults(status, gcs):
    gcs.faults += [
        Fault("^POST", status),
        Fault("^PUT", status, after=1),
        Fault("^GET /down", status),
    ]
    stream("gs://bucket/a", LARGE)
    assert storage.read("gs://bucket/a") == LARGE
    assert (gcs.uploaded, [fault.times for fault in gcs.faults]) == (["a"], [0, 0, 0])
    assert sum(line.startswith("PUT") for line in gcs.log) == 4 + 1


def test_a_refusal_is_not_retried_and_names_the_path(gcs):
    gcs.faults.append(Fault("^GET /down", 403, times=9))
    with pytest.raises(PermissionError, match="gs://bucket/a"):
        storage.read("gs://bucket/a")
    assert gcs.faults[0].times == 8


def test_a_download_that_fails_its_checksum_is_tried_again(gcs):
    gcs.put("a", b"valid")
    right, gcs.objects["a"]["crc32c"] = gcs.objects["a"]["crc32c"], "AAAAAA=="
    answer = gcs.storage.get_file

    def heal_on_the_second_try(*arguments):
        if len(gcs.log) > 1:
            gcs.objects["a"]["crc32c"] = right
        return answer(*arguments)

    gcs.storage.get_file = heal_on_the_second_try
    assert (storage.read("gs://bucket/a"), len(gcs.log)) == (b"valid", 2)


def test_a_download_carries_the_clients_credentials(gcs, monkeypatch):
    signed = functools.partial(Client, credentials=Credentials("secret"))
    monkeypatch.setattr("google.cloud.storage.Client", signed)
    gcs.put("a", b"x")
    assert storage.read("gs://bucket/a") == b"x"
    assert gcs.last_headers["Authorization"] == "Bearer secret"


def test_a_holder_whose_lock_was_deleted_leaves_the_next_ones_alone(tmp_path):
    files, path = storage.get_filesystem(str(tmp_path)), f"{tmp_path}/lock"
    with contextlib.ExitStack() as second:
        with files.lock(path):
            files.remove(path)
            still_held = second.enter_context(files.lock(path))
        assert still_held()
