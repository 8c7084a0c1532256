"""Joins with no arguments, and reports where the launcher put it."""

import os
import sys

from reporting import report

import rankwire

if "--process-group" in sys.argv:
    import torch.distributed

    torch.distributed.init_process_group("gloo")

rankwire.init()
me, count = rankwire.me(), len(rankwire.workers())
neighbour = (me.rank + 1) % count
reached = rankwire.rpc_sync(neighbour, os.getpid) == rankwire.all_gather(os.getpid())[neighbour]
# The first argument names the variable in which the launcher gives the rank.
report(int(os.environ.get(sys.argv[1], "0")), [me.name, me.rank, count, me.ip, reached])
rankwire.shutdown()

if "--process-group" in sys.argv:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
