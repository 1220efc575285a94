"""What every storage must do, locally, on GCS and on S3."""

import contextlib
import functools
import gc
import random

import pytest
from google.cloud.storage import Client
from google.oauth2.credentials import Credentials

from shardwright import storage
from shardwright.storage import checksums, lease
from shardwright.storage import gcs as gcs_storage
from shardwright.storage.input_file import describe
from shardwright.util import concurrency
from tests.support.cloud.fixtures import S3_SERVERS
from tests.support.cloud.gcs import Fault

LARGE = random.Random(0).randbytes(900_000)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(gcs_storage, "_UPLOAD_CHUNK", 256 << 10)
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.05)


@pytest.fixture
def scale(request, monkeypatch):
    """How many times larger a file must be to have as many parts, since a real one is 5 MB."""
    times = 20 if "seaweed" in request.node.callspec.params.values() else 1
    monkeypatch.setattr("shardwright.storage.s3._UPLOAD_PART", times * (256 << 10))
    return times


@pytest.fixture(params=["local", "gcs", *S3_SERVERS])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue(request.param)
    return ("gs" if request.param == "gcs" else "s3") + "://bucket/some [folder] é"


def stream(path, data):
    with storage.get_filesystem(path).create(path) as write:
        for start in range(0, len(data), 70_000):
            write(data[start : start + 70_000])


