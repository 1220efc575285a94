import pathlib

import numpy as np
import pyarrow as pa
import pytest

from shardwright import DatasetError
from shardwright.builders.table import Table
from shardwright.formats.avro import container, types
from shardwright.readers.tfio_avro import features, files, reader
from shardwright.readers.tfio_avro.files import AvroFile
from tests.readers.tfio_avro.files import array, enum, mapping, record, write
from tests.support import samples
from tests.support.table_files import parquet


@pytest.mark.parametrize("codec", ["null", "deflate"])
@pytest.mark.parametrize(
    "union", [["null", "long", "string"], ["null", "long", record("Empty")]], ids=["c", "fastavro"]
)
def test_a_changed_byte_gives_an_error_or_every_record(tmp_path, codec, union):
    schema = record(a=union, b=array("string"), c=mapping("float"), d=enum("P", "Q"))
    rows = [{"a": n or None, "b": ["text"] * (n % 3), "c": {"k": n}, "d": "Q"} for n in range(30)]
    path = pathlib.Path(write(tmp_path / "a.avro", schema, rows, codec, block_size=200))
    valid, root = path.read_bytes(), types.parse(schema)
    source = reader.FeatureReader(root, features.derive(root))
    random, outcomes = np.random.default_rng(0), []
    for at in random.integers(0, len(valid), 150):
        path.write_bytes(
            valid[:at] + bytes([valid[at] ^ random.integers(1, 256)]) + valid[at + 1 :]
        )
        try:
            outcomes.append(sum(map(len, source.tables(AvroFile(str(path), None), 1 << 20))))
        except DatasetError as error:
            outcomes.append(str(error)[: len(str(path))])
    assert set(outcomes) - {len(rows)} == {str(path)}


def test_a_shard_is_read_by_its_index_in_the_runs_of_a_plain_file(tmp_path):
    content = parquet(pa.table({"t": [str(n) * (n % 90) for n in range(3000)]}))
    source = samples.write_files(tmp_path, {"t.parquet": content}) / "t.parquet"
    [file] = files.find(samples.build(source, tmp_path / "out", Table, file_format="avro").path)
    root = reader.schema_of(file)
    read = reader.FeatureReader(root, features.derive(root)).tables
    exact = len(next(files.BlockReader(file).runs(1, None)).blocks()[0].data)
    for size in (exact, exact + 1, 200_000):
        assert list(read(file, size)) == list(read(AvroFile(file.path, None), size))

    damaged = bytearray((path := pathlib.Path(file.path)).read_bytes())
    damaged[-5000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(DatasetError, match=r"records 2\d{3} to 2999: a block fails its checksum"):
        list(read(file, 200_000))


def test_the_size_of_a_blocks_content_follows_from_its_own():
    for size in (*range(130), *range(8180, 8200), 2**20 - 1, 2**20, 2**20 + 1):
        whole = len(container.encode_long(size // 2) + container.encode_long(size)) + size + 16
        assert container.content_size(whole, size // 2) == size
