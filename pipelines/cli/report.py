"""What a command returns: text for people, and data for `--json`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from shardwright.util.terminal import one_line, tell


@dataclasses.dataclass(frozen=True)
class Report:
    text: str
    data: dict[str, Any]
    failure: str | None = None  # An error message, which also makes the exit status 1.


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        tell(f"Note: {one_line(note)}")
