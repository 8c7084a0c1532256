"""What every contender's actor does, and how its calls are timed."""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy  # type: ignore[import-not-found]

_IN_FLIGHT = 128
_SECONDS = 2.0


class Counter:
    def __init__(self) -> None:
        self._total = 0

    def add(self, amount: Any) -> int:
        """Adds a number, or an array's last element."""
        self._total += amount if isinstance(amount, int) else int(amount[-1])
        return self._total


class _Caller:
    """Checks each result, and so that the calls ran once and in order."""

    def __init__(self) -> None:
        self._total = 0

    def check(self, result: int) -> None:
        self._total += 1
        if result != self._total:
            raise RuntimeError(f"call {self._total} returned {result}")

    def median_time(self, call: Callable[[Any], int], amount: object, seconds: float) -> float:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or not times:
            result = call(amount)
            times.append(time.perf_counter() - start)
            self.check(result)
        return statistics.median(times)

    def rate(self, start: Callable[[Any], Any], finish: Callable[[Any], int]) -> float:
        began, before = time.perf_counter(), self._total
        pending = collections.deque(start(1) for _ in range(_IN_FLIGHT))
        while time.perf_counter() < began + _SECONDS:
            self.check(finish(pending.popleft()))
            pending.append(start(1))
        for each in pending:
            self.check(finish(each))
        return (self._total - before) / (time.perf_counter() - began)


def measure(
    call: Callable[[Any], int], start: Callable[[Any], Any], finish: Callable[[Any], int]
) -> None:
    """`call` runs `Counter.add` on a new actor. So does `finish` of what `start` returns."""
    caller, large = _Caller(), numpy.ones(64 << 20, "uint8")
    call(0)
    caller.median_time(call, 1, _SECONDS / 2)
    figures = {"call": caller.median_time(call, 1, _SECONDS), "rate": caller.rate(start, finish)}
    caller.median_time(call, large, _SECONDS / 2)
    figures["large"] = caller.median_time(call, large, _SECONDS / 2)
    print("figures", *(f"{key} {value}" for key, value in figures.items()), sep="\n", flush=True)
