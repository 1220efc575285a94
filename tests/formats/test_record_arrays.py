"""Serialized records give the same shard in arrays as one at a time."""

import io
import itertools
import random

import google_crc32c
import pytest
import xxhash

from shardwright import formats
from shardwright.formats import record_arrays, row_writers
from shardwright.schema.field import Field

FIELDS = [Field("data", "bytes")]
FORMATS = [(name, codec) for name in formats.NAMES for codec in formats.codecs(name)]


@pytest.fixture(params=["native", "python"])
def with_and_without_extension(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(row_writers, "native", None)


def written(shard_format, records):
    out = io.BytesIO()
    return shard_format.write(records, out.write), out.getvalue()


@pytest.mark.usefixtures("with_and_without_extension")
@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_a_shard_does_not_depend_on_how_its_records_are_grouped(name, codec):
    chance, shard_format = random.Random(0), formats.create(name, codec, FIELDS)
    sizes = [*(chance.randrange(300) for _ in range(1500)), 16_370, 200_000, 3, 1_100_000, 5]
    examples = [{"data": chance.randbytes(size // 2) * 2} for size in sizes]
    records = record_arrays.of(list(shard_format.serialize(examples)))
    cuts = [0, 1, 1, 700, 701, 1500, 1502, len(sizes)]
    runs = [records[start:stop] for start, stop in itertools.pairwise(cuts)]
    runs[3] = runs[3][0].as_py()
    expected = written(shard_format, examples)
    assert written(shard_format, runs) == expected
    assert written(shard_format, record_arrays.grouped(shard_format.serialize(runs))) == expected


@pytest.mark.usefixtures("with_and_without_extension")
def test_hashes_and_checksums_are_those_of_their_libraries():
    records = list(map(random.Random(0).randbytes, [*range(300), 1024, 1025, 5000]))
    array = record_arrays.of([b"skipped", *records])[1:]
    assert record_arrays.hashes(array).tolist() == list(map(xxhash.xxh3_64_intdigest, records))
    assert record_arrays.checksums(array).tolist() == list(map(google_crc32c.value, records))
