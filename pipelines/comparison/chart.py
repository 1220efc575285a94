"""A comparison as a bar chart: one SVG with no script, font or link."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.terminal import printable

from ..rate_tables import figure

Row = Mapping[str, Any]

_WIDTH, _MARGIN, _BARS_START, _BARS_WIDTH = 800, 16, 216, 500
_LINE, _BAR = 22, 15
_OURS, _PEER, _INK, _FAINT = "#0b6bcb", "#a9b2bc", "#1c2128", "#59636e"
_LONGEST_CAUSE = 85


def svg(groups: Mapping[str, Sequence[Row]], caption: str) -> str:
    """Every bar has the same scale, so that groups can be compared too."""
    measured = [row for rows in groups.values() for row in rows if row["status"] == "ok"]
    most = max((row["examples_per_second"]["most"] for row in measured), default=1)
    y = _MARGIN + _LINE // 2
    parts = [
        _text(_MARGIN, y, caption),
        _text(
            _MARGIN,
            y := y + _LINE,
            "A bar is the median; its line runs from least to most.",
            _FAINT,
        ),
    ]
    for title, rows in groups.items():
        y += _LINE * 3 // 2
        parts.append(_text(_MARGIN, y, title, style='font-weight="bold"'))
        for row in rows:
            y += _LINE
            parts += _row(row, y, _BARS_WIDTH / most)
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


def _row(row: Row, y: int, scale: float) -> Iterator[str]:
    yield _text(_BARS_START - 8, y, row["title"], style='text-anchor="end"')
    if row["status"] != "ok":
        cause = f"{row['status']}: {row['cause']}"
        cut = cause if len(cause) <= _LONGEST_CAUSE else f"{cause[: _LONGEST_CAUSE - 3]}..."
        yield _text(_BARS_START, y, cut, _FAINT, 'font-style="italic" font-size="12"')
        return
    rate = row["examples_per_second"]
    least, most = (_BARS_START + rate[end] * scale for end in ("least", "most"))
    top, colour = y - _BAR + 3, _OURS if row["ours"] else _PEER
    yield (
        f'<rect x="{_BARS_START}" y="{top}" width="{rate["median"] * scale:.1f}" '
        f'height="{_BAR}" fill="{colour}"/>'
    )
    yield f'<path d="M{least:.1f} {top + _BAR / 2}H{most:.1f}" stroke="{_INK}"/>'
    yield _text(round(most) + 6, y, figure(rate["median"]))


def _text(x: int, y: int, words: str, colour: str = _INK, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {style}>{_escaped(words)}</text>'


def _escaped(words: str) -> str:
    return html.escape(printable(words))
