"""Calls from Python, beside torch.distributed.rpc and paddle.distributed.rpc."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.python import chart
from bench.python.contenders import (
    CONTENDERS,
    OURS_PLAIN,
    OURS_SHM,
    OURS_TLS,
    PADDLE,
    TORCH_ANY,
    TORCH_SHM,
    TORCH_TCP,
    prepare,
    to_tensor,
)
from bench.python.jobs import Place, run_job, run_suite
from bench.python.workload import MIB, call_rate, echo_time, median_time, new_array, small_call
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
from tools.dev.process import ROOT, DevError, say

ROUNDS = 3

SMALL = Metric("small", "small call, round trip (µs)", 1e6, decimals=1)
PIPELINED = Metric("pipelined", "small calls, 128 in flight (a second)", rate=True)
TENSOR_1 = Metric("tensor1", "1 MiB tensor, echo (ms)", 1e3, decimals=2)
TENSOR_64 = Metric("tensor64", "64 MiB tensor, echo (ms)", 1e3, decimals=1)
NUMPY_64 = Metric("numpy64", "64 MiB NumPy array, echo (ms)", 1e3, decimals=1)

ROWS: dict[Metric, Callable[[Any], float]] = {
    SMALL: lambda rpc: median_time(partial(small_call, rpc)),
    PIPELINED: lambda rpc: call_rate(rpc, 128),
    TENSOR_1: lambda rpc: echo_time(rpc, to_tensor(rpc, new_array(MIB))),
    TENSOR_64: lambda rpc: echo_time(rpc, to_tensor(rpc, new_array(64 * MIB))),
    NUMPY_64: lambda rpc: echo_time(rpc, new_array(64 * MIB)),
}

# How many times as quick as PyTorch.
TARGETS: dict[Metric, dict[str, float]] = {
    SMALL: {OURS_SHM: 5, OURS_TLS: 2.5},
    PIPELINED: {OURS_SHM: 10, OURS_TLS: 8},
    TENSOR_1: {OURS_SHM: 2, OURS_PLAIN: 1},
    TENSOR_64: {OURS_SHM: 3, OURS_TLS: 0.6, OURS_PLAIN: 1.2},
    NUMPY_64: {OURS_SHM: 20, OURS_TLS: 3},
}

PANELS = {
    "Same host, each with its best transport": (
        chart.Series("Rankwire", [OURS_SHM], "#0b62c4"),
        chart.Series("PyTorch", TORCH_ANY, "#d9730d"),
        chart.Series("Paddle", [PADDLE], "#8a8f98"),
    ),
    "Network path, over loopback TCP": (
        chart.Series("Rankwire, TLS", [OURS_TLS], "#0b62c4"),
        chart.Series("Rankwire, no TLS", [OURS_PLAIN], "#7db4ee"),
        chart.Series("PyTorch, no TLS", TORCH_TCP, "#d9730d"),
        chart.Series("Paddle, no TLS", [PADDLE], "#8a8f98"),
    ),
}


def _job(contender: str, rows: list[str]) -> Figures:
    def work(rpc: Any, place: Place) -> Figures:
        if place.rank != 0:
            return {}
        return {row.key: measure(rpc) for row, measure in ROWS.items() if row.key in rows}

    return run_job(2, CONTENDERS[contender], work)[0]


def _print(report: Report) -> None:
    report.table(SAME_HOST, ROWS, (OURS_SHM, TORCH_SHM))
    report.table(NETWORK, ROWS, (OURS_TLS, OURS_PLAIN, *TORCH_TCP, PADDLE))
    for ours, path, peers in (
        (OURS_SHM, SAME_HOST, TORCH_ANY),
        (OURS_TLS, NETWORK, TORCH_TCP),
        (OURS_PLAIN, NETWORK, TORCH_TCP),
    ):
        for row, targets in TARGETS.items():
            target = f"at least {targets[ours]}" if ours in targets else None
            report.lead(path, row, ours, peers, target)
    for row in ROWS:
        report.lead(SAME_HOST, row, OURS_SHM, [PADDLE], "at least 2")
        report.lead(NETWORK, row, OURS_PLAIN, [PADDLE], "over 1")
    report.print_comparisons()


def main() -> None:
    rows, names = chosen([row.key for row in ROWS], CONTENDERS)
    drawing = os.environ.get("RANKWIRE_BENCH_CHART")
    if drawing and (len(rows), len(names)) != (len(ROWS), len(CONTENDERS)):
        raise DevError("the chart needs every figure: unset RANKWIRE_BENCH_ONLY")
    rounds = round_count(ROUNDS)
    setting = f"{prepare(names)}; {machine()}"
    print(f"Two Python processes; {setting}", flush=True)
    report = Report(interleaved({name: partial(_job, name, rows) for name in names}, rounds))
    _print(report)
    if drawing:
        path = ROOT / Path(drawing)
        caption = f"Two Python processes, medians. A longer bar is quicker. {setting}"
        path.write_text(chart.draw(report, list(ROWS), PANELS, caption), encoding="utf-8")
        say(f"wrote {path}")


if __name__ == "__main__":
    run_suite(main)
