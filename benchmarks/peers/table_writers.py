"""Converts a table with polars, as its users would. Usage: table_writers polars SOURCE OUT"""

import pathlib
import sys

import polars as pl


def polars(source: pathlib.Path, out: pathlib.Path) -> None:
    if source.is_dir():
        table = pl.read_csv(source / "*.csv")
    elif source.suffix == ".csv":
        table = pl.read_csv(source)
    elif source.suffix == ".jsonl":
        table = pl.read_ndjson(source)
    elif source.suffix == ".txt":
        table = pl.read_lines(source)
    else:
        # Its Avro writer has no arrays of a fixed size.
        table = pl.read_parquet(source).with_columns(pl.selectors.array().arr.to_list())
    table.write_avro(out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(pathlib.Path, sys.argv[2:]))
