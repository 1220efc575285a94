"""Formats the numbers and tables of the text, HTML and SVG reports."""

import math
from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in rows
    )


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_size(count: float) -> str:
    """Formats a number of bytes in a suitable decimal unit."""
    for unit, scale in {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}.items():
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def format_rate(rate: float, decimals: int = 0) -> str:
    """Adds decimals until there are two significant digits, so that a slow rate is not 0."""
    if rate > 0:
        decimals = max(decimals, 1 - math.floor(math.log10(rate)))
    return f"{rate:,.{decimals}f}"


def round_significant(value: float) -> float:
    """Rounds to five significant digits, so that a slow rate does not become zero."""
    return float(f"{value:.5g}")
