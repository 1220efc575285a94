"""Formats that we write for other libraries, and do not read: a module for each."""

import importlib

from shardwright.exports.base import Exporter

NAMES = ("parquet", "mds")


def exporter(name: str) -> Exporter:
    return importlib.import_module(f"shardwright.exports.{name}")  # Late: Arrow is large.
