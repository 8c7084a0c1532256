"""Whether a tenant that floods a shared coordinator harms another, or outgrows its quotas."""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from bench.faults.job import (
    HEARTBEAT_TIMEOUT,
    WORKERS,
    await_ready,
    running,
)
from bench.processes import TIMEOUT, finish, free_address
from bench.report import Figures, chosen, count_from_environment, machine, print_table
from tools.dev.bazel import Bazel
from tools.dev.process import DevError, isolated_environment, output, say

SECONDS = 10
SAMPLE_PAUSE = 0.2
KIB, MIB = 1 << 10, 1 << 20

QUIET = "no flood"
# By their names in floods.c.
FLOODS = {
    "small": "small requests, unread",
    "sets": "sets of 1 MiB",
    "keys": "60,000 keys a request",
    "waits": "endless waits and gathers",
    "gets": "gets of 1 MiB",
    "repeats": "one awaited key 60,000 times a request",
    "copies": "gets of 1 MiB, 60 times a request",
    "offline": "300 offline workers",
    "hellos": "ever new jobs",
    "status": "status of 4,000 workers",
}
# By their names in connection_flooder.py. They come from the victim's own address.
CONNECTION_FLOODS = {
    "silent": "silent connections",
    "calls": "connections with a call each",
    "handshakes": "handshakes",
}
TITLES = {QUIET: QUIET, **FLOODS, **CONNECTION_FLOODS}
NEWCOMERS = ("new job", "admin")

CONNECTIONS = 512
QUOTAS = {
    "store_bytes": 64 * MIB,
    "bytes_in_flight": 64 * MIB,
    "open_calls": 512,
    "jobs": 48,
    "waiting_requests": 4096,
}
# Its window, one message, and an allowance for a TLS connection of its own.
CALL_BYTES = (64 + 128 + 128) * KIB
# A job is removed when its tenant stays at twice its quota in flight. The coordinator would allow
# a burst of four times, which this leaves out.
BOUND = QUOTAS["store_bytes"] + 2 * QUOTAS["bytes_in_flight"] + QUOTAS["open_calls"] * CALL_BYTES


@dataclass
class Outcome:
    idle: int
    peak: int = 0
    lost: set[int] = field(default_factory=set)
    ages: list[float] = field(default_factory=list)
    barrier: Figures = field(default_factory=dict)
    flooder: Figures = field(default_factory=dict)
    limited: int = 0
    # For each of NEWCOMERS, the seconds that each run took; None if it failed.
    newcomers: dict[str, list[float | None]] = field(default_factory=dict)


