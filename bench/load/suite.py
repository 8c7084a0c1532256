"""Calls from Python under load: a huge transfer, growing sizes, a crowded host, and then quiet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from bench.load import workload
from bench.python.contenders import CONTENDERS, OURS_SHM, OURS_TLS, TORCH_ANY, TORCH_TCP, prepare
from bench.python.jobs import Work, run_job, run_suite
from bench.report import (
    NETWORK,
    SAME_HOST,
    Figures,
    Metric,
    Report,
    chosen,
    interleaved,
    machine,
    round_count,
)
from tools.dev.process import say

ROUNDS = 3
OURS = (OURS_SHM, OURS_TLS)

TRANSFER = Metric("transfer", "sending 1 GiB (ms)", 1e3)
P99 = Metric("p99", "small calls meanwhile, p99 (ms)", 1e3, decimals=2)
WORST = Metric("worst", "small calls meanwhile, worst (ms)", 1e3, decimals=2)
SENDER = Metric("sender", "added to the sender's peak (MiB)", 2**-20)
RECEIVER = Metric("receiver", "added to the receiver's, beyond 1 GiB (MiB)", 2**-20)
PAYLOADS = {
    size: Metric(f"payload{size}", f"{size:,} MiB echo (ms)", 1e3, decimals=2)
    for size in workload.PAYLOADS_MIB
}
BURSTS = {
    depth: Metric(f"burst{depth}", f"{depth:,} calls at once (ms)", 1e3, decimals=2)
    for depth in workload.DEPTHS
}
ALL_SMALL = Metric("all_small", "8 workers all-to-all, small calls a second", rate=True)
ALL_TENSOR = Metric("all_tensor", "8 workers all-to-all, 1 MiB echoes a second", rate=True)
IDLE = Metric("idle", "idle worker, CPU (% of a core)", 100, decimals=2)

LIMITS = {P99: "under 20", SENDER: "under 128", RECEIVER: "under 128", IDLE: "under 1"}
TABLE = (
    *(TRANSFER, P99, WORST, SENDER, RECEIVER),
    *(*PAYLOADS.values(), *BURSTS.values()),
    *(ALL_SMALL, ALL_TENSOR, IDLE),
)


@dataclass(frozen=True)
class _Row:
    """Each has a new job, so that none inherits another's memory."""

    work: Work
    size: int = 2
    contenders: Sequence[str] = OURS
    # From the ranks' figures to the job's.
    combine: Callable[[Iterable[float]], float] = max


ROWS = {
    # bench/network has this row with TLS.
    "transfer": _Row(workload.transfer, contenders=[OURS_SHM]),
    "payloads": _Row(workload.payloads),
    "bursts": _Row(workload.bursts),
    "all-to-all": _Row(workload.all_to_all, 8, (*OURS, *TORCH_ANY), sum),
    "idle": _Row(workload.idle),
}


def _jobs(contender: str, rows: list[str]) -> Figures:
    figures: Figures = {}
    for name in (name for name in rows if contender in ROWS[name].contenders):
        say(f"{contender}: {name}")
        row = ROWS[name]
        ranks = run_job(row.size, CONTENDERS[contender], row.work)
        figures |= {key: row.combine(r[key] for r in ranks if key in r) for key in ranks[0]}
    return figures


def _judge(report: Report, path: str, ours: str, peers: Sequence[str]) -> None:
    for metric, target in LIMITS.items():
        report.limit(path, metric, ours, target)
    for unit, series in (("MiB", PAYLOADS), ("calls at once", BURSTS)):
        for less, more in pairwise(series):
            short, long = report.median(series[less], ours), report.median(series[more], ours)
            if short and long:
                figure = f"time of {more:,} ÷ {less:,} {unit}"
                report.judge(path, figure, ours, long / short, "at most 12")
    report.lead(path, ALL_SMALL, ours, peers, "over 1")
    # With TLS on, no target asks for a lead in bulk.
    report.lead(path, ALL_TENSOR, ours, peers, "over 1" if path == SAME_HOST else None)


def main() -> None:
    rows, names = chosen(ROWS, (*OURS, *TORCH_ANY))
    rounds = round_count(ROUNDS)
    print(f"Python processes; {prepare(names)}; {machine()}", flush=True)
    report = Report(interleaved({name: partial(_jobs, name, rows) for name in names}, rounds))
    report.table(SAME_HOST, TABLE, (OURS_SHM, TORCH_ANY[0]))
    report.table(NETWORK, TABLE, (OURS_TLS, *TORCH_TCP))
    _judge(report, SAME_HOST, OURS_SHM, TORCH_ANY)
    _judge(report, NETWORK, OURS_TLS, TORCH_TCP)
    report.print_comparisons()


if __name__ == "__main__":
    run_suite(main)
