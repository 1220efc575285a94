"""Reads users' tables: CSV, TSV, JSON Lines, Parquet and Avro."""

from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.source import TableSource

__all__ = ["TableOptions", "TableSource"]