def _memory(pid: int, key: str) -> int:
    found = re.search(rf"{key}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    if found is None:
        raise DevError("the coordinator has ended")
    return int(found[1]) * KIB


class Cluster:
    """An authority, from which each trial gets a new coordinator and a new victim."""

    def __init__(self, binaries: Path, folder: Path) -> None:
        self.binaries, self.folder = binaries, folder
        self.command = str(binaries / "cli/rankwire")
        self.env = isolated_environment(folder) | {"RANKWIRE_LOG": "error"}
        self.address = self.metrics = ""
        output([self.command, "certs", "init", folder / "ca"], self.env)
        for name, identity in {
            "coordinator": ["--role", "coordinator", "--host", "127.0.0.1"],
            "victim": ["--role", "worker", "--tenant", "victim", "--job", "train"],
            "newcomer": ["--role", "worker", "--tenant", "victim", "--job", "new"],
            "admin": ["--role", "admin"],
            "flooder": ["--role", "worker", "--tenant", "flooder"],
        }.items():
            issue = [self.command, "certs", "issue", "--ca", str(folder / "ca"), *identity]
            output([*issue, "--out", folder / name], self.env)
        lines = (f"{name} = {limit}\n" for name, limit in QUOTAS.items())
        (folder / "quotas.ini").write_text(
            f"connections = {CONNECTIONS}\n[tenant flooder]\n" + "".join(lines)
        )

    def start_coordinator(self, stack: ExitStack) -> int:
        self.address, self.metrics = free_address(), free_address()
        flags = ["--listen", self.address, "--config", str(self.folder / "quotas.ini")]
        flags += ["--metrics", self.metrics]
        env = self.env | {"RANKWIRE_CERTS": str(self.folder / "coordinator")}
        return stack.enter_context(running([self.command, "coordinator", *flags], env)).pid

    def victim_environment(self) -> dict[str, str]:
        certs = str(self.folder / "victim")
        return self.env | {"RANKWIRE_COORDINATOR": self.address, "RANKWIRE_CERTS": certs}

    def start_victim(self, stack: ExitStack) -> list[subprocess.Popen[str]]:
        env = self.victim_environment() | {"RANKWIRE_WORLD_SIZE": str(WORKERS)}
        program = [str(self.binaries / "bench/tenants/victim")]
        workers = [
            stack.enter_context(running(program, env | {"RANKWIRE_RANK": str(rank)}))
            for rank in range(WORKERS)
        ]
        for worker in workers:
            await_ready(worker)
        return workers

    def start_flood(self, stack: ExitStack, kind: str, seconds: int) -> subprocess.Popen[str]:
        port = self.address.rpartition(":")[2]
        program = [str(self.binaries / "bench/tenants/flooder")]
        if kind in CONNECTION_FLOODS:
            program = [sys.executable, str(Path(__file__).with_name("connection_flooder.py"))]
        command = [*program, port, str(self.folder / "flooder"), kind, str(seconds)]
        return stack.enter_context(running(command, self.env))

    def sample(self, outcome: Outcome) -> None:
        status = output([self.command, "status", "--json"], self.victim_environment())
        rows = json.loads(status)["workers"]
        outcome.lost |= {row["rank"] for row in rows if row["state"] == "LOST"}
        outcome.ages += [row["heartbeat_age"] for row in rows if row["state"] == "RUNNING"]

    def run_newcomers(self, outcome: Outcome) -> None:
        """A whole job of one worker, and an admin's list of jobs."""
        job = [str(self.binaries / "bench/tenants/victim")], "newcomer"
        admin = [self.command, "status", "--list"], "admin"
        for name, (command, certs) in zip(NEWCOMERS, (job, admin), strict=True):
            env = self.victim_environment() | {"RANKWIRE_CERTS": str(self.folder / certs)}
            env |= {"RANKWIRE_RANK": "0", "RANKWIRE_WORLD_SIZE": "1"}
            start = time.monotonic()
            with running(command, env) as child:
                child.communicate(timeout=TIMEOUT)
            took = time.monotonic() - start if child.returncode == 0 else None
            outcome.newcomers.setdefault(name, []).append(took)

    def count_limited(self) -> int:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics", timeout=TIMEOUT) as page:
            counts = re.findall(rb"connections_limited_total{.*} (\d+)", page.read())
        return sum(map(int, counts))


def _trial(cluster: Cluster, kind: str, seconds: int) -> Outcome:
    say(f"{TITLES[kind]}, for {seconds} s")
    with ExitStack() as stack:
        coordinator = cluster.start_coordinator(stack)
        workers = cluster.start_victim(stack)
        outcome = Outcome(idle=_memory(coordinator, "VmRSS"))
        flooder = None if kind == QUIET else cluster.start_flood(stack, kind, seconds)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            cluster.sample(outcome)
            if kind not in FLOODS:
                cluster.run_newcomers(outcome)
            time.sleep(SAMPLE_PAUSE)
        outcome.flooder = finish(flooder) if flooder else {}
        # The job is still running here, so that it has to survive the flooder's exit too.
        cluster.sample(outcome)
        if not outcome.lost:
            outcome.barrier = finish(workers[0])
            if any(worker.wait(TIMEOUT) != 0 for worker in workers):
                raise DevError("a worker of the victim failed")
        outcome.peak = _memory(coordinator, "VmHWM")
        outcome.limited = cluster.count_limited()
    if kind in CONNECTION_FLOODS and not outcome.limited:
        raise DevError(f"the flood {kind!r} reached no limit: {outcome.flooder}")
    if kind in FLOODS and (not outcome.flooder["accepted"] or outcome.flooder["invalid"]):
        raise DevError(f"the flood {kind!r} was not what it should be: {outcome.flooder}")
    return outcome


def _victim_row(outcome: Outcome, quiet: Outcome) -> list[str]:
    row = [str(len(outcome.lost)), f"{max(outcome.ages):.2f}"]
    if not outcome.barrier or not quiet.barrier:
        return [*row, "", "", ""]
    median, longest = outcome.barrier["median"], outcome.barrier["longest"]
    ratio = median / quiet.barrier["median"]
    return [*row, f"{median * 1000:.2f}", f"{ratio:.1f}", f"{longest * 1000:.0f}"]


def _flooder_row(outcome: Outcome) -> list[str]:
    counts = (outcome.flooder.get(key, 0) for key in ("sent", "exhausted", "removals", "probes"))
    memory = (size / MIB for size in (outcome.peak, outcome.idle + BOUND))
    return [f"{number:,.0f}" for number in (*counts, *memory)]


def _newcomers_row(outcome: Outcome) -> list[str]:
    row = [f"{outcome.flooder.get('connections', 0):,.0f}", f"{outcome.limited:,}"]
    for runs in outcome.newcomers.values():
        times = [1000 * took for took in runs if took is not None]
        row.append(f"{len(times)} of {len(runs)}")
        row.append(f"{statistics.median(times):.0f}, {max(times):.0f}" if times else "")
    return row


def _report(outcomes: dict[str, Outcome]) -> None:
    rows = [(TITLES[kind], outcome) for kind, outcome in outcomes.items()]
    barrier = ("median barrier (ms)", "to no flood", "longest barrier (ms)")
    print_table(
        ("the victim, beside", "losses", "longest heartbeat age sampled (s)", *barrier),
        [(title, *_victim_row(outcome, outcomes[QUIET])) for title, outcome in rows],
    )
    memory = ("coordinator's peak (MiB)", "bound (MiB)")
    print_table(
        (
            "the flood",
            "requests sent",
            "RESOURCE_EXHAUSTED read",
            "jobs removed",
            "probes",
            *memory,
        ),
        [(title, *_flooder_row(outcome)) for title, outcome in rows],
    )
    served = [
        f"{name}: {what}" for name in NEWCOMERS for what in ("served", "median, longest (ms)")
    ]
    print_table(
        ("newcomers, beside", "connections made", "limited", *served),
        [(title, *_newcomers_row(outcome)) for title, outcome in rows if outcome.newcomers],
    )
    misses = {
        "every newcomer served": [
            title for title, got in rows if any(None in runs for runs in got.newcomers.values())
        ],
        "no false loss": [title for title, outcome in rows if outcome.lost],
        "memory within the bound": [title for title, got in rows if got.peak > got.idle + BOUND],
    }
    print()
    for target, missed in misses.items():
        print(f"{target}: {'MISSED with ' + '; '.join(missed) if missed else 'met'}")
    if any(misses.values()):
        raise DevError("a target was missed")


def run(bazel: Bazel) -> None:
    seconds = count_from_environment("RANKWIRE_BENCH_FLOOD_SECONDS", SECONDS)
    titles, _ = chosen(TITLES.values(), ())
    kinds = [kind for kind, title in TITLES.items() if kind == QUIET or title in titles]
    binaries = bazel.build(["//bench/tenants:all", "//cli:rankwire"])
    print(f"A victim of {WORKERS} workers, heartbeat timeout {HEARTBEAT_TIMEOUT} s; {machine()}")
    print("The flooder's quotas:", ", ".join(f"{name} {limit:,}" for name, limit in QUOTAS.items()))
    print(f"The coordinator holds {CONNECTIONS} connections")
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder:
        cluster = Cluster(binaries, Path(folder))
        _report({kind: _trial(cluster, kind, seconds) for kind in kinds})
