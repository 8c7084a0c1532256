"""How long NCCL's ids take to reach every rank, beside PyTorch's TCPStore.

It imports PyTorch once, and forks each job's ranks from itself.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

# Unbundled, the extension needs the toolchain's libstdc++, and PyTorch would load the system's.
import rankwire.nccl

# isort: split
from torch.distributed import TCPStore

from bench.processes import TIMEOUT, free_address
from bench.report import Figures, Metric, Samples, interleaved, machine, print_table, round_count
from tools.dev.process import DevError

RANKS = 16
RINGS = 8
ROUNDS = 7
# After a job's first. Each id leaves a thread and a socket in its root until the job ends.
EXCHANGES = 15
TARGET = 2

# Every ring has all the ranks. These are their roots.
LAYOUTS = {"one root": [0] * RINGS, f"{RINGS} roots": list(range(0, RANKS, RANKS // RINGS))}
COLD = Metric("cold", "cold", 1e3, decimals=1)
CONNECTED = Metric("connected", "once connected", 1e3, decimals=1)

# From the exchange's number, the ring and its root to the id.
Exchange = Callable[[int, int, int], bytes]
Contender = Callable[[int, str], AbstractContextManager[Exchange]]

# PyTorch has loaded it, so both contenders use this copy.
_nccl = ctypes.CDLL("libnccl.so.2")
_fork = multiprocessing.get_context("fork")
_start = _fork.RawValue(ctypes.c_double)


def _set_start() -> None:
    """Far enough ahead that every rank has left the barrier, and sleeps."""
    _start.value = time.monotonic() + 0.05


_barrier = _fork.Barrier(RANKS, _set_start, TIMEOUT)


def _new_id() -> bytes:
    made = ctypes.create_string_buffer(128)
    if status := _nccl.ncclGetUniqueId(made):
        raise DevError(f"ncclGetUniqueId failed with status {status}")
    return made.raw


@contextmanager
def _rankwire(rank: int, address: str) -> Iterator[Exchange]:
    rankwire.init(rank=rank, world_size=RANKS, master=address, timeout=TIMEOUT)
    yield lambda _, ring, root: rankwire.nccl.unique_ids(ring, root=root)[0]
    rankwire.shutdown()


@contextmanager
def _tcp_store(rank: int, address: str) -> Iterator[Exchange]:
    host, port = address.split(":")

    @cache
    def store() -> Any:
        if rank != 0:
            return TCPStore(host, int(port))
        # Left to itself, it would listen on every interface.
        listener = socket.create_server((host, int(port))).detach()
        return TCPStore(host, int(port), is_master=True, master_listen_fd=listener)

    def exchange(number: int, ring: int, root: int) -> bytes:
        key = f"{number}/{ring}"
        if rank != root:
            return bytes(store().get(key))
        made = _new_id()
        store().set(key, made)
        return made

    if rank == 0:
        store()
    yield exchange


def _rank(
    contender: Contender, roots: list[int], address: str, rank: int
) -> tuple[list[float], list[bytes]]:
    """Returns the seconds that each exchange took from the common start, and all the ids."""
    seconds, ids = [], []
    if rank in roots:
        _new_id()  # NCCL looks for its network on the first call.
    with contender(rank, address) as exchange:
        for number in range(1 + EXCHANGES):
            _barrier.wait()
            start = _start.value
            time.sleep(max(0, start - time.monotonic()))
            ids += [exchange(number, ring, root) for ring, root in enumerate(roots)]
            seconds.append(time.monotonic() - start)
        _barrier.wait()
    return seconds, ids


def _job(contender: Contender, roots: list[int]) -> Figures:
    with ProcessPoolExecutor(RANKS, _fork) as pool:
        results = list(pool.map(partial(_rank, contender, roots, free_address()), range(RANKS)))
    seconds, ids = zip(*results, strict=True)
    if any(each != ids[0] for each in ids) or len(set(ids[0])) != len(ids[0]):
        raise DevError("the ranks' ids differ, or one was given twice")
    cold, *connected = map(max, zip(*seconds, strict=True))
    return {COLD.key: cold, CONNECTED.key: statistics.median(connected)}


def _row(layout: str, metric: Metric, results: dict[str, Samples]) -> list[str]:
    ours, theirs = results["Rankwire"], results["TCPStore"]
    ratio = metric.median(ours) / metric.median(theirs)
    outcome = [f"at most {TARGET}", "met" if ratio <= TARGET else "MISSED"]
    figures = [metric.cell(ours), metric.cell(theirs), f"{ratio:.2f}"]
    return [f"{layout}, {metric.title}", *figures, *(outcome if metric is CONNECTED else ["", ""])]


def main() -> None:
    version = ctypes.c_int()
    _nccl.ncclGetVersion(ctypes.byref(version))
    print(f"{RANKS} ranks, {RINGS} rings, loopback, NCCL {version.value}; {machine()}", flush=True)
    contenders: dict[str, Contender] = {"Rankwire": _rankwire, "TCPStore": _tcp_store}
    rows = []
    for layout, roots in LAYOUTS.items():
        jobs = {name: partial(_job, contender, roots) for name, contender in contenders.items()}
        results = interleaved(jobs, round_count(ROUNDS))
        rows += [_row(layout, metric, results) for metric in (COLD, CONNECTED)]
    header = ("until the last rank has all", "Rankwire, ms", "TCPStore, ms", "ratio")
    print_table((*header, "target", "result"), rows)


if __name__ == "__main__":
    main()
