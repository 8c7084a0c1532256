"""Rounds, medians and tables, for every suite."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tools.dev.process import say

Figures = dict[str, float]
# Each figure's value in each round.
Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    # What a figure is multiplied by to be in the title's unit.
    scale: float = 1
    decimals: int = 0

    def median(self, samples: Samples) -> float:
        return statistics.median(samples[self.key]) * self.scale

    def cell(self, samples: Samples) -> str:
        if self.key not in samples:
            return ""
        values = [value * self.scale for value in samples[self.key]]
        low, middle, high = (
            f"{value:,.{self.decimals}f}"
            for value in (min(values), self.median(samples), max(values))
        )
        return f"{middle} ({low} to {high})"


def parse_figures(text: str) -> Figures:
    """Reads lines of "name value"."""
    return {name: float(value) for name, value in map(str.split, text.splitlines())}


def in_turns(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Samples]:
    """Runs each contender once a round, a different one first each time, so drift favours none."""
    names = list(contenders)
    results: dict[str, Samples] = {name: {} for name in names}
    for number in range(rounds):
        say(f"round {number + 1} of {rounds}: {', '.join(names)}")
        first = number % len(names)
        for name in names[first:] + names[:first]:
            for key, value in contenders[name]().items():
                results[name].setdefault(key, []).append(value)
    return results


def machine() -> str:
    cores = len(os.sched_getaffinity(0))
    load = os.getloadavg()[0]
    return f"{cores} cores, {platform.machine()}, Linux {platform.release()}, load {load:.1f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table that is also Markdown."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |")
