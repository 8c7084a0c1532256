"""Calls from C, beside a bare gRPC core echo with the same TLS, bare sockets and memcpy."""

from __future__ import annotations

import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.processes import finish, free_address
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
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, isolated_environment

ROUNDS = 5

# As in Rankwire, the threads that poll the completion queues do the I/O themselves.
OWN_POLLING = {"GRPC_EXPERIMENTS": "-event_engine_client,-event_engine_listener"}

P50 = Metric("p50", "64 B round trip, p50 (µs)", 1e6, decimals=1)
P99 = Metric("p99", "64 B round trip, p99 (µs)", 1e6, decimals=1)
RATE_64 = Metric("rate_64", "calls a second, 64 in flight", rate=True)
RATE_256 = Metric("rate_256", "calls a second, 256 in flight", rate=True)
ECHO_1 = Metric("echo_1mib", "1 MiB echo (ms)", 1e3, decimals=2)
ECHO_64 = Metric("echo_64mib", "64 MiB echo (ms)", 1e3, decimals=1)
IDLE_MEMORY = Metric("idle_memory", "idle worker, resident (MiB)", 2**-20, decimals=1)
IDLE_CPU = Metric("idle_cpu", "idle worker, CPU (% of a core)", 100, decimals=2)
METRICS = (P50, P99, RATE_64, RATE_256, ECHO_1, ECHO_64, IDLE_MEMORY, IDLE_CPU)

BUSY = ("small", "pipelined", "echo1", "echo64")
IDLE = "idle"

SHM, TLS = "rankwire-shm", "rankwire-tls"
UNARY, STREAM, SPIN = "grpc-unary", "grpc-stream", "grpc-stream-spin"
TCP, OPENSSL, MEMCPY = "tcp", "openssl-socket", "memcpy"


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

    def _job(
        self, transport: str, mode0: str, mode1: str, rows: Sequence[str] = ()
    ) -> tuple[Figures, Figures]:
        job = {
            "RANKWIRE_MASTER": free_address(),
            "RANKWIRE_WORLD_SIZE": "2",
            "RANKWIRE_TRANSPORT": transport,
        }
        zero, one = job | {"RANKWIRE_RANK": "0"}, job | {"RANKWIRE_RANK": "1"}
        with (
            self._start(zero, "rankwire_echo", mode0, "worker1", *rows) as first,
            self._start(one, "rankwire_echo", mode1, "worker0") as second,
        ):
            return finish(first), finish(second)

    def rankwire(self, transport: str, rows: list[str]) -> Figures:
        busy = [row for row in rows if row != IDLE]
        figures = self._job(transport, "call", "serve", busy)[0] if busy else {}
        if IDLE in rows:
            # The worse of the two workers' figures; rank 0 also hosts the coordinator.
            first, second = self._job(transport, "idle", "idle")
            figures |= {key: max(first[key], second[key]) for key in first}
        return figures

    def bare(self, mode: str, rows: list[str]) -> Figures:
        with self._start(OWN_POLLING, "bare_server", mode) as server:
            address = server.stdout.readline().strip() if server.stdout else ""
            if not address:
                raise DevError("bare_server did not start")
            with self._start(OWN_POLLING, "bare_client", mode, address, *rows) as client:
                return finish(client)

    def floor(self, mode: str, rows: list[str]) -> Figures:
        with self._start({}, "floor", mode, *rows) as child:
            return finish(child)

    def chosen_runs(self) -> dict[str, Callable[[], Figures]]:
        # Each contender, and the rows that it has.
        runs: dict[str, tuple[Callable[[list[str]], Figures], Sequence[str]]] = {
            SHM: (partial(self.rankwire, "auto"), (*BUSY, IDLE)),
            TCP: (partial(self.floor, "tcp"), ("small", "echo1", "echo64")),
            MEMCPY: (partial(self.floor, "memcpy"), ("echo1", "echo64")),
            TLS: (partial(self.rankwire, "grpc"), (*BUSY, IDLE)),
            OPENSSL: (partial(self.floor, "tls"), ("small", "echo1", "echo64")),
            SPIN: (partial(self.bare, "spin"), ("small",)),
            STREAM: (partial(self.bare, "stream"), ("small",)),
            UNARY: (partial(self.bare, "unary"), BUSY),
        }
        rows, names = chosen((*BUSY, IDLE), runs)
        return {
            name: partial(measure, own)
            for name, (measure, has) in runs.items()
            if name in names and (own := [row for row in rows if row in has])
        }


def _print(report: Report) -> None:
    report.table(SAME_HOST, METRICS, (SHM, TCP, MEMCPY))
    report.table(NETWORK, METRICS, (TLS, OPENSSL, UNARY, STREAM, SPIN))
    report.ratio(SAME_HOST, P50, SHM, [TCP], "at most 1")
    report.ratio(SAME_HOST, ECHO_64, SHM, [MEMCPY], "at most 2")
    for metric, peer, target in (
        (P50, SPIN, "at most 1.2"),
        (P50, STREAM, "at most 1.2"),
        (P50, UNARY, "under 1"),
        (P99, UNARY, "under 1"),
        (RATE_64, UNARY, "at least 30"),
        (RATE_256, UNARY, "at least 30"),
        (ECHO_1, UNARY, None),
        (ECHO_64, UNARY, "at most 1"),
        (ECHO_1, OPENSSL, None),
        (ECHO_64, OPENSSL, None),
    ):
        report.ratio(NETWORK, metric, TLS, [peer], target)
    for path, ours in ((SAME_HOST, SHM), (NETWORK, TLS)):
        report.limit(path, IDLE_MEMORY, ours, "under 40")
        report.limit(path, IDLE_CPU, ours, "under 1")
    report.print_comparisons()


def run(bazel: Bazel) -> None:
    programs = bazel.build(["//bench/calls:all"]) / "bench/calls"
    print(f"Two C processes; gRPC is on loopback, with mutual TLS 1.3; {machine()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        env = isolated_environment(Path(folder)) | {"RANKWIRE_SECRET": secrets.token_hex(32)}
        results = interleaved(_Contenders(programs, env).chosen_runs(), round_count(ROUNDS))
    _print(Report(results))
