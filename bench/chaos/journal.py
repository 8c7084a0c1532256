"""Reads the file of journal.h, and judges what it records."""

from __future__ import annotations

import bisect
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

# No call waits for anything slower than a loss, so one that takes longer has hung. Milliseconds.
CALL_TIMEOUT = 30_000

# As in plan.h.
FIRST_LARGE_SERIAL = 1 << 29

OK, CANCELLED, TIMED_OUT, ABORTED, FAILED, UNAVAILABLE, LOST = 0, 1, 4, 10, 11, 14, 100
OUTCOMES = {
    OK: "a reply",
    FAILED: "the handler's error",
    TIMED_OUT: "a timeout",
    CANCELLED: "a cancellation",
    LOST: "a loss",
    UNAVAILABLE: "a broken connection",
    ABORTED: "a regroup",
}


class Event(IntEnum):
    STARTED = 0
    NOT_STARTED = 1
    RAN = 2
    COMPLETED = 3
    SAW_LOST = 4
    EMPTY = 5
    HEAP = 6


class Record(NamedTuple):
    event: int
    detail: int
    life: int
    serial: int
    time: int


@dataclass(frozen=True)
class Loss:
    """From the signal until the job was whole again."""

    worker: int
    life: int
    begin: int
    end: int
    killed: bool


@dataclass(frozen=True)
class NetworkFault:
    """A reset or a cut. It excuses nothing, and only helps to explain a broken promise."""

    name: str
    begin: int
    end: int


@dataclass
class _Call:
    target: int
    begin: int
    empty: bool = False
    not_started: bool = False
    runs: int = 0
    ends: list[Record] = field(default_factory=list)


@dataclass
class Audit:
    faults: list[str] = field(default_factory=list)
    outcomes: Counter[int] = field(default_factory=Counter)
    calls: int = 0
    runs: int = 0
    # Calls that were under way during a network fault, and got their reply; and the large of those.
    outlasted: int = 0
    outlasted_large: int = 0


_WRAP = 1 << 32


def now() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1_000_000


def read(path: Path) -> Iterator[Record]:
    data = path.read_bytes()
    present = now()
    for event, detail, life, serial, stamp in struct.iter_unpack("HHIII", data):
        yield Record(event, detail, life, serial, present - (present - stamp) % _WRAP)


def _is_outcast(life: int, when: int, losses: Sequence[Loss]) -> bool:
    return any(loss.life == life and loss.begin <= when for loss in losses)


def _is_explained(call: _Call, end: Record, losses: Sequence[Loss]) -> bool:
    """A call between two workers that both stay alive must succeed, whatever the network does."""
    # The worker has held these to the call's plan.
    if end.detail in (OK, FAILED, TIMED_OUT, CANCELLED) or _is_outcast(end.life, end.time, losses):
        return True
    victims = [loss.worker for loss in losses if loss.begin <= end.time and call.begin <= loss.end]
    if end.detail == ABORTED:
        return bool(victims)
    return end.detail in (LOST, UNAVAILABLE) and call.target in victims


def _fault_of(life: int, call: _Call, losses: Sequence[Loss]) -> str | None:
    if call.runs > 1:
        return f"ran {call.runs} times"
    if len(call.ends) > 1:
        return f"completed {len(call.ends)} times"
    if not call.ends:
        deaths = (loss.begin for loss in losses if loss.killed and loss.life == life)
        return None if any(at - call.begin < CALL_TIMEOUT for at in deaths) else "never completed"
    end = call.ends[0]
    if end.time - call.begin > CALL_TIMEOUT:
        return f"took {end.time - call.begin} ms"
    if call.runs and (call.not_started or end.detail == ABORTED):
        return "ran, though its caller was told that it had not"
    if end.detail in (OK, FAILED) and not call.runs and not call.empty:
        return "was answered, but never ran"
    if not _is_explained(call, end, losses):
        return f"ended with status {end.detail}, which no loss explains"
    return None


