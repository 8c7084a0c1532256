"""Workers that the diagnosis must not harm. `healthy.py SCENARIO`"""

import os
import sys
import time
from datetime import timedelta

import rankwire


def hang():
    while os.environ["RANKWIRE_RESTART_COUNT"] == "0":
        time.sleep(1)


def held_up():
    """One trainer waits for the other, which calls a rollout worker that hangs."""
    rankwire.init()
    if rankwire.me().group == "trainer":
        if rankwire.group().rank == 1:
            try:
                rankwire.rpc_sync("rollout0", hang)
            except rankwire.WorkerLost:
                time.sleep(1)
        rankwire.group().barrier()


def start_torch(own=True):
    global torch, dist  # noqa: PLW0603
    import torch
    import torch.distributed as dist

    from rankwire.torch import init_process_group

    rankwire.init()
    (init_process_group if own else dist.init_process_group)("gloo")


def early_receive():
    """It is posted more than a timeout before the wait for it."""
    start_torch()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    dist.barrier()
    if dist.get_rank() == 0:
        work = dist.irecv(torch.ones(1), 1)
        time.sleep(5)
        work.wait()
    else:
        time.sleep(7.5)
        dist.send(torch.ones(1), 0)


def compiled(own=True):
    start_torch(own)
    from torch._dynamo.convert_frame import input_codes

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

    @torch.compile(backend="eager")
    def step(batch):
        dist.all_reduce(batch, async_op=True).wait()
        model(batch).sum().backward()

    for _ in range(3):
        step(torch.ones(2))
    files = {code().co_filename for code in input_codes.seen if code() is not None}
    assert __file__ in files
    ours = [each for each in files if each.startswith(os.path.dirname(rankwire.__file__))]
    assert not ours, ours


def compiled_in_foreign_group():
    compiled(own=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
    rankwire.shutdown()
