"""Snapshots beside a plain call, a Gloo broadcast, Ray's object store and a copy in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

# First, since it imports Rankwire before PyTorch.
from bench.snapshots import rank  # noqa: F401

# isort: split
from bench.python.jobs import run_suite
from bench.report import (
    NETWORK,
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
from bench.snapshots import links, memory, one_host
from bench.snapshots.weights import TENSORS
from tools.dev.process import say

OURS, ONE_CALL, EACH, GLOO = "rankwire", "one-call", "call-each", "gloo"
RAY, RAY_ZERO_COPY, MEMCPY = "ray", "ray-zero-copy", "memcpy"
NAMES = (OURS, ONE_CALL, EACH, GLOO, RAY, RAY_ZERO_COPY, MEMCPY)


@dataclass(frozen=True)
class Row:
    title: str
    contenders: Mapping[str, Callable[[], Figures]]
    # The figures, by their keys in what the contenders return.
    metrics: Mapping[str, Metric]
    judge: Callable[[Report, Mapping[str, Metric]], None]


def _metrics(row: str, label: str, *columns: tuple[str, str, float, int]) -> dict[str, Metric]:
    return {
        key: Metric(f"{row}:{key}", f"{label}: {title}", scale, decimals)
        for key, title, scale, decimals in columns
    }


def _on_links(setting: links.Setting) -> str:
    return f"{setting.size / 2**20:.0f} MiB at {setting.megabits} Mbit/s"


def _fan_out(row: str, setting: links.Setting, bound: float, *, peers: bool) -> Row:
    """`peers` adds those that need several times one transfer, and the target for copies."""

    def judge(report: Report, metrics: Mapping[str, Metric]) -> None:
        first, later, target = metrics["first"], metrics["later"], f"at most {bound}"
        if (ours := report.median(first, OURS)) and (call := report.median(later, ONE_CALL)):
            report.judge(NETWORK, first.title, f"{OURS} ÷ {ONE_CALL}", ours / call, target)
        for name in (OURS, EACH, GLOO):
            report.ratio(NETWORK, later, name, [ONE_CALL], target if name == OURS else None)
        for key in ("first_copies", "later_copies") if peers else ():
            report.limit(NETWORK, metrics[key], OURS, target)

    contenders = {
        OURS: partial(links.fan_out, setting),
        ONE_CALL: partial(links.calls, replace(setting, fetchers=1)),
    }
    if peers:
        contenders |= {EACH: partial(links.calls, setting), GLOO: partial(links.gloo, setting)}
    columns = [
        column
        for key in ("first", "later")
        for column in (
            (key, f"{key} version (s)", 1, 2),
            (f"{key}_copies", f"{key} version, the publisher's copies", 1, 2),
            (f"{key}_cpu", f"{key} version, all cores' use (%)", 100, 0),
        )
    ]
    metrics = _metrics(row, f"{setting.fetchers} fetchers", *columns)
    return Row(_on_links(setting), contenders, metrics, judge)


def _relay_fault(setting: links.Setting, fault: str, target: str | None) -> Row:
    def judge(report: Report, metrics: Mapping[str, Metric]) -> None:
        if (extra := report.median(metrics["extra"], OURS)) is not None:
            report.judge(NETWORK, metrics["extra"].title, OURS, extra, target)

    columns = (
        ("time", "the other fetchers (s)", 1, 2),
        ("extra", "over undisturbed (s)", 1, 2),
        ("cpu", "all cores' use (%)", 100, 0),
    )
    contenders = {OURS: partial(links.relay_fault, setting, fault)}
    return Row(_on_links(setting), contenders, _metrics(fault, f"{fault} relay", *columns), judge)


def _changed(setting: links.Setting) -> Row:
    columns = (("share", "bytes on the wire (%)", 100, 2), ("time", "time (s)", 1, 2))
    return Row(
        _on_links(setting),
        {OURS: partial(links.one_tensor_changed, setting)},
        _metrics("changed", f"1 of {TENSORS} changed", *columns),
        lambda report, metrics: report.limit(NETWORK, metrics["share"], OURS, "at most 3"),
    )


def _one_host(size: int) -> Row:
    cases = {
        "numpy": "NumPy",
        "numpy_into": "NumPy into a model",
        "torch": "PyTorch",
        "torch_into": "PyTorch into a model",
    }

    def judge(report: Report, metrics: Mapping[str, Metric]) -> None:
        for key in ("first", *cases):
            report.lead(SAME_HOST, metrics[key], OURS, [RAY, RAY_ZERO_COPY], "over 1")

    contenders = {
        OURS: partial(one_host.with_snapshots, size),
        RAY: partial(one_host.with_ray, size, zero_copy=False),
        RAY_ZERO_COPY: partial(one_host.with_ray, size, zero_copy=True),
    }
    metrics = _metrics(
        "host",
        f"{one_host.WORKERS} workers",
        ("first", "NumPy, first version (ms)", 1e3, 0),
        *((key, f"{title} (ms)", 1e3, 0) for key, title in cases.items()),
        *(
            (f"{key}_blocked", f"{title}, sender's part (ms)", 1e3, 0)
            for key, title in cases.items()
        ),
    )
    return Row(f"{size / 1e6:.0f} MB on one host", contenders, metrics, judge)


def _publish(size: int) -> Row:
    def judge(report: Report, metrics: Mapping[str, Metric]) -> None:
        for metric in metrics.values():
            report.ratio(SAME_HOST, metric, OURS, [MEMCPY], "at most 1.5")

    metrics = _metrics(
        "publish",
        "publish blocks",
        ("first", "first, fresh memory (ms)", 1e3, 0),
        ("steady", "later, warm memory (ms)", 1e3, 0),
        ("one_changed", f"1 of {TENSORS} changed (ms)", 1e3, 0),
    )
    contenders = {
        OURS: partial(one_host.publish_time, size),
        MEMCPY: partial(one_host.copy_time, size),
    }
    return Row(f"{size / 1e6:.0f} MB on one host", contenders, metrics, judge)


def _memory(size: int, path: str, measure: Callable[[int], Figures]) -> Row:
    roles = ("publisher", "fetcher")

    def judge(report: Report, metrics: Mapping[str, Metric]) -> None:
        for role in roles:
            report.limit(path, metrics[role], OURS, "at most 2")

    metrics = _metrics(
        path,
        f"{memory.VERSIONS} versions",
        *((role, f"copies in the {role}", 1, 2) for role in roles),
        *((f"{role}_memfds", f"of the {role}'s, in memfds", 1, 2) for role in roles),
    )
    return Row(f"{size / 2**20:.0f} MiB, {path}", {OURS: partial(measure, size)}, metrics, judge)


def _rows() -> dict[str, Row]:
    # Smaller values try the suite itself quickly. The targets are for the whole size.
    divisor = count_from_environment("RANKWIRE_BENCH_SHRINK", 1)
    size, model = (64 << 20) // divisor, 328_000_000 // divisor
    # At these rates all fetchers together receive under 200 MB/s, which two cores can encrypt.
    seven, many = links.Setting(7, 200, size), links.Setting(31, 50, size)
    return {
        "one-host": _one_host(model),
        "publish": _publish(model),
        "fetchers7": _fan_out("7", seven, 1.35, peers=True),
        "fetchers31": _fan_out("31", many, 1.6, peers=False),
        "relay-killed": _relay_fault(seven, "killed", "under 1"),
        "relay-frozen": _relay_fault(seven, "frozen", None),
        "relay-slow": _relay_fault(seven, "slow", None),
        "changed": _changed(seven),
        "memory-network": _memory(size, NETWORK, memory.on_two_hosts),
        "memory-local": _memory(size, SAME_HOST, memory.on_one_host),
    }


def main() -> None:
    rows = _rows()
    row_names, names = chosen(rows, NAMES)
    print(f"PyTorch {version('torch')}, Ray {version('ray')}; {machine()}", flush=True)
    results: dict[str, Samples] = {}
    report = Report(results)
    for row_name in row_names:
        say(row_name)
        row = rows[row_name]
        runs = {name: run for name, run in row.contenders.items() if name in names}
        for name, samples in (interleaved(runs, round_count(1)) if runs else {}).items():
            figures = {row.metrics[key].key: values for key, values in samples.items()}
            results.setdefault(name, {}).update(figures)
        report.table(row.title, row.metrics.values(), runs)
        row.judge(report, row.metrics)
    report.print_comparisons()


if __name__ == "__main__":
    run_suite(main)
