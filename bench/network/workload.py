"""What each rank does in those jobs of suite.py that no other suite has."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.load.workload import counting_array, keep, kept_is_whole
from bench.python.jobs import Place
from bench.python.workload import MIB, PEER, check
from bench.report import Figures

ONE_WAY = 256 * MIB
# Of ONE_WAY bytes each, while the threads are watched.
TRANSFERS = 4


def _send(rpc: Any, array: Any, times: int) -> None:
    """The receiver keeps the last, to be checked when the time has been taken."""
    for _ in range(times - 1):
        check(rpc.rpc_sync(PEER, len, args=(array,)) == len(array))
    rpc.rpc_sync(PEER, keep, args=(array,))


def _warm_array(rpc: Any) -> Any:
    """Returns an array that has been sent once, so connections are open and past slow start."""
    array = counting_array(ONE_WAY)
    check(rpc.rpc_sync(PEER, len, args=(array,)) == len(array))
    return array


def one_way(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    array = _warm_array(rpc)
    start = time.perf_counter()
    _send(rpc, array, 1)
    took = time.perf_counter() - start
    check(rpc.rpc_sync(PEER, kept_is_whole, args=(ONE_WAY,)))
    return {"one_way": ONE_WAY / took}


@dataclass(frozen=True)
class _Usage:
    """Seconds of CPU so far, in user space and in the kernel."""

    process: float
    # By thread id, with the thread's name.
    threads: dict[str, tuple[str, float]]


def _name_and_time(folder: Path) -> tuple[str, float]:
    head, _, tail = (folder / "stat").read_text().rpartition(")")
    utime, stime = tail.split()[11:13]
    return head.partition("(")[2], (int(utime) + int(stime)) / os.sysconf("SC_CLK_TCK")


def _usage() -> _Usage:
    threads = {}
    for folder in Path("/proc/self/task").iterdir():
        try:
            threads[folder.name] = _name_and_time(folder)
        except (FileNotFoundError, ProcessLookupError):
            continue  # It has just ended.
    return _Usage(_name_and_time(Path("/proc/self"))[1], threads)


def _spread(end: str, before: _Usage, after: _Usage) -> Figures:
    """The whole includes threads that ended meanwhile, which have no figure of their own."""
    by_name = defaultdict(list)
    for thread, (name, seconds) in after.threads.items():
        if used := seconds - before.threads.get(thread, (name, 0))[1]:
            by_name[name].append(used)
    whole = after.process - before.process
    figures = {f"{end}_cpu": whole, f"{end}_busiest": max(map(max, by_name.values())) / whole}
    for name, times in by_name.items():
        figures |= {f"{end}_cpu:{name}": sum(times), f"{end}_threads:{name}": len(times)}
    return figures


def threads(rpc: Any, place: Place) -> Figures:
    if place.rank != 0:
        return {}
    array = _warm_array(rpc)
    receiver, sender = rpc.rpc_sync(PEER, _usage), _usage()
    start = time.perf_counter()
    _send(rpc, array, TRANSFERS)
    figures = {"watched": time.perf_counter() - start} | _spread("sender", sender, _usage())
    figures |= _spread("receiver", receiver, rpc.rpc_sync(PEER, _usage))
    # Threads that only take turns also share the time, but never use more than one core.
    for end in ("sender", "receiver"):
        figures[f"{end}_cores"] = figures[f"{end}_cpu"] / figures["watched"]
    check(rpc.rpc_sync(PEER, kept_is_whole, args=(ONE_WAY,)))
    return figures
