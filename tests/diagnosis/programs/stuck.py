"""Workers that get stuck in one way after another. `stuck.py FOLDER SCENARIO...`

A worker that hangs goes on once FOLDER has a file named after the scenario.
"""

import asyncio
import concurrent.futures
import importlib
import itertools
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import rankwire

FOLDER = Path(sys.argv[1])
IS_REPLACEMENT = os.environ["RANKWIRE_RESTART_COUNT"] != "0"
RANK = int(os.environ["RANK"])
lock = threading.Lock()
steps = itertools.count(1)
scenario = None


def is_released(name=None):
    return (FOLDER / (name or scenario)).exists()


def hang(name=None):
    """A handler is told its scenario, since its own worker may still be in the last."""
    while not is_released(name) and not IS_REPLACEMENT:
        time.sleep(0.02)


def barrier():
    if RANK == 1:
        hang()
    rankwire.barrier(name="<b>\u202e")


def hang_for_futures():
    hang("call_by_futures")


def hang_for_await():
    hang("call_by_await")


def call():
    if RANK == 0:
        rankwire.rpc_sync(1, hang, args=(scenario,))


def call_by_futures():
    if RANK == 0:
        concurrent.futures.wait([rankwire.rpc_async(1, hang_for_futures)])


def call_by_await():
    async def wait():
        await rankwire.rpc_async(1, hang_for_await)

    if RANK == 0:
        asyncio.run(wait())


def call_at_shutdown():
    if RANK == 0:
        rankwire.rpc_async(1, hang, args=(scenario,))


def take_lock():
    while not is_released() and not lock.acquire(timeout=0.02):
        pass


def cycle():
    with lock:
        rankwire.barrier()
        if RANK < 2:
            rankwire.rpc_sync(1 - RANK, take_lock)


def store():
    if RANK == 1:
        hang()
        rankwire.store().set("key", "value")
    rankwire.store().get("key")


def fetch():
    if RANK == 1:
        hang()
        rankwire.publish("policy", 1)
    rankwire.fetch("policy")


def slow():
    for step in steps:
        time.sleep(0.06 if RANK == 1 else 0.02)
        rankwire.progress(step)
        if any(rankwire.all_gather(is_released())):
            return


def start_torch(timeout=600, own=True):
    global torch, dist  # noqa: PLW0603
    import torch
    import torch.distributed as dist

    # An installed package has an entry point, through which PyTorch imports this.
    if own or not any(Path(rankwire.__file__).parents[1].glob("rankwire-*.dist-info")):
        importlib.import_module("rankwire.torch")
    start = rankwire.torch.init_process_group if own else dist.init_process_group
    start("gloo", timeout=timedelta(seconds=timeout))


def all_reduce():
    start_torch()
    for step in range(3):
        if (RANK, step) == (1, 2):
            hang()
        dist.all_reduce(torch.ones(1))


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if RANK == 1:
        hang()
    loss.backward()


def pipeline():
    """Rank 0 waits in a subgroup for rank 2, which waits to receive from rank 1."""
    ends = dist.new_group([0, 2])
    if RANK == 1:
        hang()
        dist.send(torch.ones(1), 2)
        return
    if RANK == 2:
        dist.recv(torch.ones(1), 1)
    dist.barrier(ends)


def foreign_ddp():
    dist.destroy_process_group()
    start_torch(own=False)
    ddp()
    dist.destroy_process_group()


def slow_in_foreign_ddp(*more_layers):
    start_torch(own=False)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), *(make() for make in more_layers))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    for step in steps:
        time.sleep(0.06 if RANK == 1 else 0.02)
        model(torch.ones(2, 2)).sum().backward()
        rankwire.progress(step)
        if any(rankwire.all_gather(is_released())):
            break
    dist.destroy_process_group()


def slow_in_foreign_ddp_with_buffers():
    slow_in_foreign_ddp(lambda: torch.nn.BatchNorm1d(2))


def recovers(wait):
    """Rank 1 hangs for good. The others must hear of a loss, and go on with its successor."""
    if not IS_REPLACEMENT:
        rankwire.barrier()
        rankwire.progress(1)
        if RANK == 1:
            hang()
        try:
            wait()
        except (rankwire.Error, RuntimeError) as error:
            print("caught", type(error).__name__, error)
        rankwire.regroup(min_workers=3)


def barrier_times_out():
    recovers(lambda: rankwire.barrier(timeout=2))


def barrier_times_out_and_nobody_regroups():
    rankwire.barrier()
    rankwire.progress(1)
    if RANK != 1:
        try:
            rankwire.barrier(timeout=2)
        except rankwire.Timeout as error:
            print("caught Timeout", error)
    hang()


def call_times_out():
    recovers(lambda: rankwire.rpc_sync(1, hang, timeout=2))


def get_times_out():
    recovers(lambda: rankwire.store().get("never", timeout=3))


def barrier_has_no_timeout():
    recovers(rankwire.barrier)


def all_reduce_times_out():
    if not IS_REPLACEMENT:
        start_torch()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    recovers(lambda: dist.all_reduce(torch.ones(1)))


if __name__ == "__main__":
    rankwire.init()
    for scenario in sys.argv[2:]:
        globals()[scenario]()
        rankwire.barrier(name="next")
        print("ended", scenario)
    rankwire.shutdown()
