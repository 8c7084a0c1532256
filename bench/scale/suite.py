"""What a job of 100, 1,000 and 10,000 ranks costs one coordinator."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from bench import frameworks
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
from bench.scale import curve, failover, trials
from bench.scale.testbed import Testbed
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, DevError, output, say

ROUNDS = 3
KIB, MIB = 1 << 10, 1 << 20

# The words for RANKWIRE_BENCH_ONLY.
SIZES = {"small": 100, "medium": 1_000, "large": 10_000}
TRIALS = {"life": trials.life, "halving": trials.halving, "failover": failover.trial}
THEIRS = "tcpstore"
COMPARED_AT = 1_000

JOIN = Metric("join", "join (s)", decimals=2)
BARRIER = Metric("barrier", "barrier (ms)", 1e3, 1)
STEADY = Metric("steady", "memory, steady (MiB)", 1 / MIB)
PEAK = Metric("peak", "memory, peak (MiB)", 1 / MIB)
STEADY_EACH = Metric("steady_each", "for each rank, steady (KiB)", 1 / KIB)
PEAK_EACH = Metric("peak_each", "for each rank, peak (KiB)", 1 / KIB)
FALSE_LOSSES = Metric("false_losses", "false losses")
REPORTS = Metric("reports_cpu", "rise in idle CPU for the reports of activity (%)", 100, 1)
MAIN = (
    JOIN,
    BARRIER,
    Metric("loss", "until all hear of a loss (ms)", 1e3, 1),
    Metric("regroup", "regroup (s)", decimals=2),
    Metric("halving", "until all hear that half were killed (s)", decimals=2),
    Metric("leave", "all leave at once (s)", decimals=2),
    STEADY,
    PEAK,
    STEADY_EACH,
    PEAK_EACH,
    Metric("idle_cpu", "idle CPU (% of a core)", 100, 1),
    REPORTS,
    FALSE_LOSSES,
)
JOINING = (
    Metric("table_bytes", "the table (KiB)", 1 / KIB, 1),
    Metric("connecting_share", "time until the last handshake has ended (%)", 100),
    Metric("sending_table_share", "time from then until all have read the table (%)", 100),
    Metric("reading", "members' CPU for reading rows (s)", decimals=2),
    Metric("join_cpu", "coordinator's CPU (s)", decimals=2),
    Metric("handshake_cpu_share", "of that, for connections and handshakes (%)", 100),
    Metric("table_cpu_share", "of that, for sending the table (%)", 100),
)
TAKEOVERS = (
    Metric("killed", "leader killed, until a barrier ends (s)", decimals=2),
    Metric("frozen", "leader frozen, until a barrier ends (s)", decimals=2),
)
WITH_ETCD = (
    Metric("etcd_join", "join (s)", decimals=2),
    Metric("etcd_barrier", "barrier (ms)", 1e3, 1),
    *TAKEOVERS,
)
PANELS = {
    "Time (s)": (Metric("join", "join"), Metric("barrier", "barrier"), Metric("loss", "a loss")),
    "The coordinator's memory (MiB)": (
        Metric("steady", "steady", 1 / MIB),
        Metric("peak", "peak", 1 / MIB),
    ),
}


def _column(ranks: int) -> str:
    return f"{ranks:,} ranks"


def _derived(measured: Figures, ranks: int) -> Figures:
    """A regroup is a join without connecting, and two barriers are a regroup without the table."""
    if "regroup" not in measured:
        return {}
    join, cpu, regroup_cpu = (measured[key] for key in ("join", "join_cpu", "regroup_cpu"))
    return {
        STEADY_EACH.key: (measured["steady"] - measured["empty"]) / ranks,
        PEAK_EACH.key: (measured["peak"] - measured["empty"]) / ranks,
        "connecting_share": measured["connecting"] / join,
        "sending_table_share": measured["sending_table"] / join,
        "handshake_cpu_share": (cpu - regroup_cpu) / cpu,
        "table_cpu_share": (regroup_cpu - 2 * measured["barrier_cpu"]) / cpu,
    }


def _ours(testbed: Testbed, names: list[str], ranks: int) -> Figures:
    figures: Figures = {}
    losses = 0.0
    for name in names:
        say(f"{_column(ranks)}: {name}")
        figures |= TRIALS[name](testbed, ranks)
        losses += figures[FALSE_LOSSES.key]
    return figures | _derived(figures, ranks) | {FALSE_LOSSES.key: losses}


def _theirs(folder: Path) -> Figures:
    say(f"{_column(COMPARED_AT)}: {THEIRS}")
    command = [*frameworks.private_python(), "-m", "bench.scale.tcpstore", str(COMPARED_AT)]
    return parse_figures(output(command, frameworks.environment(folder)))


def _judge(report: Report, results: Mapping[str, Samples], columns: Mapping[int, str]) -> None:
    for small, large in itertools.pairwise(SIZES.values()):
        for metric in (BARRIER, STEADY, PEAK):
            report.ratio(NETWORK, metric, _column(large), [_column(small)], "at most 12")
    for metric, name in itertools.product((STEADY_EACH, PEAK_EACH), columns.values()):
        report.limit(NETWORK, metric, name, "at most 150")
    for name in columns.values():
        if counts := results.get(name, {}).get(FALSE_LOSSES.key):
            report.judge(NETWORK, "false losses, all rounds", name, sum(counts), "at most 0")
    for metric, name in itertools.product(TAKEOVERS, columns.values()):
        report.limit(NETWORK, metric, name, "at most 5")
    report.limit(NETWORK, REPORTS, _column(SIZES["large"]), "under 20")
    report.lead(NETWORK, JOIN, _column(COMPARED_AT), [THEIRS], "at least 10")


def run(bazel: Bazel) -> None:
    sizes, names = chosen(SIZES, [*TRIALS, THEIRS])
    columns = {SIZES[size]: _column(SIZES[size]) for size in sizes}
    drawing = os.environ.get("RANKWIRE_BENCH_CHART")
    if drawing and (len(sizes) < len(SIZES) or "life" not in names):
        raise DevError("the chart needs every size: unset RANKWIRE_BENCH_ONLY")
    rounds = round_count(ROUNDS)
    binaries = bazel.build(["//bench/scale:simulated_workers", "//cli:rankwire"])
    setting = f"Members and coordinator share one host, over mutual TLS on loopback; {machine()}"
    print(setting, flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        testbed = Testbed(binaries, Path(folder))
        ours = [name for name in names if name != THEIRS]
        contenders = {name: partial(_ours, testbed, ours, n) for n, name in columns.items() if ours}
        if THEIRS in names and COMPARED_AT in columns:
            contenders[THEIRS] = partial(_theirs, Path(folder))
        results = interleaved(contenders, rounds)
    report = Report(results)
    report.table("the job", MAIN, columns.values())
    report.table("the join", JOINING, columns.values())
    report.table("with etcd", WITH_ETCD, columns.values())
    if THEIRS in results:
        report.table("beside TCPStore", [JOIN], [_column(COMPARED_AT), THEIRS])
    _judge(report, results, columns)
    report.print_comparisons()
    if drawing:
        path = ROOT / Path(drawing)
        path.write_text(curve.draw(report, PANELS, columns, f"{setting}."), encoding="utf-8")
        say(f"wrote {path}")
