"""Builds a CSV, TSV, JSON Lines, Parquet or Avro file, or a folder of them. See docs/tables.md."""

import shardwright
from shardwright.sources.table import TableOptions, TableSource


class Table(shardwright.Builder):
    """The rows of a table, with a feature for each column."""

    VERSION = "1.0.0"
    OPTIONS = TableOptions

    def source(self, root: str) -> shardwright.Source:
        return TableSource(root, self.options, self.settings.split_fractions)
