"""Two workers time what the diagnosis adds to a call and to a step. Rank 0 prints the figures."""

from __future__ import annotations

import functools
import statistics
import threading
import time
from collections.abc import Callable

import rankwire

# isort: split
import torch
import torch.distributed as dist

from rankwire.torch import _activity, _group_hooks

_released = threading.Event()


def _nothing() -> None:
    pass


def _hold() -> None:
    _released.wait()


def _release() -> None:
    _released.set()


def _each(run: Callable[[], object], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        run()
    return (time.perf_counter() - start) / times


def _calls() -> None:
    """Recording cannot be turned off, so it is timed alone, and with a Python object around it."""
    call = functools.partial(rankwire.rpc_sync, 1, _nothing)
    pending = rankwire.rpc_async(1, _hold)
    print("call_added", statistics.median(_each(pending._waiting, 20_000) for _ in range(9)))
    rankwire.rpc_sync(1, _release)
    pending.wait()
    print("call", statistics.median(_each(call, 5_000) for _ in range(9)))


def _steps() -> tuple[float, float]:
    """The hooks are timed on the smallest collective, where they stand out from the noise."""
    plain = dist.new_group()
    _group_hooks._remove({plain})
    one = torch.ones(1)
    pairs = [
        [_each(functools.partial(dist.all_reduce, one, group=each), 50) for each in (None, plain)]
        for _ in range(60)
    ]
    added = statistics.median(counted - uncounted for counted, uncounted in pairs)
    counter = iter(range(1 << 30))
    added += _each(lambda: rankwire.progress(next(counter)), 10_000)
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    group = _activity._groups[dist.distributed_c10d._get_default_group()]

    def step() -> None:
        model(torch.ones(32, 512)).sum().backward()

    _each(step, 5)
    before, seconds = group._entered, _each(step, 100)
    return added * (group._entered - before) / 100, seconds


def main() -> None:
    rankwire.init()
    dist.init_process_group("gloo")
    leads = rankwire.me().rank == 0
    if leads:
        _calls()
    rankwire.barrier()
    added, step = _steps()
    if leads:
        print(f"step_added {added}\nstep {step}")
    dist.destroy_process_group()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
