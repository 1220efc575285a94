import pathlib

import numpy as np
import pytest

from shardwright import DatasetError
from shardwright.formats.avro import types
from shardwright.readers.tfio_avro import features, reader
from shardwright.readers.tfio_avro.files import AvroFile
from tests.readers.tfio_avro.files import array, enum, mapping, record, write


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
