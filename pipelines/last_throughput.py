"""The latest report of `shardwright throughput`, kept beside a local dataset and never in it."""

import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from shardwright import storage
from shardwright.formats import manifest
from shardwright.terminal import tell


def keep(dataset_path: str, report: Mapping[str, Any]) -> None:
    if not (identity := _identity(dataset_path)):
        return
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    kept = {"dataset": identity, "report": {**report, "measured_at": now}}
    try:
        storage.write(_path(dataset_path), json.dumps(kept, indent=1).encode())
    except OSError as error:  # A read-only dataset can still be measured.
        tell(f"Note: the report was not kept beside the dataset: {error}")


def find(dataset_path: str) -> dict[str, Any] | None:
    """What `--json` printed, with "measured_at". None if the dataset has changed since."""
    if not (identity := _identity(dataset_path)):
        return None
    try:
        kept = json.loads(storage.read(_path(dataset_path)))
        return dict(kept["report"]) if kept["dataset"] == identity else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        tell(f"Note: cannot read {_path(dataset_path)}: {error}")
        return None


def _path(dataset_path: str) -> str:
    return f"{storage.absolute(dataset_path)}.throughput.json"


def _identity(dataset_path: str) -> str | None:
    """None on GCS, and for files made elsewhere, among which a report would be a stray."""
    folder = storage.absolute(dataset_path)
    if storage.get_filesystem(folder).remote:
        return None
    try:
        return hashlib.sha256(storage.read(storage.join(folder, manifest.FILE_NAME))).hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
