import io
import json
import zlib

import fastavro
import pytest

from shardwright.formats import DamageError
from shardwright.formats.avro import container
from shardwright.formats.avro.container import decode_long, encode_long
from tests.support import samples

CODECS = ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"]
SCHEMA = {"type": "record", "name": "Row", "fields": [{"name": "text", "type": "string"}]}
ROWS = [{"text": f"row {number}"} for number in range(40)]


class InMemory:
    def __init__(self, data):
        self.data, self.size, self.reads = data, len(data), []

    def read(self, offset, size):
        self.reads.append(size)
        return self.data[offset : offset + size]


def written(codec="null", rows=ROWS):
    out = io.BytesIO()
    fastavro.writer(out, SCHEMA, rows, codec, sync_interval=60)
    return out.getvalue()


def read_all(data):
    file = InMemory(data)
    header = container.read_header(file)
    rows = []
    for _, stored in container.blocks(file, header):
        count, payload = container.decompress_block(stored, header.codec)
        stream = io.BytesIO(payload)
        rows += [fastavro.schemaless_reader(stream, header.schema) for _ in range(count)]
        assert not stream.read()
    return rows


def framed(header, count, data):
    return encode_long(count) + encode_long(len(data)) + data + header.sync


@pytest.mark.parametrize("codec", CODECS)
def test_blocks_and_records_match_fastavro(codec):
    data = written(codec)
    file = InMemory(data)
    header = container.read_header(file)
    assert (header.schema, header.codec) == (SCHEMA, codec)
    expected = [
        (b.offset, b.size, b.num_records, 0) for b in fastavro.block_reader(io.BytesIO(data))
    ]
    assert len(expected) > 3
    assert [block for block, _ in container.blocks(file, header, skip=True)] == expected
    assert [block for block, _ in container.blocks(file, header)] == expected
    assert read_all(data) == ROWS
    assert read_all(written(codec, [])) == []


def test_avros_own_files(shared_data):
    lines = (shared_data / "avro/weather.json").read_text().splitlines()
    for name in ("weather", "weather-deflate", "weather-snappy", "weather-zstd"):
        data = (shared_data / f"avro/{name}.avro").read_bytes()
        assert read_all(data) == list(map(json.loads, lines))
    # Its header holds the sync marker, and a value that is not UTF-8.
    assert len(read_all((shared_data / "avro/syncInMeta.avro").read_bytes())) > 1000


def test_every_truncation_but_one_between_blocks_is_noticed():
    data = written()
    header = container.read_header(InMemory(data))
    between = {block.offset for block, _ in container.blocks(InMemory(data), header, skip=True)}
    for size in set(range(len(data))) - between:
        with pytest.raises(DamageError):
            read_all(data[:size])
        if size > header.size:
            with pytest.raises(DamageError, match=r"block at byte \d+ is truncated"):
                list(container.blocks(InMemory(data[:size]), header, skip=True))


def test_a_wrong_marker_is_noticed():
    data = written()[:-16] + bytes(16)
    file = InMemory(data)
    with pytest.raises(DamageError, match="sync marker"):
        list(container.blocks(file, container.read_header(file), skip=True))
    with pytest.raises(DamageError, match="sync marker"):
        read_all(data)


def test_a_claimed_size_is_not_asked_of_the_file():
    empty = written(rows=[])
    for data in (b"Obj\x01\x02" + encode_long(1 << 50), empty + b"\x02" + encode_long(1 << 50)):
        file = InMemory(data + bytes(50))
        with pytest.raises(DamageError, match="claims"):
            list(container.blocks(file, container.read_header(file)))
        assert max(file.reads) <= 4 << 20


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"station,temp\n", "not an Avro container"),
        (b"Obj\x01\x00" + bytes(16), "no schema"),
        (written().replace(b"\x08null", b"\x08lzo2"), "codec is 'lzo2'"),
    ],
)
def test_other_files_are_refused(data, message):
    with pytest.raises(DamageError, match=message):
        container.read_header(InMemory(data))


@pytest.mark.parametrize("codec", CODECS[1:])
def test_compressed_data_that_ends_early_is_damage(codec):
    file = InMemory(written(codec))
    header = container.read_header(file)
    block, stored = next(container.blocks(file, header))
    packed = stored[decode_long(stored, 1)[1] : -16]
    with pytest.raises(DamageError):
        container.decompress_block(framed(header, block.examples, packed[:-8]), header.codec)


@pytest.mark.parametrize("codec", ["deflate", "zstandard", "bzip2", "xz"])
def test_expansion_is_bounded(codec, monkeypatch):
    monkeypatch.setattr(container, "_MAX_BYTES", 1 << 20)
    with pytest.raises(DamageError, match="expands to more than 1 MB"):
        read_all(written(codec, [{"text": "0" * (2 << 20)}]))


def test_snappys_checksum_and_claimed_size_are_checked():
    header = container.read_header(InMemory(written("snappy")))
    valid = b"\x01\x00\x00" + zlib.crc32(b"\x00").to_bytes(4, "big")
    assert container.decompress_block(framed(header, 1, valid), header.codec) == (1, b"\x00")
    with pytest.raises(DamageError, match="checksum"):
        container.decompress_block(framed(header, 1, valid[:3] + bytes(4)), header.codec)
    with pytest.raises(DamageError, match="claims more"):
        container.decompress_block(framed(header, 1, b"\xff\xff\xff\x7f" + valid[1:]), header.codec)


@pytest.mark.parametrize("number", [0, -1, 1, 63, 64, -65, 2**63 - 1, -(2**63)])
def test_numbers_are_encoded_as_fastavro_does(number):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, "long", number)
    assert encode_long(number) == out.getvalue()
    assert decode_long(b"?" + out.getvalue(), 1) == (number, 1 + out.tell())


def test_it_imports_no_framework():
    check = "assert not {'tensorflow', 'apache_beam'} & set(sys.modules)"
    samples.run("python", "-c", f"import sys, shardwright.formats.avro.container; {check}")
