"""A worker that trains in lockstep until one rank has a fault. Its argument is a `Plan`."""

from __future__ import annotations

import ctypes
import itertools
import json
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import rankwire

SLOWDOWN = 1.5


class Plan(NamedTuple):
    fault: str  # One of FAULTS, or "none".
    backend: str  # "rankwire", "gloo" or "ddp".
    workers: int
    culprit: int
    step: int  # At which the fault begins.
    work: float  # The seconds of a step. Each varies by a tenth either way.
    computes: bool  # It works on the CPU, where the others sleep as if for a GPU.


def _deadlock() -> None:
    first, second, both_held = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(one: threading.Lock, other: threading.Lock) -> None:
        with one:
            both_held.wait()
            other.acquire()

    threading.Thread(target=take, args=(second, first), daemon=True).start()
    take(first, second)


_HANGS: dict[str, Callable[[], object]] = {
    "sleep": lambda: time.sleep(1000),
    "held GIL": lambda: ctypes.PyDLL(None).sleep(1000),
    "deadlock": _deadlock,
}
FAULTS = (*_HANGS, "skipped collective", "slow")


def _collective(backend: str) -> Callable[[], object]:
    if backend == "rankwire":
        rankwire.init()
        return rankwire.barrier
    import torch

    from rankwire.torch import init_process_group

    init_process_group("gloo")
    if backend == "gloo":
        return lambda: torch.distributed.all_reduce(torch.ones(1000))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    return lambda: model(torch.ones(4, 64)).sum().backward()


def _work(seconds: float, computes: bool) -> None:
    end = time.thread_time() + seconds
    while computes and time.thread_time() < end:
        pass
    time.sleep(0 if computes else seconds)


def main(plan: Plan) -> None:
    collective = _collective(plan.backend)
    rank = rankwire.me().rank
    jitter = random.Random(rank)
    for step in itertools.count(1):
        faulty = rank == plan.culprit and plan.fault != "none" and step >= plan.step
        if faulty and step == plan.step:
            print("fault", time.monotonic(), flush=True)
            _HANGS.get(plan.fault, lambda: None)()
        slowdown = SLOWDOWN if faulty and plan.fault == "slow" else 1
        _work(plan.work * slowdown * jitter.uniform(0.9, 1.1), plan.computes)
        if not (faulty and step == plan.step and plan.fault == "skipped collective"):
            collective()
        rankwire.progress(step)
        if step % 5 == 0 and plan.fault == "skipped collective":
            rankwire.barrier(name="epoch")


if __name__ == "__main__":
    main(Plan(*json.loads(sys.argv[1])))
