"""Our Beam transforms and Beam's own for Parquet. Usage: beam_io TRANSFORM SOURCE OUT ROWS

The readers count the rows. The writers take them from Beam's reader of Parquet.
"""

import sys

import apache_beam as beam
import pyarrow.parquet as pq
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to


def main(transform: str, source: str, out: str, rows: str) -> None:
    is_batched = transform.endswith(("Batched", "batches"))
    read_parquet = beam.io.ReadFromParquetBatched if is_batched else beam.io.ReadFromParquet
    with beam.Pipeline(FnApiRunner()) as root:
        if transform.startswith("ReadDataset"):
            import shardwright

            elements = root | shardwright.ReadDataset(source, batches=is_batched)
        else:
            elements = root | read_parquet(source)

        if transform.startswith("Read"):
            counts = elements | beam.Map(len if is_batched else lambda _: 1)
            assert_that(counts | beam.CombineGlobally(sum), equal_to([int(rows)]))
        elif transform.startswith("WriteDataset"):
            import shardwright

            if is_batched:
                elements |= beam.FlatMap(lambda table: table.to_batches())
            elements | shardwright.WriteDataset(out, "rows", pq.read_schema(source))
        else:
            write = beam.io.WriteToParquetBatched if is_batched else beam.io.WriteToParquet
            elements | write(f"{out}/rows", pq.read_schema(source))


if __name__ == "__main__":
    main(*sys.argv[1:])
