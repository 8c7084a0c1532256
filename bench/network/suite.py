"""Calls from Python on the network path with TLS, each row beside its floor or its peer."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.load import suite as load
from bench.load import workload as load_workload
from bench.network import workload
from bench.network.line import ROUND_TRIP_MS, UnavailableError, delayed_line
from bench.python import suite as python
from bench.python.contenders import CONTENDERS, OURS_TLS, TORCH_TCP, prepare
from bench.python.jobs import Place, Work, run_job, run_suite
from bench.report import (
    NETWORK,
    Figures,
    Metric,
    Report,
    Samples,
    chosen,
    interleaved,
    machine,
    parse_figures,
    round_count,
)
from tools.dev.process import ROOT, DevError, output, say

OPENSSL, IPERF3, BASELINE = "openssl-socket", "iperf3", "baseline"
NAMES = (OURS_TLS, BASELINE, OPENSSL, IPERF3, *TORCH_TCP)

ONE_WAY = Metric("one_way", f"256 MiB one way at {ROUND_TRIP_MS} ms (MB/s)", 1e-6, rate=True)
ROUND_TRIP = Metric("round_trip", "the line's least round trip (ms)", 1e3, decimals=1)
WATCHED = Metric("watched", "sending 256 MiB four times (ms)", 1e3)
TABLE = (
    *(python.TENSOR_64, python.TENSOR_1, ONE_WAY, ROUND_TRIP, load.ALL_TENSOR),
    *(load.TRANSFER, load.P99, load.WORST, load.SENDER, load.RECEIVER),
    *(python.SMALL, python.PIPELINED),
)

Runs = Mapping[str, Callable[[], Figures]]


def _job(contender: str, work: Work) -> Figures:
    return run_job(2, CONTENDERS[contender], work)[0]


def _baseline() -> Path | None:
    if not (checkout := os.environ.get("RANKWIRE_BENCH_BASELINE")):
        return None
    package = ROOT / checkout / "bazel-bin/python"
    if not (package / "rankwire").is_dir():
        raise DevError(f"RANKWIRE_BENCH_BASELINE: run `./dev bazel build //python` in {checkout}")
    return package


def _small_calls(package: Path) -> Figures:
    env = {**os.environ, "PYTHONPATH": str(package)}
    return parse_figures(output([sys.executable, "-m", "bench.network.small_calls"], env))


@dataclass(frozen=True)
class _Rows:
    """Each method gives a row's contenders. What they need lasts until `stack` closes."""

    options: argparse.Namespace
    stack: ExitStack

    def _floor(self, row: str, key: str, metric: Metric) -> Figures:
        printed = output([self.options.binaries / "bench/calls/floor", "tls", row])
        return {metric.key: parse_figures(printed)[key]}

    def echo(self, metric: Metric, floor_row: str, floor_key: str) -> Runs:
        def work(rpc: Any, place: Place) -> Figures:
            return {metric.key: python.ROWS[metric](rpc)} if place.rank == 0 else {}

        return {
            OURS_TLS: partial(_job, OURS_TLS, work),
            OPENSSL: partial(self._floor, floor_row, floor_key, metric),
            **{name: partial(_job, name, work) for name in TORCH_TCP},
        }

    def slow_line(self) -> Runs:
        if reason := self.options.no_namespace or self.options.no_iperf3:
            raise UnavailableError(reason)
        program = self.options.binaries / "bench/network/delay_line"
        line = self.stack.enter_context(delayed_line(program))
        return {
            OURS_TLS: lambda: run_job(2, line.across(CONTENDERS[OURS_TLS]), workload.one_way)[0],
            IPERF3: partial(line.iperf3, self.options.iperf3),
        }

    def all_to_all(self) -> Runs:
        key = load.ALL_TENSOR.key

        def job(name: str) -> Figures:
            ranks = run_job(8, CONTENDERS[name], partial(load_workload.all_to_all, keys=[key]))
            return {key: sum(figures[key] for figures in ranks)}

        return {name: partial(job, name) for name in (OURS_TLS, *TORCH_TCP)}

    def small(self) -> Runs:
        baseline = _baseline()
        return {
            OURS_TLS: partial(_small_calls, self.options.binaries / "python"),
            **({BASELINE: partial(_small_calls, baseline)} if baseline else {}),
            OPENSSL: partial(self._floor, "small", "p50", python.SMALL),
        }


