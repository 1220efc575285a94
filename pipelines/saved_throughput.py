"""The latest report of `shardwright throughput`, which `shardwright inspect` shows.

It is saved beside a local dataset, and never inside it.
"""

import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.formats import manifest
from shardwright.util.terminal import tell

_STAGE_TITLES = {"raw": "raw read"}
_RATE_KEYS = ("examples_per_second", "mb_per_second")


class RateRow(NamedTuple):
    """The rates of a stage or a loader. They are 0 unless the status is "ok"."""

    name: str
    status: str
    examples_per_second: float = 0
    mb_per_second: float = 0


def save(dataset_path: str, report: Mapping[str, Any]) -> None:
    if not (fingerprint := _fingerprint(dataset_path)):
        return
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    saved = {"dataset": fingerprint, "report": {**report, "measured_at": now}}
    try:
        storage.write(_path(dataset_path), json.dumps(saved, indent=1).encode())
    except OSError as error:  # A read-only dataset can still be measured.
        tell(f"Note: the report was not saved beside the dataset: {error}")


def load(dataset_path: str) -> dict[str, Any] | None:
    """Returns what `--json` printed, plus "measured_at", unless the dataset has since changed."""
    if not (fingerprint := _fingerprint(dataset_path)):
        return None
    try:
        saved = json.loads(storage.read(_path(dataset_path)))
        return dict(saved["report"]) if saved["dataset"] == fingerprint else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        tell(f"Note: cannot read {_path(dataset_path)}: {error}")
        return None


def rate_groups(report: Mapping[str, Any]) -> dict[str, list[RateRow]]:
    """Returns the rates that are comparable, by title: first the stages, and then any loaders."""
    groups = {
        "Read stages": [
            RateRow(_STAGE_TITLES.get(name, name), "ok", *(stage[key] for key in _RATE_KEYS))
            for name, stage in report["stages"].items()
        ]
    }
    if "loaders" in report:
        from .loader_benchmark import reports  # This imports psutil.

        for title, rows in reports.groups(report).items():
            groups[title] = [
                RateRow(
                    row["loader"],
                    row["status"],
                    *(row[key]["median"] for key in _RATE_KEYS if key in row),
                )
                for row in rows
            ]
    return groups


def _path(dataset_path: str) -> str:
    return f"{storage.absolute(dataset_path)}.throughput.json"


def _fingerprint(dataset_path: str) -> str | None:
    """Returns None for a remote dataset or external files, beside which nothing is saved."""
    folder = storage.absolute(dataset_path)
    if storage.get_filesystem(folder).remote:
        return None
    try:
        return hashlib.sha256(storage.read(storage.join(folder, manifest.FILE_NAME))).hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
