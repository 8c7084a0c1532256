"""Whether calls keep their promises while workers are killed, frozen and replaced, and while
connections are reset and links are cut."""

from __future__ import annotations

import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.chaos import journal
from bench.chaos.job import BULK, CALLS, CONTROL, STEADY, TRANSPORTS, Job
from bench.chaos.network import Network, why_unavailable
from bench.report import chosen, count_from_environment, machine, print_table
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

PROCESS_FAULTS: dict[str, Callable[[Job, random.Random], None]] = {
    "kills": Job.kill,
    "freezes past the heartbeat timeout": Job.freeze_until_lost,
    "shorter freezes": Job.freeze_briefly,
}
NETWORK_FAULTS: dict[str, Callable[[Job, random.Random], None]] = {
    "runs of resets": Job.reset_connections,
    "cuts of links": Job.cut_links,
    "outages that hide a reset": Job.reset_during_cut,
}
FAULTS = PROCESS_FAULTS | NETWORK_FAULTS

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
    resets: Counter[str]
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


def _disturb(job: Job, chance: random.Random, faults: Sequence[str], pace: float) -> Iterator[str]:
    """Goes through the faults in a random order, again and again. Yields each when it is over."""
    while True:
        for name in chance.sample(faults, len(faults)):
            time.sleep(chance.uniform(0, LONGEST_CALM) * pace)
            try:
                FAULTS[name](job, chance)
            except DevError as error:
                raise DevError(f"during one of the {name}: {error}") from error
            yield name


def soak(program: Path, seed: int, seconds: int, faults: Sequence[str], pace: float = 1) -> Result:
    """Fails if a worker does. What the journal and the measurements show is left in the result.

    `faults` has keys of FAULTS. `pace` scales the calm between them, cuts and short freezes.
    """
    chance = random.Random(seed)
    injected: Counter[str] = Counter()
    usage: Usage = defaultdict(list)
    stretches = min(MEASUREMENTS, seconds // SHORTEST_STRETCH)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder, ExitStack() as stack:
        network = Network(len(TRANSPORTS), stack) if NETWORK_FAULTS.keys() & faults else None
        job = Job(program, seed, Path(folder), network, pace)
        stack.enter_context(job.started())
        start = time.monotonic()
        disturbances = _disturb(job, chance, faults, pace)

        def disturb_until(end: float) -> None:
            """And until there has been a fault of each kind."""
            for name in disturbances:
                injected[name] += 1
                if len(injected) == len(faults) and time.monotonic() >= end:
                    return

        for stretch in range(1, stretches + 1):
            disturb_until(start + seconds * stretch / stretches - SETTLING - LONGEST_CALM)
            # Connections open on need, so each measurement is made with all of them open.
            job.step("o")
            time.sleep(LONGEST_CALM)
            job.step("p")
            _measure(job, usage)
            job.step("c")
            say(f"{time.monotonic() - start:.0f} s of {seconds}: {injected.total()} faults")
        if not stretches:
            disturb_until(start + seconds)
        job.step("p")
        _check_transports(job)
        job.shut_down()
        records = list(journal.read(job.journal))
        messages = job.error_messages()
    for record in records:
        if record.event == journal.Event.HEAP and record.life in STEADY:
            usage[HEAP, record.life].append(record.serial)
    audit = journal.audit(records, job.losses, STEADY, job.network_faults)
    for at, fault in enumerate(audit.faults):
        if message := messages.get(fault.partition(",")[0]):
            audit.faults[at] = f"{fault}: {message}"
    return Result(injected, job.resets, audit, usage)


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
        *((f"{purpose} reset", result.resets[purpose]) for purpose in (CONTROL, CALLS, BULK)),
        ("calls", audit.calls),
        ("handlers run", audit.runs),
        *((f"calls ended by {name}", audit.outcomes[at]) for at, name in journal.OUTCOMES.items()),
        ("replies to calls that met a reset or a cut", audit.outlasted),
        ("of those, large both ways", audit.outlasted_large),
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
    print(
        "\nmet: each call completed once and ran at most once, none failed between live workers, "
        "and no loss was false"
    )


def run(bazel: Bazel) -> None:
    seconds = count_from_environment("RANKWIRE_BENCH_CHAOS_SECONDS", SECONDS)
    seed = count_from_environment("RANKWIRE_BENCH_SEED", random.randrange(1, 1_000_000))
    program = bazel.build(["//bench/chaos:worker"]) / "bench/chaos/worker"
    faults = chosen(FAULTS, ())[0]
    if reason := why_unavailable():
        print(f"Resets and cuts are skipped: {reason}")
        faults = [name for name in faults if name in PROCESS_FAULTS]
    if faults:
        print(f"{len(TRANSPORTS)} processes, seed {seed}; {machine()}", flush=True)
        report(soak(program, seed, seconds, faults))
