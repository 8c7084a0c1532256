"""The barrier and the store from Python, beside PyTorch's TCPStore."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from time import perf_counter
from typing import Any

from bench.processes import TIMEOUT
from bench.python.contenders import CONTENDERS, OURS_PLAIN, OURS_SHM, OURS_TLS, prepare
from bench.python.jobs import Join, Place, fork, run_job, run_suite
from bench.python.workload import check, median_time, numbers
from bench.report import NETWORK, Figures, Metric, Report, chosen, interleaved, machine, round_count

# isort: split
# After Rankwire, which contenders.py has imported.
import torch.distributed

ROUNDS = 5
RANKS = 16
BARRIERS = 100
WARM_BARRIERS = 10
KEYS = [f"key/{number}" for number in range(1000)]

BARRIER = Metric("barrier", f"{RANKS}-rank barrier (µs)", 1e6)
MULTI = Metric("multi", "multi-set, then multi-get, of 1,000 keys (µs)", 1e6)
MULTI_GET = Metric("multi_get", "multi-get of 1,000 keys (µs)", 1e6)
ADD = Metric("add", "one add (µs)", 1e6, decimals=1)
GET = Metric("get", "one get (µs)", 1e6, decimals=1)
TARGETS = {BARRIER: "at least 1", MULTI: "at least 1", MULTI_GET: None, ADD: None, GET: None}

THEIRS = "tcpstore"
# The same, with the barrier that TCPStore has as an operation of its own.
THEIRS_NATIVE = "tcpstore-native"

# The last barrier that each rank has entered.
_entered = fork.RawArray("q", RANKS)


@dataclass(frozen=True)
class _Member:
    store: Any
    # Takes the barrier's number.
    barrier: Callable[[int], None]


@contextmanager
def _rankwire(join: Join, place: Place) -> Iterator[_Member]:
    with join(place) as rankwire:
        yield _Member(rankwire.store(), lambda _: rankwire.barrier())


@contextmanager
def _tcp_store(place: Place) -> Iterator[_Member]:
    host, port = place.address.split(":")
    timeout = timedelta(seconds=TIMEOUT)
    store = torch.distributed.TCPStore(host, int(port), place.size, place.rank == 0, timeout)
    barrier = torch.distributed.distributed_c10d._store_based_barrier
    yield _Member(store, lambda n: barrier(place.rank, store, str(n), place.size, timeout))


@contextmanager
def _native_tcp_store(place: Place) -> Iterator[_Member]:
    with _tcp_store(place) as member:
        yield _Member(member.store, lambda n: member.store.barrier(str(n), place.size))


def _barriers(member: _Member, place: Place) -> Figures:
    _entered[place.rank] = 0
    place.meet()
    times = []
    for number in range(1, 1 + WARM_BARRIERS + BARRIERS):
        _entered[place.rank] = number
        member.barrier(number)
        times.append(perf_counter())
        check(min(_entered[:]) >= number)
    return {BARRIER.key: (times[-1] - times[-1 - BARRIERS]) / BARRIERS}


def _timed(operation: Callable[[], object], expected: object) -> float:
    start = perf_counter()
    result = operation()
    took = perf_counter() - start
    check(result == expected)
    return took


def _new_values() -> list[bytes]:
    return [b"%064d" % next(numbers) for _ in KEYS]


def _multi(member: _Member, place: Place) -> Figures:
    """TCPStore does not acknowledge a set, so only the get behind it shows that it is done."""
    if place.rank == 0:
        return {}
    store, values = member.store, _new_values()

    def set_and_get() -> object:
        store.multi_set(KEYS, values)
        return store.multi_get(KEYS)

    def step() -> float:
        values[:] = _new_values()
        return _timed(set_and_get, values)

    return {
        MULTI.key: median_time(step),
        MULTI_GET.key: median_time(lambda: _timed(partial(store.multi_get, KEYS), values)),
    }


def _single(member: _Member, place: Place) -> Figures:
    if place.rank == 0:
        return {}
    store, value, sums = member.store, _new_values()[0], itertools.count(1)
    store.set("value", value)
    return {
        ADD.key: median_time(lambda: _timed(partial(store.add, "sum", 1), next(sums))),
        GET.key: median_time(lambda: _timed(partial(store.get, "value"), value)),
    }


ROWS = {"barrier": (RANKS, _barriers), "multi": (2, _multi), "single": (2, _single)}
JOINS: dict[str, Join] = {
    # The defaults. The store's stream is gRPC whatever carries the calls.
    OURS_TLS: partial(_rankwire, CONTENDERS[OURS_SHM]),
    OURS_PLAIN: partial(_rankwire, CONTENDERS[OURS_PLAIN]),
    THEIRS: _tcp_store,
    THEIRS_NATIVE: _native_tcp_store,
}


def _jobs(contender: str, rows: list[str]) -> Figures:
    figures: Figures = {}
    for size, work in (ROWS[name] for name in rows):
        if contender != THEIRS_NATIVE or work is _barriers:
            figures |= run_job(size, JOINS[contender], work)[-1]
    return figures


def main() -> None:
    rows, names = chosen(ROWS, JOINS)
    rounds = round_count(ROUNDS)
    print(f"Python processes on loopback; {prepare(names)}; {machine()}", flush=True)
    report = Report(interleaved({name: partial(_jobs, name, rows) for name in names}, rounds))
    report.table(NETWORK, TARGETS, JOINS)
    for metric, target in TARGETS.items():
        report.lead(NETWORK, metric, OURS_TLS, [THEIRS], target)
    report.lead(NETWORK, BARRIER, OURS_TLS, [THEIRS_NATIVE], TARGETS[BARRIER])
    report.print_comparisons()


if __name__ == "__main__":
    run_suite(main)
