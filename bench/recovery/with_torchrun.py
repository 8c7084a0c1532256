"""A plain DDP worker under torchrun, which starts all again after a failure."""

import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.recovery import training

# The only checkpoint is of this step, and the steps that a restart repeats are not counted.
_SAVED_STEP = 2

model, optimizer = training.make()
checkpoint, first = Path(os.environ["EVENTS"]).with_name("checkpoint"), 1
training.tell("ready")
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = _SAVED_STEP + 1
# The store outlasts a restart, and has the addresses of the group before it.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.init_process_group(
    "gloo",
    store=dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store),
    rank=int(os.environ["RANK"]),
    world_size=int(os.environ["WORLD_SIZE"]),
)
parallel = DistributedDataParallel(model)
training.tell("resumed", first - 1)
for step in itertools.count(first):
    training.step(parallel, optimizer)
    if step == _SAVED_STEP and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
    training.tell("step", step)
