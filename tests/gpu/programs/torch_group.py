"""Three workers train with PyTorch's NCCL backend, and lose rank 1 where the argument says."""

import os
import signal
import sys
import unittest

try:
    import torch
except ModuleNotFoundError:
    torch = None
if torch is None or not torch.cuda.is_available():
    print(f"skip: {sys.executable} has no PyTorch that can use this machine's GPUs")
    sys.exit(77)

import rankwire
import rankwire.torch

VICTIM = 1
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def start():
    rankwire.torch.init_process_group("nccl", device_id=DEVICE)


def train(model):
    model.zero_grad()
    model(torch.ones(4, device=DEVICE)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def total():
    ones = torch.ones(1 << 20, device=DEVICE)
    torch.distributed.all_reduce(ones)
    return ones.unique().tolist()


def lose_in(step):
    rankwire.barrier()
    if rankwire.me().rank == VICTIM:
        os.kill(os.getpid(), signal.SIGKILL)
    with unittest.TestCase().assertRaises(rankwire.WorkerLost) as lost:
        step()
    assert lost.exception.ranks == (VICTIM,)


torch.cuda.set_device(DEVICE)
rankwire.init()
if sys.argv[1] == "connecting":
    lose_in(start)
else:
    start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, device=DEVICE))
    # The first steps make NCCL's connections and DDP's buckets, so the next gets to its kernel.
    for _ in range(3):
        train(model)
    assert total() == [3]
    weight = model.module.weight.clone()
    lose_in(total if sys.argv[1] == "collective" else lambda: train(model))
    assert torch.equal(model.module.weight, weight)
rankwire.regroup()
start()
assert total() == [2]
torch.distributed.destroy_process_group()
rankwire.shutdown()
print("complete")
