"""Leaves Python with NCCL groups in every way, each in a process that finalizes its interpreter."""

import os
import sys

import torch
import torch.distributed as dist
import torch_nccl_double as double
from reporting import report

import rankwire
import rankwire.torch


def start():
    rankwire.torch.init_process_group("double")
    groups = [dist.group.WORLD, dist.new_group()]
    works = [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in groups]
    for each in works:
        each.wait()
    return groups, works


def exception():
    raise ValueError("the program's own")


def old_generation():
    rankwire.regroup()
    return start()


def destroyed_subgroup():
    dist.destroy_process_group(dist.new_group())


def no_shutdown():
    pass


WAYS = [
    *(rankwire.shutdown, rankwire.leave, no_shutdown, exception),
    *(old_generation, destroyed_subgroup, dist.destroy_process_group),
]

statuses = {}
for way in WAYS:
    if (child := os.fork()) == 0:  # Unlike multiprocessing's, it does not end in os._exit.
        torch.set_num_threads(1)
        double.install()
        kept = start(), way()
        sys.exit()
    statuses[way.__name__] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
report(0, statuses)
