"""`./dev bench`: the list of suites."""

from __future__ import annotations

from collections.abc import Callable

from bench import frameworks
from bench.calls import suite as calls
from bench.chaos import suite as chaos
from bench.faults import soak
from bench.faults import suite as faults
from bench.network import setup as network
from bench.scale import suite as scale
from bench.tenants import suite as tenants
from tools.dev import pins
from tools.dev.bazel import Bazel
from tools.dev.process import DevError

# Each builds what it needs, measures, and prints its own report.
SUITES: dict[str, Callable[[Bazel], None]] = {
    "actors": frameworks.suite("bench.actors.suite", ray=pins.RAY, monarch=pins.MONARCH),
    "calls": calls.run,
    "chaos": chaos.run,
    "diagnosis": frameworks.suite("bench.diagnosis.suite"),
    "faults": faults.run,
    "load": frameworks.suite("bench.load.suite"),
    "network": network.run,
    "python": frameworks.suite("bench.python.suite"),
    "recovery": frameworks.suite("bench.recovery.suite", torchft=pins.TORCHFT),
    "rings": frameworks.suite("bench.rings.exchange"),
    "scale": scale.run,
    "snapshots": frameworks.suite("bench.snapshots.suite", ray=pins.RAY),
    "soak": soak.run,
    "store": frameworks.suite("bench.store.suite"),
    "tenants": tenants.run,
}


def run(bazel: Bazel, names: list[str]) -> None:
    for name in names:
        if name not in SUITES:
            raise DevError(f"no benchmark is named {name!r}; choose from {', '.join(SUITES)}")
    for name in names or SUITES:
        SUITES[name](bazel)
