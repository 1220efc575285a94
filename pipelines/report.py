"""What a command gives back, as text for people and as data for `--json`."""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Report:
    text: str
    data: dict[str, Any]
    failure: str | None = None  # Makes the exit status 1.


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is set left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in rows
    )


def size(count: float) -> str:
    """Of bytes, in a unit that suits it."""
    for unit, scale in {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}.items():
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"
