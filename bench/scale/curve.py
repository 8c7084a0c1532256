"""The curve for the docs, as plain SVG: figures against the job's size, on logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from bench.report import Metric, Report

_COLOURS = ("#0b62c4", "#d9730d", "#1a7f37")
_PANEL = 440
_LEFT = 64
_WIDTH = 320
_TOP = 76
_HEIGHT = 220


def _text(x: float, y: float, text: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _panel(
    report: Report, title: str, metrics: Sequence[Metric], columns: Mapping[int, str], left: int
) -> Iterator[str]:
    lines = {
        metric: {
            size: value for size, name in columns.items() if (value := report.median(metric, name))
        }
        for metric in metrics
    }
    powers = [math.log10(value) for line in lines.values() for value in line.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(size: int) -> float:
        return left + _WIDTH * math.log(size / min(columns), max(columns) / min(columns))

    def y(value: float) -> float:
        return _TOP + _HEIGHT * (high - math.log10(value)) / (high - low)

    yield _text(left, 26, title, style='font-size="15" font-weight="bold"')
    for tick in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{left} {y(tick):.0f}h{_WIDTH}" stroke="#d8dee4"/>'
        yield _text(left - 10, y(tick) + 4, f"{tick:,g}", "end")
    for size in columns:
        yield _text(x(size), _TOP + _HEIGHT + 20, f"{size:,} ranks", "middle")
    for number, (metric, line) in enumerate(lines.items()):
        colour = _COLOURS[number]
        yield _text(left + number * 110, 50, f"● {metric.title}", style=f'fill="{colour}"')
        points = " ".join(f"{x(size):.0f},{y(value):.0f}" for size, value in line.items())
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for size, value in line.items():
            yield f'<circle cx="{x(size):.0f}" cy="{y(value):.0f}" r="3.5" fill="{colour}"/>'


def draw(
    report: Report, panels: Mapping[str, Sequence[Metric]], columns: Mapping[int, str], caption: str
) -> str:
    """`columns` gives the report's name for each size, of which there are at least two."""
    width, height = len(panels) * _PANEL, _TOP + _HEIGHT + 60
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        f"<title>{escape(caption)}</title>",
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
    ]
    for number, (title, metrics) in enumerate(panels.items()):
        parts += _panel(report, title, metrics, columns, _LEFT + number * _PANEL)
    parts += [_text(16, height - 12, caption, style='font-size="10"'), "</svg>", ""]
    return "\n".join(parts)
