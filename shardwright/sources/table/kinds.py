"""Tells the kinds of table apart, and finds the reader of each."""

import importlib
import re
from typing import Any

from shardwright.sources.table.base import Reader

SNIFF_SIZE = 256

# Each kind is the name of its reader's module.
_EXTENSIONS = {
    "csv_file": "csv|tsv|tab|psv",
    "json_lines": "jsonl|ndjson|jsonlines",
    "parquet_file": "parquet|pq",
    "avro_file": "avro",
}
_SIGNATURES = {b"PAR1": "parquet_file", b"Obj\x01": "avro_file"}


def by_name(name: str) -> str | None:
    for kind, extensions in _EXTENSIONS.items():
        if re.search(rf"\.({extensions})(\.gz)?$", name, re.IGNORECASE):
            return kind
    return None


def by_signature(head: bytes) -> str | None:
    return _SIGNATURES.get(head[:4])


def identify(name: str, head: bytes) -> str:
    """For a file that is known to be a table."""
    is_json = re.search(r"\.json(\.gz)?$", name, re.IGNORECASE) or re.match(rb'\W{0,3}\{\s*"', head)
    return by_signature(head) or by_name(name) or ("json_lines" if is_json else "csv_file")


def reader(kind: str) -> Reader:
    """Late, so that a CSV file does not cost the import of Arrow."""
    module: Any = importlib.import_module(f"shardwright.sources.table.{kind}")
    return module
