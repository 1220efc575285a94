"""Converts a table with a peer, as its users would: `table_writers.py PEER SOURCE OUT`."""

import pathlib
import struct
import sys
from collections.abc import Iterator
from typing import Any


def polars(source: pathlib.Path, out: pathlib.Path) -> None:
    import polars as pl

    read: Any = {".csv": pl.read_csv, ".parquet": pl.read_parquet, ".jsonl": pl.read_ndjson}
    read[source.suffix](source).write_avro(out / "table.avro")


def tfx_bsl(source: pathlib.Path, out: pathlib.Path) -> None:
    """Its Examples have no float64 and no bool, so those become float32 and int64."""
    import google_crc32c
    import pyarrow as pa
    from tfx_bsl.coders import example_coder

    def as_list(column: Any) -> Any:
        if pa.types.is_list(column.type):
            return column
        narrower = {pa.float64(): pa.float32(), pa.bool_(): pa.int64(), pa.string(): pa.binary()}
        values = column.cast(narrower.get(column.type, column.type), safe=False).drop_null()
        sizes = pa.concat_arrays([pa.array([0], pa.int32()), column.is_valid().cast(pa.int32())])
        return pa.ListArray.from_arrays(pa.compute.cumulative_sum(sizes), values)

    def masked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    headers: dict[int, bytes] = {}
    with (out / "table.tfrecord").open("wb") as file:
        for batch in _batches(source):
            lists = pa.record_batch(list(map(as_list, batch.columns)), batch.schema.names)
            parts: list[bytes] = []
            for record in example_coder.RecordBatchToExamples(lists):
                if (size := len(record)) not in headers:
                    headers[size] = (length := struct.pack("<Q", size)) + masked(length)
                parts += headers[size], record, masked(record)
            file.write(b"".join(parts))


def _batches(source: pathlib.Path) -> Iterator[Any]:
    import pyarrow.compute
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    if source.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(source).iter_batches(8192)
    return (
        pyarrow.csv.open_csv(source) if source.suffix == ".csv" else pyarrow.json.open_json(source)
    )


if __name__ == "__main__":
    peer, source, out = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
    out.mkdir(parents=True)
    {"polars": polars, "tfx-bsl": tfx_bsl}[peer](source, out)