def _check_loss_reports(
    reports: Sequence[Record], losses: Sequence[Loss], steady: range, births: Mapping[int, int]
) -> Iterator[str]:
    """Nobody hears of a loss that was not caused, and those who last hear of each one once."""
    heard: dict[int, list[int]] = defaultdict(list)
    for told in reports:
        heard[told.life].append(told.detail)
        born = births.get(told.life, 0)
        caused = [loss.worker for loss in losses if born <= loss.end and loss.begin <= told.time]
        false = heard[told.life].count(told.detail) > caused.count(told.detail)
        if false and not _is_outcast(told.life, told.time, losses):
            yield f"life {told.life} was told that worker {told.detail} is lost, which was healthy"
    victims = [loss.worker for loss in losses]
    for life in steady:
        if heard[life] != victims:
            yield f"life {life} heard of the losses {heard[life]}, but they were {victims}"


def _check_empty(calls: Iterable[_Call], runs: Counter[int]) -> Iterator[str]:
    """An empty request cannot say which call it is, so these are only counted."""
    sent = [call for call in calls if call.empty and not call.not_started]
    most = Counter(call.target for call in sent)
    least = Counter(call.target for call in sent if call.ends and call.ends[0].detail == OK)
    for worker in sorted(most | runs):
        if not least[worker] <= runs[worker] <= most[worker]:
            bounds = f"{least[worker]} to {most[worker]}"
            yield f"worker {worker} ran {runs[worker]} empty requests, not {bounds}"


def _met(call: _Call, faults: Sequence[NetworkFault]) -> NetworkFault | None:
    """Returns the first network fault that the call met. `faults` is in the order of their ends."""
    first = bisect.bisect_left(faults, call.begin, key=lambda fault: fault.end)
    # A reset during a cut ends before that, so the next is looked at too.
    for fault in faults[first : first + 2]:
        if not call.ends or fault.begin <= call.ends[0].time:
            return fault
    return None


def audit(
    records: Iterable[Record],
    losses: Sequence[Loss],
    steady: range,
    network_faults: Sequence[NetworkFault] = (),
) -> Audit:
    """`steady` has the lives that lasted from start to end."""
    found = Audit()
    calls: dict[tuple[int, int], _Call] = {}
    reports = []
    births: dict[int, int] = {}
    empty_runs: Counter[int] = Counter()
    for record in records:
        ticket = (record.life, record.serial)
        if record.event == Event.STARTED:
            calls[ticket] = _Call(record.detail, record.time)
            births.setdefault(record.life, record.time)
        elif record.event == Event.EMPTY:
            calls[ticket].empty = True
        elif record.event == Event.SAW_LOST:
            reports.append(record)
        elif record.event == Event.RAN and record.serial == 0:
            empty_runs[record.detail] += 1
        elif record.event == Event.RAN:
            calls[ticket].runs += 1
            if record.detail != calls[ticket].target:
                found.faults.append(f"call {record.serial} of life {record.life} went astray")
        elif record.event in (Event.COMPLETED, Event.NOT_STARTED):
            calls[ticket].ends.append(record)
            calls[ticket].not_started |= record.event == Event.NOT_STARTED
            found.outcomes[record.detail] += 1
    for (life, serial), call in calls.items():
        met = _met(call, network_faults)
        if fault := _fault_of(life, call, losses):
            fault += f"; it met {met.name}" if met else ""
            found.faults.append(f"call {serial} of life {life}, to worker {call.target}, {fault}")
        elif met and call.ends and call.ends[0].detail == OK:
            found.outlasted += 1
            found.outlasted_large += serial >= FIRST_LARGE_SERIAL
    found.faults += _check_loss_reports(reports, losses, steady, births)
    found.faults += _check_empty(calls.values(), empty_runs)
    found.calls = len(calls)
    found.runs = sum(call.runs for call in calls.values()) + sum(empty_runs.values())
    return found
