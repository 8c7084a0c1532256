"""How soon the survivors of a loss hear of it, and go on."""

from __future__ import annotations

import random
import signal
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.faults.job import HEARTBEAT_TIMEOUT, WORKERS, ready_job
from bench.processes import finish
from bench.report import (
    Figures,
    Metric,
    Samples,
    count_from_environment,
    interleaved,
    machine,
    print_table,
)
from tools.dev.bazel import Bazel
from tools.dev.process import DevError

TRIALS = 20
STOP_TRIALS = 3


@dataclass(frozen=True)
class _Fault:
    title: str
    signal: signal.Signals
    victim: int = 2
    mode: str = "plain"


KILL = _Fault("SIGKILL", signal.SIGKILL)
KILLS = (
    KILL,
    _Fault("SIGKILL with a forked child", signal.SIGKILL, mode="fork"),
    _Fault("SIGKILL of rank 0", signal.SIGKILL, victim=0),
)
STOP = _Fault("SIGSTOP", signal.SIGSTOP)

ERROR = Metric("error", "to the last survivor's error", 1e3, decimals=1)
BARRIER = Metric("barrier", "to the regrouped job's first barrier", 1e3, decimals=1)


def _trial(program: Path, fault: _Fault) -> Figures:
    """Returns the seconds from the signal to each event, in the survivor that was last."""
    with ready_job(str(program), str(fault.victim), fault.mode) as job:
        victim = job.workers[fault.victim]
        # So that the signal falls anywhere between two heartbeats.
        time.sleep(random.uniform(0.1, 1.1))
        sent = time.clock_gettime(time.CLOCK_MONOTONIC)
        victim.send_signal(fault.signal)
        stamps = [finish(worker) for worker in job.workers if worker is not victim]
    if any(stamp["error"] < sent for stamp in stamps):
        raise DevError(f"the victim was lost before the {fault.signal.name}")
    return {event: max(stamp[event] for stamp in stamps) - sent for event in stamps[0]}


def _report(results: dict[str, Samples]) -> None:
    def row(fault: _Fault, metric: Metric, worst: int, median: int | None = None) -> list[str]:
        samples = results[fault.title]
        met = max(samples[metric.key]) * metric.scale < worst
        target = f"worst under {worst:,}"
        if median is not None:
            met = met and metric.median(samples) < median
            target = f"median under {median}, {target}"
        trials = str(len(samples[metric.key]))
        title = f"{fault.title}, {metric.title}"
        return [title, trials, metric.cell(samples), target, "met" if met else "MISSED"]

    print_table(
        ("figure", "trials", "median (range), ms", "target", "result"),
        [
            *(row(fault, ERROR, worst=250, median=100) for fault in KILLS),
            row(STOP, ERROR, worst=(HEARTBEAT_TIMEOUT + 1) * 1000),
            row(KILL, BARRIER, worst=1000),
        ],
    )


def run(bazel: Bazel) -> None:
    trials = count_from_environment("RANKWIRE_BENCH_TRIALS", TRIALS)
    program = bazel.build(["//bench/faults:loss_worker"]) / "bench/faults/loss_worker"
    print(f"{WORKERS} processes on loopback, default settings; {machine()}", flush=True)
    kills = interleaved({fault.title: partial(_trial, program, fault) for fault in KILLS}, trials)
    stops = interleaved({STOP.title: partial(_trial, program, STOP)}, min(trials, STOP_TRIALS))
    _report(kills | stops)
