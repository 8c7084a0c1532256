"""A PyTorch program whose only sign of Rankwire is its init_method. Without a launcher it forks."""

import importlib.metadata
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from reporting import report

if not any(
    "rankwire" in each.value for each in importlib.metadata.entry_points(group="torch.backends")
):
    import rankwire.torch  # noqa: F401  A build that is not installed has no entry point.


def main(**place):
    sums = []
    for _ in range(2):
        dist.init_process_group("gloo", **place)
        rank = dist.get_rank()
        for group in (None, dist.new_group([0, 1])):
            total = torch.tensor([rank + 1])
            dist.all_reduce(total, group=group)
            sums.append(total.item())
        dist.barrier()
        dist.destroy_process_group()
    sys.modules["rankwire"].barrier()
    if rank == 0:  # The other has exited by itself, and must not be lost.
        while (state := sys.modules["rankwire"].worker(1).state) == "RUNNING":
            os.sched_yield()
        assert state == "COMPLETED"
    report(rank, sums)


if "RANK" in os.environ:
    main(init_method="rankwire://")
else:
    place = {"init_method": "rankwire://127.0.0.1:7000", "world_size": 2}
    child = multiprocessing.get_context("fork").Process(target=main, kwargs={**place, "rank": 1})
    child.start()
    main(**place, rank=0)
    child.join()
    sys.exit(child.exitcode)
