"""The rows in which each rank has a host of its own, behind a link of limited rate."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.chaos.network import Network
from bench.processes import TIMEOUT
from bench.report import Figures
from bench.snapshots import rank, weights
from bench.snapshots.job import Job, on_hosts
from tools.dev.process import DevError

# Seconds in which a fetch reaches the coordinator, and begins to wait there.
SETTLE = 0.2


@dataclass(frozen=True)
class Setting:
    fetchers: int
    megabits: float
    size: int


def _cpu_ticks() -> tuple[int, int]:
    """The whole machine's so far: busy, and in all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


def _check(job: Job, receivers: Sequence[int]) -> None:
    sums = job.run([0, *receivers], rank.checksums)
    weights.require_equal(sums[0], sums)


def send_version(
    job: Job,
    version: int,
    *,
    changed: int = weights.TENSORS,
    disturb: Callable[[], int] | None = None,
    in_place: bool = False,
    read: bool = False,
) -> Figures:
    """Publishes to fetchers that already wait, and checks what they get.

    `disturb` is called meanwhile, and returns a rank that is then neither timed nor checked.
    """
    fetchers = list(job.ranks[1:])
    job.run([0], rank.change, changed)
    job.start(fetchers, rank.fetch, version - 1, in_place, read)
    time.sleep(SETTLE)
    sent, (busy, ticks) = [host.bytes_sent() for host in job.hosts], _cpu_ticks()
    job.start([0], rank.publish)
    if disturb is not None:
        fetchers.remove(disturb())
    start, published = job.result(0)
    end = max(job.result(each) for each in fetchers)
    sent = [host.bytes_sent() - before for host, before in zip(job.hosts, sent, strict=True)]
    busy_after, ticks_after = _cpu_ticks()
    _check(job, fetchers)
    return {
        "time": end - start,
        "blocked": published - start,
        "cpu": (busy_after - busy) / max(ticks_after - ticks, 1),
        "publisher_bytes": sum(sent[:1]),
        "all_bytes": sum(sent),
    }


@contextmanager
def _job(setting: Setting) -> Iterator[tuple[Job, Network]]:
    with on_hosts(setting.fetchers + 1, setting.megabits) as (job, network):
        job.join(rank.join)
        job.run([0], rank.make_model, setting.size)
        yield job, network


def fan_out(setting: Setting) -> Figures:
    figures = {}
    with _job(setting) as (job, _):
        for version, name in enumerate(("first", "later"), 1):
            sent = send_version(job, version)
            figures[name] = sent["time"]
            figures[f"{name}_copies"] = sent["publisher_bytes"] / setting.size
            figures[f"{name}_cpu"] = sent["cpu"]
    return figures


def calls(setting: Setting) -> Figures:
    with _job(setting) as (job, _):
        took = job.run([0], rank.call, job.ranks[1:])[0]
        _check(job, job.ranks[1:])
    return {"later": took}


def gloo(setting: Setting) -> Figures:
    with on_hosts(setting.fetchers + 1, setting.megabits) as (job, _):
        job.join(rank.join_gloo)
        job.run(job.ranks, rank.make_model, setting.size, True)
        job.run([0], rank.change)
        times = job.run(job.ranks, rank.broadcast_with_gloo)
        _check(job, job.ranks[1:])
    return {"later": max(end for _, end in times.values()) - times[0][0]}


def one_tensor_changed(setting: Setting) -> Figures:
    """The most of three versions, since a fetcher's memory for each has held a different one."""
    with _job(setting) as (job, _):
        send_version(job, 1)
        sent = [send_version(job, version, changed=1) for version in (2, 3, 4)]
    return {
        "share": max(each["all_bytes"] for each in sent) / (setting.size * setting.fetchers),
        "time": max(each["time"] for each in sent),
    }


def _relay_at_halfway(job: Job, before: Sequence[int], size: int) -> int:
    """Waits until a fetcher has passed on half of the value, and returns its rank."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        for each in job.ranks[1:]:
            if job.hosts[each].bytes_sent() - before[each] >= size / 2:
                return each
        time.sleep(0.01)
    raise DevError("no fetcher relayed half of the value")


def relay_fault(setting: Setting, fault: str) -> Figures:
    """`fault` is "killed", "frozen" or "slow"."""
    # The first version is small, since it only opens the connections.
    with _job(replace(setting, size=setting.size // 16)) as (job, network):
        send_version(job, 1)
        job.run([0], rank.make_model, setting.size)
        undisturbed = send_version(job, 2)["time"]
        before = [host.bytes_sent() for host in job.hosts]

        def disturb() -> int:
            relay = _relay_at_halfway(job, before, setting.size)
            if fault == "slow":
                network.shape(job.hosts[relay], setting.megabits / 10)
            else:
                job.signal(relay, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            return relay

        sent = send_version(job, 3, disturb=disturb)
    return {"time": sent["time"], "extra": sent["time"] - undisturbed, "cpu": sent["cpu"]}
