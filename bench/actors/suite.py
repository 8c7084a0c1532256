"""Method calls on an actor in another process of this host, beside Ray's and Monarch's."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version

from bench.report import (
    SAME_HOST,
    Figures,
    Metric,
    Report,
    chosen,
    interleaved,
    machine,
    parse_figures,
    round_count,
)
from tools.dev.process import DevError

OURS, OVER_TLS, RAY, MONARCH = "rankwire", "rankwire-tls", "ray", "monarch"
_TIMEOUT = 120

ONE_CALL = Metric("call", "one call (µs)", 1e6, 1)
IN_FLIGHT = Metric("rate", "128 in flight (a second)", rate=True)
LARGE = Metric("large", "a 64 MiB argument (ms)", 1e3, 1)


def _measure(module: str, *launcher: str, **variables: str) -> Figures:
    """Each contender is a program, which prints its figures last."""
    command = [*launcher, sys.executable, "-m", f"bench.actors.{module}"]
    ended = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT,
        check=False,
    )
    if ended.returncode != 0:
        raise DevError(f"{module} failed:\n{ended.stdout}{ended.stderr}")
    return parse_figures(ended.stdout.rpartition("figures\n")[2].replace("[0] ", ""))


def main() -> None:
    ours = partial(_measure, "with_rankwire", sys.executable, "-m", "rankwire", "run", "-n", "2")
    contenders = {
        OURS: ours,
        OVER_TLS: partial(ours, RANKWIRE_TRANSPORT="grpc"),
        RAY: partial(_measure, "with_ray", RAY_USAGE_STATS_ENABLED="0"),
        MONARCH: partial(_measure, "with_monarch"),
    }
    _, names = chosen((), contenders)
    print(f"Ray {version('ray')}, Monarch {version('torchmonarch')}; {machine()}", flush=True)
    report = Report(interleaved({name: contenders[name] for name in names}, round_count(3)))
    report.table("an actor on this host", (ONE_CALL, IN_FLIGHT, LARGE), names)
    for metric, target in ((ONE_CALL, "at least 20"), (IN_FLIGHT, "at least 15"), (LARGE, None)):
        report.lead(SAME_HOST, metric, OURS, (RAY, MONARCH), target)
    report.print_comparisons()


if __name__ == "__main__":
    try:
        main()
    except DevError as error:
        sys.exit(f"dev: {error}")
