"""Calls between two workers, beside a bare gRPC core echo with the same TLS."""

from __future__ import annotations

import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.processes import finish, free_address
from bench.report import Figures, Metric, Samples, in_turns, machine, print_table
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, isolated_environment

ROUNDS = 5
IDLE_ROUNDS = 3

# As in Rankwire, the threads that poll the completion queues do the I/O themselves.
OWN_POLLING = {"GRPC_EXPERIMENTS": "-event_engine_client,-event_engine_listener"}

P50 = Metric("p50", "64 B round trip, p50 (µs)", 1e6)
P99 = Metric("p99", "64 B round trip, p99 (µs)", 1e6)
RATE_64 = Metric("rate_64", "calls a second, 64 in flight")
RATE_256 = Metric("rate_256", "calls a second, 256 in flight")
ECHO_1 = Metric("echo_1mib", "1 MiB echo (ms)", 1e3, decimals=2)
ECHO_64 = Metric("echo_64mib", "64 MiB echo (ms)", 1e3)
IDLE_MEMORY = Metric("idle_memory", "idle worker, resident (MiB)", 2**-20, decimals=1)
IDLE_CPU = Metric("idle_cpu", "idle worker, CPU (% of a core)", 100, decimals=2)


@dataclass(frozen=True)
class _Contenders:
    programs: Path
    env: dict[str, str]

    @contextmanager
    def _start(self, env: dict[str, str], name: str, *args: str) -> Iterator[subprocess.Popen[str]]:
        command = [str(self.programs / name), *args]
        with subprocess.Popen(
            command, env=self.env | env, stdout=subprocess.PIPE, text=True
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    def _job(self, mode0: str, mode1: str) -> tuple[Figures, Figures]:
        job = {"RANKWIRE_MASTER": free_address(), "RANKWIRE_WORLD_SIZE": "2"}
        with (
            self._start(job | {"RANKWIRE_RANK": "0"}, "rankwire_echo", mode0, "worker1") as first,
            self._start(job | {"RANKWIRE_RANK": "1"}, "rankwire_echo", mode1, "worker0") as second,
        ):
            return finish(first), finish(second)

    def rankwire(self) -> Figures:
        return self._job("call", "serve")[0]

    def idle(self) -> Figures:
        """Returns the worse of the two workers' figures; rank 0 also hosts the coordinator."""
        first, second = self._job("idle", "idle")
        return {key: max(first[key], second[key]) for key in first}

    def bare(self, mode: str) -> Figures:
        with self._start(OWN_POLLING, "bare_server") as server:
            address = server.stdout.readline().strip() if server.stdout else ""
            if not address:
                raise DevError("bare_server did not start")
            with self._start(OWN_POLLING, "bare_client", mode, address) as client:
                return finish(client)


def _report(ours: Samples, unary: Samples, stream: Samples) -> None:
    def ratio(metric: Metric) -> float:
        return metric.median(ours) / metric.median(unary)

    print_table(
        ("median (range) of the rounds", "Rankwire", "bare unary", "bare stream", "÷ unary"),
        [
            (
                metric.title,
                *(metric.cell(samples) for samples in (ours, unary, stream)),
                f"{ratio(metric):.2f}" if metric.key in unary else "",
            )
            for metric in (P50, P99, RATE_64, RATE_256, ECHO_1, ECHO_64, IDLE_MEMORY, IDLE_CPU)
        ],
    )
    targets = (
        (P50, "below bare unary", ratio(P50) < 1),
        (P99, "below bare unary", ratio(P99) < 1),
        (RATE_64, "at least 10 times bare unary", ratio(RATE_64) >= 10),
        (RATE_256, "at least 10 times bare unary", ratio(RATE_256) >= 10),
        (ECHO_64, "no longer than bare unary", ratio(ECHO_64) <= 1),
        (IDLE_MEMORY, "under 40", IDLE_MEMORY.median(ours) < 40),
        (IDLE_CPU, "under 1", IDLE_CPU.median(ours) < 1),
    )
    print_table(
        ("figure", "target", "result"),
        [(metric.title, target, "met" if met else "MISSED") for metric, target, met in targets],
    )


def run(bazel: Bazel) -> None:
    programs = bazel.build(["//bench/calls:all"]) / "bench/calls"
    print(f"Two processes on loopback, mutual TLS 1.3; {machine()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        settings = {"RANKWIRE_SECRET": secrets.token_hex(32), "RANKWIRE_TRANSPORT": "grpc"}
        contenders = _Contenders(programs, isolated_environment(Path(folder)) | settings)
        busy = in_turns(
            {
                "Rankwire": contenders.rankwire,
                "bare unary": lambda: contenders.bare("unary"),
                "bare stream": lambda: contenders.bare("stream"),
            },
            ROUNDS,
        )
        idle = in_turns({"idle": contenders.idle}, IDLE_ROUNDS)
    _report(busy["Rankwire"] | idle["idle"], busy["bare unary"], busy["bare stream"])
