"""Whether calls keep their promises while workers are killed, frozen and replaced."""

from __future__ import annotations

import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.chaos import journal
from bench.chaos.job import STEADY, TRANSPORTS, Job
from bench.report import count_from_environment, machine, print_table
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, say

SECONDS = 1200
LONGEST_CALM = 2.0
MEASUREMENTS = 20
# A worker has by then opened all its connections, and met payloads of every size.
SHORTEST_STRETCH = 10
# Idle threads and buffers are kept for two seconds.
SETTLING = 4
FAULTS_SHOWN = 20

FAULTS = {
    "kills": Job.kill,
    "freezes past the heartbeat timeout": Job.freeze_until_lost,
    "shorter freezes": Job.freeze_briefly,
}

HEAP, RESIDENT, MAPPINGS, DESCRIPTORS = (
    "heap in use, KiB",
    "resident KiB",
    "mappings",
    "descriptors",
)
# How much each may grow. gRPC's read buffers vary by a few MiB, malloc keeps freed pages, and glibc
# the stacks of ended threads.
ALLOWANCE = {HEAP: 3 * 1024, RESIDENT: 64 * 1024, MAPPINGS: 64, DESCRIPTORS: 2}

# By figure and worker.
Usage = dict[tuple[str, int], list[int]]


@dataclass(frozen=True)
class Result:
    injected: Counter[str]
    audit: journal.Audit
    usage: Usage


def _measure(job: Job, usage: Usage) -> None:
    """Of a job that is paused."""
    time.sleep(SETTLING)
    job.step("m")
    for worker in STEADY:
        folder = Path("/proc", str(job.workers[worker].pid))
        resident = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", (folder / "status").read_text())
        usage[RESIDENT, worker].append(sum(map(int, resident)))
        usage[MAPPINGS, worker].append(len((folder / "maps").read_text().splitlines()))
        usage[DESCRIPTORS, worker].append(len(list((folder / "fd").iterdir())))


def _check_transports(job: Job) -> None:
    for worker in STEADY:
        shares = "/memfd:" in Path("/proc", str(job.workers[worker].pid), "maps").read_text()
        if shares != (TRANSPORTS[worker] == "auto"):
            raise DevError(f"worker {worker} is not on the transport that it was meant to test")


def _disturb(job: Job, chance: random.Random, end: float) -> Iterator[str]:
    """Goes through all the faults in a random order, once and then until `end`."""
    while True:
        for name in chance.sample(list(FAULTS), len(FAULTS)):
            time.sleep(chance.uniform(0, LONGEST_CALM))
            FAULTS[name](job, chance)
            yield name
        if time.monotonic() >= end:
            return


def soak(program: Path, seed: int, seconds: int) -> Result:
    """Fails if a worker does. What the journal and the measurements show is left in the result."""
    chance = random.Random(seed)
    injected: Counter[str] = Counter()
    usage: Usage = defaultdict(list)
    stretches = min(MEASUREMENTS, seconds // SHORTEST_STRETCH)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder, ExitStack() as stack:
        job = Job(program, seed, Path(folder), stack)
        start = time.monotonic()
        for stretch in range(1, stretches + 1):
            injected.update(_disturb(job, chance, start + seconds * stretch / stretches - SETTLING))
            # So that every worker has connected to the latest replacement.
            time.sleep(LONGEST_CALM)
            job.step("p")
            _measure(job, usage)
            job.step("c")
            say(f"{time.monotonic() - start:.0f} s of {seconds}: {injected.total()} faults")
        if not stretches:
            injected.update(_disturb(job, chance, start + seconds))
        job.step("p")
        _check_transports(job)
        job.shut_down()
        records = list(journal.read(job.journal))
    for record in records:
        if record.event == journal.Event.HEAP and record.life in STEADY:
            usage[HEAP, record.life].append(record.serial)
    return Result(injected, journal.audit(records, job.losses, STEADY), usage)


def _early_and_late(values: Sequence[int]) -> tuple[int, int]:
    """A leak raises the floor, so these are the least of the first and of the last quarter."""
    quarter = max(len(values) // 4, 1)
    return min(values[:quarter]), min(values[-quarter:])


def growth(usage: Usage) -> Iterator[str]:
    for (figure, worker), values in usage.items():
        early, late = _early_and_late(values)
        if late - early > ALLOWANCE[figure]:
            yield f"worker {worker} grew in {figure}: {', '.join(map(str, values))}"


def _print(result: Result) -> None:
    audit = result.audit
    counts = [
        *result.injected.items(),
        ("calls", audit.calls),
        ("handlers run", audit.runs),
        *((f"calls ended by {name}", audit.outcomes[at]) for at, name in journal.OUTCOMES.items()),
        ("calls whose caller was killed first", audit.calls - audit.outcomes.total()),
    ]
    print_table(("figure", "count"), [(name, f"{count:,}") for name, count in counts])
    if len(result.usage.get((HEAP, 0), ())) < 2:
        print(f"\nMemory is not judged in a run of less than {2 * SHORTEST_STRETCH} s.")
        return
    rows = [
        (
            figure,
            *("{:,} to {:,}".format(*_early_and_late(result.usage[figure, at])) for at in STEADY),
            f"{allowance:,}",
        )
        for figure, allowance in ALLOWANCE.items()
    ]
    workers = (f"worker {at} ({TRANSPORTS[at]})" for at in STEADY)
    print_table(("at rest, early to late", *workers, "may grow by"), rows)


def report(result: Result) -> None:
    _print(result)
    faults = [*growth(result.usage), *result.audit.faults]
    if faults:
        raise DevError("\n".join([f"MISSED: {len(faults):,} faults", *faults[:FAULTS_SHOWN]]))
    print("\nmet: each call completed once and ran at most once, and no loss was false")


def run(bazel: Bazel) -> None:
    seconds = count_from_environment("RANKWIRE_BENCH_CHAOS_SECONDS", SECONDS)
    seed = count_from_environment("RANKWIRE_BENCH_SEED", random.randrange(1, 1_000_000))
    program = bazel.build(["//bench/chaos:worker"]) / "bench/chaos/worker"
    print(f"{len(TRANSPORTS)} processes on loopback, seed {seed}; {machine()}", flush=True)
    report(soak(program, seed, seconds))
