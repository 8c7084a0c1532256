"""The workloads, shared so that every contender is driven, checked and timed by the same code."""

from __future__ import annotations

import importlib
import itertools
import statistics
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from tools.dev.process import DevError

numpy = importlib.import_module("numpy")

MIB = 1 << 20
PEER = "worker1"

WARM_UP = 0.2
MEASURED = 0.5
# A slow step is timed this many times, unless that takes longer than so many seconds.
_FEWEST = 3
_LONGEST = 2

# Each request has a number of its own, so that a stale or crossed reply is noticed.
numbers = itertools.count()


def echo(value: Any) -> Any:
    return value


def check(same: bool) -> None:
    if not same:
        raise DevError("a reply differs from what was expected")


def median_time(step: Callable[[], float]) -> float:
    """`step` returns the seconds that it took, without those of its check."""
    start = perf_counter()
    while perf_counter() - start < WARM_UP:
        step()
    samples: list[float] = []
    start = perf_counter()
    while perf_counter() - start < (MEASURED if len(samples) >= _FEWEST else _LONGEST):
        samples.append(step())
    return statistics.median(samples)


def small_call(rpc: Any) -> float:
    number = next(numbers)
    start = perf_counter()
    reply = rpc.rpc_sync(PEER, echo, args=(number,))
    took = perf_counter() - start
    check(reply == number)
    return took


def call_rate(rpc: Any, depth: int) -> float:
    """Keeps `depth` calls in flight: waits for the oldest, then starts another."""

    def measure(span: float) -> float:
        flying: deque[tuple[int, Any]] = deque()
        start, done = perf_counter(), 0
        while (more := perf_counter() - start < span) or flying:
            while more and len(flying) < depth:
                number = next(numbers)
                flying.append((number, rpc.rpc_async(PEER, echo, args=(number,))))
            number, future = flying.popleft()
            check(future.wait() == number)
            done += 1
        return done / (perf_counter() - start)

    measure(WARM_UP)
    return measure(MEASURED)


def new_array(size: int) -> Any:
    return numpy.random.default_rng(size).random(size // 4, dtype=numpy.float32)


def stamp(payload: Any) -> None:
    payload[0] = float(next(numbers) % MIB)


def check_payload(reply: Any, payload: Any) -> None:
    check(type(reply) is type(payload))
    check(numpy.array_equal(numpy.asarray(reply), numpy.asarray(payload)))


def echo_time(rpc: Any, payload: Any) -> float:
    def step() -> float:
        stamp(payload)
        start = perf_counter()
        reply = rpc.rpc_sync(PEER, echo, args=(payload,))
        took = perf_counter() - start
        check_payload(reply, payload)
        return took

    return median_time(step)
