"""Draws the benchmark's results as a bar chart: one SVG with no script, font or link."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.util.terminal import printable

from ..bar_geometry import percent
from ..formatting import format_rate

Row = Mapping[str, Any]

_WIDTH, _MARGIN, _AXIS_START, _AXIS_LENGTH = 800, 16, 216, 500
_LINE_HEIGHT, _BAR_HEIGHT = 22, 15
_OUR_COLOUR, _PEER_COLOUR, _TEXT_COLOUR, _NOTE_COLOUR = "#0b6bcb", "#a9b2bc", "#1c2128", "#59636e"
_LEGEND = "A bar is the median; its line runs from the minimum to the maximum."
_MAX_CAUSE_LENGTH = 85


def svg(groups: Mapping[str, Sequence[Row]], caption: str) -> str:
    """All bars have the same scale, so that the groups can be compared too."""
    measured = [row for rows in groups.values() for row in rows if row["status"] == "ok"]
    axis_max = max((row["examples_per_second"]["most"] for row in measured), default=1)
    y = _MARGIN + _LINE_HEIGHT // 2
    parts = [
        _text(_MARGIN, y, caption),
        _text(_MARGIN, y := y + _LINE_HEIGHT, _LEGEND, _NOTE_COLOUR),
    ]
    for title, rows in groups.items():
        y += _LINE_HEIGHT * 3 // 2
        parts.append(_text(_MARGIN, y, title, style='font-weight="bold"'))
        for row in rows:
            y += _LINE_HEIGHT
            parts += _row(row, y, axis_max)
    height = y + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" role="img">',
            f"<title>{_escaped(caption)}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _row(row: Row, y: int, axis_max: float) -> Iterator[str]:
    yield _text(_AXIS_START - 8, y, row["title"], style='text-anchor="end"')
    if row["status"] != "ok":
        cause = f"{row['status']}: {row['cause']}"
        if len(cause) > _MAX_CAUSE_LENGTH:
            cause = f"{cause[: _MAX_CAUSE_LENGTH - 3]}..."
        yield _text(_AXIS_START, y, cause, _NOTE_COLOUR, 'font-style="italic" font-size="12"')
        return
    rates = row["examples_per_second"]
    pixels = {key: percent(rate, axis_max) * _AXIS_LENGTH / 100 for key, rate in rates.items()}
    left, right = _AXIS_START + pixels["least"], _AXIS_START + pixels["most"]
    top, colour = y - _BAR_HEIGHT + 3, _OUR_COLOUR if row["ours"] else _PEER_COLOUR
    yield (
        f'<rect x="{_AXIS_START}" y="{top}" width="{pixels["median"]:.1f}" '
        f'height="{_BAR_HEIGHT}" fill="{colour}"/>'
    )
    yield f'<path d="M{left:.1f} {top + _BAR_HEIGHT / 2}H{right:.1f}" stroke="{_TEXT_COLOUR}"/>'
    yield _text(round(right) + 6, y, format_rate(rates["median"]))


def _text(x: int, y: int, text: str, colour: str = _TEXT_COLOUR, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {style}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
