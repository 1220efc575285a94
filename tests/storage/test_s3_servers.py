"""How Amazon's S3, its directory buckets and other makers' servers differ."""

import base64
import hashlib
import io
import random
import re

import pytest

from shardwright import storage
from shardwright.storage import checksums, s3_connection
from shardwright.storage import s3 as s3_storage
from shardwright.storage.base import list_all

PART = 256 << 10
DATA = random.Random(0).randbytes(4 * PART + 5)
FILES = storage.get_filesystem("s3://bucket")


@pytest.fixture
def uploads(s3, monkeypatch):
    """Records the headers and the body of each upload and each part."""

    def record(request):
        if request["REQUEST_METHOD"] == "PUT" and "HTTP_X_AMZ_COPY_SOURCE" not in request:
            body = request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            request["wsgi.input"] = io.BytesIO(body)
            seen.append((request, body))

    seen, s3.refusal = [], record
    monkeypatch.setattr(s3_storage, "_UPLOAD_PART", PART)
    return seen


def md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


@pytest.mark.parametrize("step", [70_000, len(DATA)])
def test_every_part_but_the_last_has_one_size(step, uploads):
    with FILES.create("s3://bucket/a") as write:
        for start in range(0, len(DATA), step):
            write(DATA[start : start + step])
    assert [len(body) for _, body in uploads] == [PART] * 4 + [5]
    assert FILES.read("s3://bucket/a") == DATA


def test_parts_grow_only_to_stay_under_the_limit_on_their_number(uploads, monkeypatch):
    monkeypatch.setattr(s3_storage, "_EQUAL_PARTS", 1)
    monkeypatch.setattr(s3_storage, "_PARTS_PER_STEP", 1)
    storage.write("s3://bucket/a", DATA)
    assert [len(body) for _, body in uploads] == [PART, PART, 2 * PART, 5]


@pytest.mark.parametrize("place", ["variable", "file"])
def test_a_server_that_takes_no_crc32c_verifies_by_md5(place, s3, uploads, tmp_path, monkeypatch):
    def refuse_checksums(request, record=s3.refusal):
        if any("CHECKSUM" in name and "MODE" not in name for name in request):
            return 501, "NotImplemented", "Header 'x-amz-checksum-crc32c' not implemented"
        return record(request)

    s3.refusal = refuse_checksums
    with pytest.raises(OSError, match="set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        storage.write("s3://bucket/a", b"small")
    s3_connection._connector.cache_clear()
    if place == "variable":
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED")
    else:
        (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = when_required")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for data in (b"small", DATA):
        storage.write("s3://bucket/a", data)
        FILES.move("s3://bucket/a", "s3://bucket/b")
        assert FILES.size_and_crc32c("s3://bucket/b") == (len(data), checksums.crc32c(data))
    assert len(uploads) == 1 + 5
    assert all(request["HTTP_CONTENT_MD5"] == md5(body) for request, body in uploads)


def test_another_makers_server_gets_an_md5_since_it_may_ignore_a_crc32c(uploads):
    storage.write("s3://bucket/a", b"small")
    ((request, body),) = uploads
    assert request["HTTP_CONTENT_MD5"] == md5(body)
    assert request["HTTP_X_AMZ_CHECKSUM_CRC32C"] == checksums.as_base64(checksums.crc32c(body))


@pytest.mark.parametrize(
    ("endpoint", "bucket", "is_flat", "verified_by"),
    [
        (None, "photos", True, {"ChecksumCRC32C"}),
        (
            "http://ec2-1-2-3-4.compute-1.amazonaws.com",
            "photos",
            False,
            {"ChecksumCRC32C", "ContentMD5"},
        ),
        (
            "https://s3-of-ours.us-east-1.elb.amazonaws.com",
            "photos",
            False,
            {"ChecksumCRC32C", "ContentMD5"},
        ),
        ("https://s3.cn-north-1.amazonaws.com.cn", "photos", True, {"ChecksumCRC32C"}),
        (None, "photos--usw2-az1--x-s3", False, {"ChecksumCRC32C"}),
        ("http://127.0.0.1:9", "photos", False, {"ChecksumCRC32C", "ContentMD5"}),
    ],
)
def test_only_amazons_general_buckets_are_trusted_to_list_in_order(
    endpoint, bucket, is_flat, verified_by, monkeypatch
):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    connection = s3_connection.Connection(fail_fast=True)  # It sends no request.
    assert connection.is_flat(bucket) == is_flat
    assert connection.checksums_of(bucket, b"").keys() == verified_by


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_large_folder_is_listed_whole(is_ordered, s3, monkeypatch):
    monkeypatch.setattr("shardwright.storage.objects._LISTING_BATCH", 10)
    s3.lists_out_of_order = not is_ordered
    if is_ordered:
        monkeypatch.setattr(s3_connection, "_AMAZON_HOST", re.compile("127.0.0.1"))
    names = {f"{number % 30}/{number}" for number in range(60)}
    for name in names:
        s3.put(f"in/{name}", b"")
    assert list_all(FILES, "s3://bucket/in").keys() == names
    assert any("start-after" in line for line in s3.log) == is_ordered
    assert FILES.names("s3://bucket/in") == sorted(map(str, range(30)))
    FILES.remove_tree("s3://bucket/in")
    assert not FILES.has_files("s3://bucket")
