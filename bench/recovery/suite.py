"""Training through kills, beside a restart from a checkpoint under torchrun, and torchft."""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version

from bench.recovery.job import OURS, TORCHFT, TORCHRUN, WORKERS, Event, started
from bench.report import (
    SAME_HOST,
    Figures,
    Metric,
    Report,
    Samples,
    chosen,
    count_from_environment,
    interleaved,
    machine,
    round_count,
)
from tools.dev.process import DevError, say

_SMALL, _LARGE = 256 << 20, 2560 << 20
_KILL_PERIOD = 30

SMALL = Metric("small", "256 MiB: kill to the next step (s)", 1, 2)
SMALL_STEP = Metric("small_step", "256 MiB: an undisturbed step (s)", 1, 2)
LARGE = Metric("large", "2.5 GiB: kill to the next step (s)", 1, 2)
LARGE_STEP = Metric("large_step", "2.5 GiB: an undisturbed step (s)", 1, 2)
STEP = Metric("step", "a step with no fault (ms)", 1e3, 1)
SHARE = Metric("share", f"steps with a kill every {_KILL_PERIOD} s (% of undisturbed)", 100, 1)


def _step_time(events: Sequence[Event]) -> float:
    times = [each.time for each in events if each.pid == events[0].pid]
    return statistics.median(after - before for before, after in itertools.pairwise(times))


def _one_kill(contender: str, size: int, key: str) -> Figures:
    """Until the first step that the new worker has ended too."""
    with started(contender, size, spare=contender != TORCHRUN) as job:
        steps = job.await_steps(3)
        killed, old = job.kill_worker(0), {each.pid for each in steps}
        first = job.wait_for(lambda: [x for x in job.events("step", killed) if x.pid not in old])[0]
    if contender != TORCHRUN and first.step < steps[-1].step:
        raise DevError(f"{contender} went back from step {steps[-1].step} to {first.step}")
    return {key: first.time - killed, f"{key}_step": _step_time(steps)}


def _no_fault(contender: str) -> Figures:
    with started(contender, 0, spare=False) as job:
        return {"step": _step_time(job.await_steps(40))}


def _many_kills() -> Figures:
    """The undisturbed rate is that of the same job, before the first kill and after the last."""
    seconds = count_from_environment("RANKWIRE_BENCH_SECONDS", 600)
    with started(OURS, _SMALL, spare=True) as job:

        def rate(span: float, kills: int = 0) -> float:
            start, first = time.monotonic(), job.events("step")[-1].step
            for number in range(kills):
                time.sleep(max(start + number * _KILL_PERIOD - time.monotonic(), 0))
                job.kill_worker(number % WORKERS)
            time.sleep(max(start + span - time.monotonic(), 0))
            return (job.events("step")[-1].step - first) / span

        before, disturbed = rate(_KILL_PERIOD), rate(seconds, seconds // _KILL_PERIOD)
        return {"share": 2 * disturbed / (before + rate(_KILL_PERIOD))}


def main() -> None:
    every = OURS, TORCHRUN, TORCHFT
    rows: dict[str, tuple[Mapping[str, Callable[[], Figures]], int]] = {
        "small": ({each: partial(_one_kill, each, _SMALL, "small") for each in every}, 3),
        "large": ({each: partial(_one_kill, each, _LARGE, "large") for each in every}, 1),
        "no-fault": ({each: partial(_no_fault, each) for each in every}, 3),
        "kills": ({OURS: _many_kills}, 1),
    }
    row_names, names = chosen(rows, every)
    print(f"PyTorch {version('torch')}, torchft {version('torchft')}; {machine()}", flush=True)
    results: dict[str, Samples] = {}
    for row in row_names:
        say(row)
        runs = {name: run for name, run in rows[row][0].items() if name in names}
        for name, samples in (interleaved(runs, round_count(rows[row][1])) if runs else {}).items():
            results.setdefault(name, {}).update(samples)
    report = Report(results)
    report.table("two workers", (SMALL, SMALL_STEP, LARGE, LARGE_STEP, STEP, SHARE), every)
    report.limit(SAME_HOST, SMALL, OURS, "under 2")
    report.lead(SAME_HOST, SMALL, OURS, [TORCHRUN], "at least 5")
    report.lead(SAME_HOST, SMALL, OURS, [TORCHFT], None)
    if (small := report.median(SMALL, OURS)) and (large := report.median(LARGE, OURS)):
        report.judge(SAME_HOST, LARGE.title, "÷ that with 256 MiB", large / small, "at most 10")
    report.ratio(SAME_HOST, STEP, OURS, [TORCHRUN], "under 1.03")
    report.limit(SAME_HOST, SHARE, OURS, "at least 90")
    report.print_comparisons()


if __name__ == "__main__":
    try:
        main()
    except DevError as error:
        sys.exit(f"dev: {error}")
