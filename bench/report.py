"""Rounds, medians and tables, for every suite."""

from __future__ import annotations

import operator
import os
import platform
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tools.dev.process import DevError, say

Figures = dict[str, float]
# Each figure's value in each round.
Samples = dict[str, list[float]]

SAME_HOST = "same host"
NETWORK = "network path"

_COMPARISONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
}


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    # What a figure is multiplied by to be in the title's unit.
    scale: float = 1
    decimals: int = 0
    # More is better.
    rate: bool = False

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


def count_from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, str(default)).strip()
    if not text.isdecimal() or int(text) == 0:
        raise DevError(f"{name} must be a whole number above 0, not {text!r}")
    return int(text)


def round_count(default: int) -> int:
    return count_from_environment("RANKWIRE_BENCH_ROUNDS", default)


def chosen(rows: Collection[str], contenders: Collection[str]) -> tuple[list[str], list[str]]:
    """Keeps the names that hold a word of RANKWIRE_BENCH_ONLY; or all of a kind, if none does."""
    words = os.environ.get("RANKWIRE_BENCH_ONLY", "").replace(",", " ").split()
    for word in words:
        if not any(word in name for name in (*rows, *contenders)):
            raise DevError(
                f"RANKWIRE_BENCH_ONLY has {word!r}, which is in the name of no row "
                f"({', '.join(rows)}) and no contender ({', '.join(contenders)})"
            )

    def keep(names: Collection[str]) -> list[str]:
        return [name for name in names if any(word in name for word in words)] or list(names)

    return keep(rows), keep(contenders)


def interleaved(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Samples]:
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


class Report:
    """A run's figures by contender, and their comparisons. What was not run is left out."""

    def __init__(self, results: Mapping[str, Samples]) -> None:
        self._results = results
        self._comparisons: list[tuple[str, ...]] = []

    def median(self, metric: Metric, contender: str) -> float | None:
        samples = self._results.get(contender, {})
        return metric.median(samples) if metric.key in samples else None

    def best(self, metric: Metric, contenders: Iterable[str]) -> tuple[float, str] | None:
        """Returns the best median among these contenders, and whose it is."""
        medians = ((self.median(metric, name), name) for name in contenders)
        found = [(value, name) for value, name in medians if value is not None]
        return (max if metric.rate else min)(found, default=None)

    def table(self, title: str, metrics: Iterable[Metric], contenders: Iterable[str]) -> None:
        names = [name for name in contenders if name in self._results]
        rows = [
            (metric.title, *(metric.cell(self._results[name]) for name in names))
            for metric in metrics
        ]
        if rows := [row for row in rows if any(row[1:])]:
            print_table((f"{title}: median (range)", *names), rows)

    def judge(self, path: str, figure: str, what: str, value: float, target: str | None) -> None:
        """`target` is a comparison and a bound, such as "at least 5"."""
        result = ""
        if target is not None:
            words, _, bound = target.rpartition(" ")
            result = "met" if _COMPARISONS[words](value, float(bound)) else "MISSED"
        self._comparisons.append((path, figure, what, f"{value:,.2f}", target or "", result))

    def limit(self, path: str, metric: Metric, ours: str, target: str) -> None:
        if (value := self.median(metric, ours)) is not None:
            self.judge(path, metric.title, ours, value, target)

    def ratio(
        self, path: str, metric: Metric, ours: str, peers: Iterable[str], target: str | None
    ) -> None:
        """Judges our median divided by the best peer's."""
        if (value := self.median(metric, ours)) and (peer := self.best(metric, peers)):
            self.judge(path, metric.title, f"{ours} ÷ {peer[1]}", value / peer[0], target)

    def paired_ratio(
        self, path: str, metric: Metric, ours: str, peers: Iterable[str], target: str | None
    ) -> None:
        """Judges the median of each round's own ratio to the best peer, which drift moves less."""
        if self.median(metric, ours) and (peer := self.best(metric, peers)):
            mine, theirs = (self._results[name][metric.key] for name in (ours, peer[1]))
            ratios = [one / other for one, other in zip(mine, theirs, strict=True)]
            what = f"{ours} ÷ {peer[1]} ({min(ratios):.2f} to {max(ratios):.2f})"
            self.judge(path, metric.title, what, statistics.median(ratios), target)

    def lead(
        self, path: str, metric: Metric, ours: str, peers: Iterable[str], target: str | None
    ) -> None:
        """Judges how many times as quick as the best peer we are."""
        if metric.rate:
            self.ratio(path, metric, ours, peers, target)
        elif (value := self.median(metric, ours)) and (peer := self.best(metric, peers)):
            self.judge(path, metric.title, f"{peer[1]} ÷ {ours}", peer[0] / value, target)

    def print_comparisons(self) -> None:
        if self._comparisons:
            rows = sorted(self._comparisons, key=lambda row: row[0] != SAME_HOST)
            print_table(("path", "figure", "of", "value", "target", "result"), rows)
