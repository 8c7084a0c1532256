"""Whether a healthy job on a saturated machine ever loses a worker."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from bench.faults.job import (
    HEARTBEAT_TIMEOUT,
    WORKERS,
    Job,
    ready_job,
    running,
)
from bench.processes import finish
from bench.report import count_from_environment, machine, print_table
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, output, say

SECONDS = 300
BUSY_PER_CORE = 2
SAMPLE_PAUSE = 0.2

# It ends with its parent, however that ends.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


def _heartbeat_ages(command: Path, job: Job) -> list[float]:
    status = output([command, "status", "--json", "--coordinator", job.address], job.env)
    rows = json.loads(status)["workers"]
    for row, worker in zip(rows, job.workers, strict=True):
        if row["state"] != "RUNNING" or worker.poll() is not None:
            ended = "" if worker.returncode is None else f", and ended with {worker.returncode}"
            raise DevError(f"rank {row['rank']} is {row['state']} ({row['cause']}){ended}")
    return [row["heartbeat_age"] for row in rows]


def _soak(binaries: Path, seconds: int) -> list[tuple[str, str]]:
    """Returns the rows of the report. It fails if a worker is lost."""
    with ready_job(str(binaries / "bench/faults/soak_worker")) as job, ExitStack() as stack:
        busy = BUSY_PER_CORE * len(os.sched_getaffinity(0))
        for _ in range(busy):
            stack.enter_context(running([sys.executable, "-c", _SPIN, str(os.getpid())], job.env))
        say(f"soaking for {seconds} s, beside {busy} busy processes")
        ages = []
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(SAMPLE_PAUSE)
            ages.append(max(_heartbeat_ages(binaries / "cli/rankwire", job)))
        # None can finish its shutdown until all have been told to stop.
        for worker in job.workers:
            assert worker.stdin
            worker.stdin.close()
            worker.stdin = None
        moved = [finish(worker) for worker in job.workers]
    return [
        ("64 MiB echoes", f"{sum(counts['echoes'] for counts in moved):,.0f}"),
        ("32 MiB values set and read", f"{sum(counts['values'] for counts in moved):,.0f}"),
        (f"longest heartbeat age in {len(ages):,} samples (s)", f"{max(ages):.2f}"),
        ("heartbeat timeout (s)", str(HEARTBEAT_TIMEOUT)),
    ]


def run(bazel: Bazel) -> None:
    seconds = count_from_environment("RANKWIRE_BENCH_SOAK_SECONDS", SECONDS)
    binaries = bazel.build(["//bench/faults:soak_worker", "//cli:rankwire"])
    print(f"{WORKERS} processes on loopback, default settings; {machine()}", flush=True)
    target = f"no false loss in {SECONDS} s"
    try:
        rows = _soak(binaries, seconds)
    except DevError as error:
        raise DevError(f"{target}: MISSED: {error}") from error
    outcome = "met" if seconds >= SECONDS else f"none in a run of only {seconds} s"
    print_table(("figure", "result"), [*rows, (target, outcome)])
