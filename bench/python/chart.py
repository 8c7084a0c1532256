"""The chart for the docs, as plain SVG: panels side by side, with a group of bars for each row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from bench.report import Metric, Report

_MARGIN = 16
_PANEL = 440
_LABEL = 112
_LONGEST = 240
_LINE = 17
_TOP = 54


@dataclass(frozen=True)
class Series:
    label: str
    # The best of them is drawn.
    contenders: Sequence[str]
    colour: str


def _text(x: float, y: float, text: str, size: int = 12, weight: str = "normal") -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}" font-weight="{weight}">{escape(text)}</text>'


def _group(report: Report, row: Metric, series: Sequence[Series], x: int, y: int) -> Iterator[str]:
    """A bar's length is its speed, as a share of the quickest in its group."""
    bars = [(each, best[0]) for each in series if (best := report.best(row, each.contenders))]
    speeds = [value if row.rate else 1 / value for _, value in bars]
    yield _text(x, y, row.title, weight="bold")
    for line, ((each, value), speed) in enumerate(zip(bars, speeds, strict=True), 1):
        base = y + line * _LINE
        length = round(max(1, _LONGEST * speed / max(speeds)))
        yield _text(x, base, each.label)
        yield (
            f'<rect x="{x + _LABEL}" y="{base - 11}" width="{length}" height="13" '
            f'fill="{each.colour}"/>'
        )
        yield _text(x + _LABEL + length + 6, base, f"{value:,.{row.decimals}f}")


def draw(
    report: Report, rows: Sequence[Metric], panels: Mapping[str, Sequence[Series]], caption: str
) -> str:
    pitch = (max(map(len, panels.values())) + 2) * _LINE
    width, height = _MARGIN + len(panels) * _PANEL, _TOP + len(rows) * pitch + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" fill="#1f2328">',
        f"<title>{escape(caption)}</title>",
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
    ]
    for column, (title, series) in enumerate(panels.items()):
        x = _MARGIN + column * _PANEL
        parts.append(_text(x, 28, title, 15, "bold"))
        for number, row in enumerate(rows):
            parts += _group(report, row, series, x, _TOP + number * pitch)
    parts += [_text(_MARGIN, height - _MARGIN, caption, 10), "</svg>", ""]
    return "\n".join(parts)