# Each row's contenders, and its rounds.
ROWS: dict[str, tuple[Callable[[_Rows], Runs], int]] = {
    "tensor64": (lambda rows: rows.echo(python.TENSOR_64, "echo64", "echo_64mib"), 5),
    "tensor1": (lambda rows: rows.echo(python.TENSOR_1, "echo1", "echo_1mib"), 5),
    "slow-line": (_Rows.slow_line, 3),
    "all-to-all": (_Rows.all_to_all, 3),
    "transfer": (lambda _: {OURS_TLS: partial(_job, OURS_TLS, load_workload.transfer)}, 3),
    "small": (_Rows.small, 5),
    "threads": (lambda _: {OURS_TLS: partial(_job, OURS_TLS, workload.threads)}, 3),
}


def _measure(options: argparse.Namespace, row: str, names: list[str]) -> dict[str, Samples]:
    """A row's contenders alternate by themselves, so that they are measured seconds apart."""
    contenders, rounds = ROWS[row]
    with ExitStack() as stack:
        try:
            runs = contenders(_Rows(options, stack))
        except UnavailableError as reason:
            print(f"{row} is skipped: {reason}", flush=True)
            return {}
        say(row)
        runs = {name: run for name, run in runs.items() if name in names}
        return interleaved(runs, round_count(rounds)) if runs else {}


def _thread_metrics(samples: Samples) -> Iterator[Metric]:
    yield WATCHED
    for end in ("sender", "receiver"):
        yield Metric(f"{end}_cpu", f"{end}: CPU in all (ms)", 1e3)
        yield Metric(f"{end}_cores", f"{end}: cores in use, on average", decimals=2)
        for key in sorted(key for key in samples if key.startswith(f"{end}_cpu:")):
            name = key.partition(":")[2]
            yield Metric(key, f"{end}: CPU in {name} (ms)", 1e3)
            yield Metric(f"{end}_threads:{name}", f"{end}: busy threads named {name}")
        yield Metric(f"{end}_busiest", f"{end}: the busiest thread's share (%)", 100)


def _print(results: Mapping[str, Samples]) -> None:
    report = Report(results)
    report.table(NETWORK, TABLE, NAMES)
    report.table("threads", _thread_metrics(results.get(OURS_TLS, {})), [OURS_TLS])
    for metric, peers, target in (
        (python.TENSOR_64, [OPENSSL], "at most 1.15"),
        (python.TENSOR_64, TORCH_TCP, None),
        (python.TENSOR_1, [OPENSSL], "at most 1.3"),
        (python.TENSOR_1, TORCH_TCP, None),
        (ONE_WAY, [IPERF3], "at least 0.85"),
        (load.ALL_TENSOR, TORCH_TCP, "at least 0.6"),
        (python.SMALL, [OPENSSL], None),
        (python.SMALL, [BASELINE], None),
        (python.PIPELINED, [BASELINE], None),
    ):
        report.paired_ratio(NETWORK, metric, OURS_TLS, peers, target)
    for metric, bound in ((load.P99, 5), (load.SENDER, 64), (load.RECEIVER, 64)):
        report.limit(NETWORK, metric, OURS_TLS, f"under {bound}")
    report.print_comparisons()


def _options() -> argparse.Namespace:
    """From setup.py. Each `--no-` option gives the reason why something is missing."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--binaries", type=Path, required=True)
    parser.add_argument("--iperf3", type=Path)
    parser.add_argument("--no-iperf3")
    parser.add_argument("--no-namespace")
    return parser.parse_args()


def main() -> None:
    options = _options()
    rows, names = chosen(ROWS, NAMES)
    print(f"Python processes; {prepare(names)}; {machine()}", flush=True)
    if options.no_namespace:
        # It authenticates nobody, and its store listens on every interface.
        print(f"PyTorch is skipped, having no private network: {options.no_namespace}", flush=True)
        names = [name for name in names if name not in TORCH_TCP]
    results: dict[str, Samples] = {}
    for row in rows:
        for name, samples in _measure(options, row, names).items():
            results.setdefault(name, {}).update(samples)
    _print(results)


if __name__ == "__main__":
    run_suite(main)
