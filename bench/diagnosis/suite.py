"""How soon and how surely `rankwire status` names the rank that has a fault, and at what cost."""

from __future__ import annotations

import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rankwire
from bench.diagnosis.workload import FAULTS, Plan
from bench.processes import free_address
from bench.report import (
    SAME_HOST,
    Report,
    chosen,
    count_from_environment,
    interleaved,
    machine,
    parse_figures,
    print_table,
    round_count,
)
from tools.dev.process import DevError, say

_COMMAND = str(Path(rankwire.__file__).with_name("bin") / "rankwire")
_LIMIT = 10
_START_LIMIT = 300
_JOBS_AT_ONCE = 4
_POLL = 0.4


class Job:
    def __init__(self, plan: Plan, log: Path) -> None:
        self._address, self._log = free_address(), log
        launch = [_COMMAND, "run", "-n", str(plan.workers), "--master", self._address, "--"]
        program = [sys.executable, "-m", "bench.diagnosis.workload", json.dumps(plan)]
        with log.open("w") as output:
            self.process = subprocess.Popen([*launch, *program], stdout=output, stderr=output)

    def named(self) -> set[int]:
        asked = [_COMMAND, "status", "--json", "--coordinator", self._address]
        done = subprocess.run(asked, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise DevError(f"{done.stderr}{self._log.read_text()}")
        status = json.loads(done.stdout)
        self.verdict = status["verdict"]
        self.steps = min(each["progress"] or 0 for each in status["workers"])
        return {*status["blocking"], *status["slow"]}

    def await_line(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _START_LIMIT
        while not (found := re.search(pattern, self._log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise DevError(f"the job did not start:\n{self._log.read_text()}")
            time.sleep(0.1)
        return found


@contextlib.contextmanager
def _started(plan: Plan) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(plan, Path(folder, "log"))
        try:
            yield job
        finally:
            job.process.kill()
            job.process.wait()


def _plan(seed: int) -> Plan:
    choice = random.Random(seed)
    backend = choice.choice(["rankwire", "rankwire", "gloo", "ddp"])
    workers = choice.randint(3, 6 if backend == "rankwire" else 4)
    fault = FAULTS[seed % len(FAULTS)]
    # DDP refuses to go on without a backward pass.
    backend = "gloo" if (backend, fault) == ("ddp", "skipped collective") else backend
    work = choice.choice([0.02, 0.05, 0.1, 0.2, 0.4])
    step = 3 + choice.randrange(int(8 / work))
    return Plan(fault, backend, workers, choice.randrange(workers), step, work, False)


def _time_to_name(seed: int) -> float | None:
    """None unless the first ranks to be named are the culprit alone, and that is in time."""
    plan = _plan(seed)
    with _started(plan) as job:
        began = float(job.await_line(r"fault (\S+)\n")[1])
        while not (named := job.named()) and time.monotonic() < began + _LIMIT:
            time.sleep(_POLL)
        seconds = time.monotonic() - began
    if named == {plan.culprit} and seconds <= _LIMIT:
        return seconds
    say(f"seed {seed}, {plan}: after {seconds:.1f} s, {job.verdict or 'no verdict'}")
    return None


def _faults(report: Report) -> None:
    runs = count_from_environment("RANKWIRE_BENCH_RUNS", 100)
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        times = list(pool.map(_time_to_name, range(runs)))
    rows = []
    for index, fault in enumerate(FAULTS):
        tried = times[index :: len(FAULTS)]
        if named := [each for each in tried if each is not None]:
            span = f"{statistics.median(named):.1f} ({min(named):.1f} to {max(named):.1f})"
            rows.append((fault, f"{len(named)} of {len(tried)}", span))
    print_table(("fault", f"named within {_LIMIT} s", "seconds"), rows)
    share = 100 * sum(each is not None for each in times) / runs
    report.judge(SAME_HOST, "the right rank is named in time", "% of runs", share, "at least 98")


def _healthy(report: Report) -> None:
    """One job computes and one sleeps, beside as many busy processes as there are cores."""
    seconds = count_from_environment("RANKWIRE_BENCH_SECONDS", 600)
    plans = (
        Plan("none", "ddp", 4, 0, 0, 0.02, True),
        Plan("none", "rankwire", 4, 0, 0, 0.05, False),
    )
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(_started(plan)) for plan in plans]
        for job in jobs:
            job.await_line("coordinator at")
            while job.named() or job.steps == 0:  # A rank that imports slowly is waited for.
                time.sleep(_POLL)
        for _ in os.sched_getaffinity(0):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        end, asked, blamed = time.monotonic() + seconds, 0, 0
        while time.monotonic() < end:
            for job in jobs:
                asked += 1
                if job.named():
                    blamed += 1
                    say(f"a healthy job: {job.verdict}")
            time.sleep(_POLL)
    title = f"healthy jobs for {seconds} s, asked {asked:,} times"
    report.judge(SAME_HOST, title, "answers that name a rank", blamed, "at most 0")


def _costs(report: Report) -> None:
    def measure() -> dict[str, float]:
        program = [sys.executable, "-m", "bench.diagnosis.costs"]
        text = subprocess.check_output([_COMMAND, "run", "-n", "2", "--", *program], text=True)
        return parse_figures(text.replace("[0] ", ""))

    samples = interleaved({"costs": measure}, round_count(3))["costs"]
    for key, target in (("call", "under 3"), ("step", "under 1")):
        added, whole = (statistics.median(samples[each]) for each in (f"{key}_added", key))
        title = f"{added * 1e6:.2f} µs of a {key} of {whole * 1e6:,.0f} µs"
        report.judge(SAME_HOST, title, "%", 100 * added / whole, target)


def main() -> None:
    rows: dict[str, Callable[[Report], None]] = {
        "faults": _faults,
        "healthy": _healthy,
        "costs": _costs,
    }
    print(machine(), flush=True)
    report = Report({})
    for row in chosen(rows, ())[0]:
        say(row)
        rows[row](report)
    report.print_comparisons()


if __name__ == "__main__":
    try:
        main()
    except DevError as error:
        sys.exit(f"dev: {error}")