@pytest.mark.parametrize("size", [0, 10, 512 << 10, len(LARGE)])
def test_a_file_comes_back_whole_and_in_ranges(root, size, scale):
    files, path, data = storage.get_filesystem(root), f"{root}/a/b #1?.bin", LARGE[:size] * scale
    size = len(data)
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
def test_a_write_that_fails_leaves_the_old_file(root, size, scale):
    def fail():
        with storage.get_filesystem(root).create(f"{root}/a") as write:
            write(LARGE[:size] * scale)
            raise KeyboardInterrupt

    storage.write(f"{root}/a", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    gc.collect()
    assert (storage.get_filesystem(root).names(root), storage.read(f"{root}/a")) == (["a"], b"old")


def test_folders_are_listed_over_many_pages_and_kept_apart(root, monkeypatch):
    monkeypatch.setattr("shardwright.storage.objects._LISTING_BATCH", 27)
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


def test_names_of_every_kind_are_listed_once_and_can_be_copied(root, monkeypatch):
    monkeypatch.setattr("shardwright.storage.objects._LISTING_BATCH", 2)
    # The first ones are in another order in a tree of folders than they are as text.
    names = ["a/1", "a/b/c", "a!/x", "a-b/1", "a.b", "a0"]
    names += ["x+y", "x y", "x%20y", "é", "x\ty", "x*?&=;", "x "]
    files = storage.get_filesystem(root)
    for name in names:
        storage.write(f"{root}/in/{name}", name.encode())
        files.copy(f"{root}/in/{name}", f"{root}/out/{name}")
    found = [entry.path for entry in files.walk(f"{root}/out", lambda name: False)]
    assert sorted(found) == sorted(names)
    assert [files.read(f"{root}/out/{name}").decode() for name in found] == found
    assert set(files.names(f"{root}/out")) == {name.split("/")[0] for name in names}


def test_a_lock_keeps_others_out_until_it_is_freed(root):
    files, path = storage.get_filesystem(root), f"{root}/work/lock"
    with files.lock(path) as still_held:
        with pytest.raises(BlockingIOError), files.lock(path):
            pytest.fail("locked twice")
        assert still_held()
    with files.lock(path) as still_held:
        assert still_held()
    assert not files.has_files(root)


def test_a_copy_is_whole_and_a_replaced_file_has_a_new_version(root, scale):
    files, data = storage.get_filesystem(root), LARGE * scale
    stream(f"{root}/a", data)
    files.move(f"{root}/a", f"{root}/b")
    assert files.size_and_crc32c(f"{root}/b") == (len(data), checksums.crc32c(data))
    (listed,) = files.walk(root, lambda name: False)
    assert listed.version == files.version(f"{root}/b") == files.open(f"{root}/b").version
    storage.write(f"{root}/b", LARGE[::-1])
    assert files.version(f"{root}/b") != listed.version


@pytest.mark.parametrize("new", [b"the new one", b"x"])
def test_an_open_object_never_gives_the_bytes_of_its_replacement(bucket, new):
    bucket.put("a", b"the old one")
    file = storage.get_filesystem(bucket.root).open(f"{bucket.root}/a")
    bucket.put("a", new)
    with pytest.raises(FileNotFoundError, match="://bucket/a: it was replaced"):
        file.read(4, 3)


def test_an_upload_keeps_to_its_precondition(bucket):
    files, path = storage.get_filesystem(bucket.root), f"{bucket.root}/a"
    files.upload(path, b"1", if_version=0)
    first = files.version(path)
    files.upload(path, b"2", if_version=first)
    for outdated in (0, first):
        with pytest.raises(FileExistsError):
            files.upload(path, b"3", if_version=outdated)
    files.remove(path, if_version=first)
    assert files.read(path) == b"2"
    files.remove(path, if_version=files.version(path))
    assert not files.has_files(bucket.root)
    with pytest.raises(FileExistsError):
        files.upload(path, b"3", if_version=first)


def test_a_dead_holders_lock_is_taken_over_and_a_lost_one_is_noticed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_STALE_SECONDS", 0.3)
    bucket.put("lock", b"a dead build")
    with storage.get_filesystem(bucket.root).lock(f"{bucket.root}/lock") as still_held:
        assert still_held()
        bucket.put("lock", b"the next build")
        assert not still_held()
    assert storage.read(f"{bucket.root}/lock") == b"the next build"


def test_a_folder_is_not_an_object_and_goes_with_its_last_one(bucket):
    files = storage.get_filesystem(bucket.root)
    bucket.put("in/a/b/1", b"")
    for missing in (files.read, files.open):
        with pytest.raises(FileNotFoundError):
            missing(f"{bucket.root}/in/a")
    files.remove(f"{bucket.root}/in/a/b/1")
    assert (files.names(f"{bucket.root}/in"), files.has_files(f"{bucket.root}/in")) == ([], False)


def test_one_of_many_uploads_with_the_same_precondition_wins(bucket):
    files, path = storage.get_filesystem(bucket.root), f"{bucket.root}/a"

    def wins(version, number):
        try:
            files.upload(path, f"{version} {number}".encode(), if_version=version)
        except FileExistsError:
            return False
        return True

    assert sum(concurrency.ordered_map(functools.partial(wins, 0), range(6), 6)) == 1
    again = functools.partial(wins, files.version(path))
    assert sum(concurrency.ordered_map(again, range(6), 6)) == 1


def test_a_slow_listing_shows_its_progress(bucket, monkeypatch, capsys):
    monkeypatch.setattr("shardwright.storage.objects._REPORT_SECONDS", -1)
    for name in "ab":
        bucket.put(name, b"")
    list(storage.get_filesystem(bucket.root).walk(bucket.root, lambda name: False))
    assert "Listed 2 files so far." in capsys.readouterr().err


def test_folder_markers_are_not_files(bucket):
    for name in ("in/", "in/a/", "in/a/1", "in/empty/"):
        bucket.put(name, b"")
    found = storage.get_filesystem(bucket.root).walk(f"{bucket.root}/in", lambda name: False)
    assert sorted(entry.path for entry in found) == ["a/1", "empty/"]


def test_s3_survives_faults_and_leaves_no_unfinished_upload(any_s3, scale):
    any_s3.faults += [Fault("^PUT .*partNumber=2", 503), Fault("^GET /bucket/a", None)]
    stream("s3://bucket/a", LARGE * scale)
    assert storage.read("s3://bucket/a") == LARGE * scale
    assert [fault.times for fault in any_s3.faults] == [0, 0]
    any_s3.faults.append(Fault("^PUT .*partNumber=2", 403))
    with pytest.raises(PermissionError, match="s3://bucket/b"):
        stream("s3://bucket/b", LARGE * scale)
    assert "Uploads" not in any_s3.client.list_multipart_uploads(Bucket="bucket")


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


def test_a_requester_pays_bucket_works_once_the_user_agrees_to_pay(bucket, monkeypatch):
    root, is_gcs = bucket.root, bucket.root.startswith("gs")
    files, bucket.requester_pays = storage.get_filesystem(root), "."
    with pytest.raises(PermissionError, match="BILLING_PROJECT" if is_gcs else "403"):
        files.read(f"{root}/in/a")
    monkeypatch.setenv("SHARDWRIGHT_GCS_BILLING_PROJECT", "payer")
    monkeypatch.setenv("SHARDWRIGHT_S3_REQUESTER_PAYS", "1")
    storage.write(f"{root}/in/a", b"x")
    files.move(f"{root}/in/a", f"{root}/in/b")
    assert (files.open(f"{root}/in/b").read(0, 1), files.names(f"{root}/in")) == (b"x", ["b"])
    files.remove_tree(f"{root}/in")
    assert not files.has_files(f"{root}/in")


def test_a_holder_whose_lock_was_deleted_leaves_the_next_ones_alone(tmp_path):
    files, path = storage.get_filesystem(str(tmp_path)), f"{tmp_path}/lock"
    with contextlib.ExitStack() as second:
        with files.lock(path):
            files.remove(path)
            still_held = second.enter_context(files.lock(path))
        assert still_held()


@pytest.mark.parametrize(
    ("root", "name", "expected"),
    [
        ("/in", "a, b.csv", "/in/a, b.csv"),
        ("/in/a, b.csv", "a, b.csv", "/in/a, b.csv"),
        ("/in/a, b.csv", "a, b.csv, line 2", "/in/a, b.csv, line 2"),
    ],
)
def test_a_message_names_a_file_with_a_comma_once(root, name, expected):
    assert describe(root, name) == expected
