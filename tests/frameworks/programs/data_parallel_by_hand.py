"""Trains a classifier of handwritten digits. One worker is killed, and no step is lost.

pip install torch scikit-learn
rankwire run -n 3 --elastic -- python data_parallel_by_hand.py
"""

import os
import signal
import sys

import torch
from sklearn.datasets import load_digits  # type: ignore[import-not-found]
from torch.nn.functional import cross_entropy

import rankwire.torch

STEPS, FATAL_STEP, BATCH, REQUIRED_ACCURACY = 600, 250, 32, 0.93

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0
x, y = images[~held_out], labels[~held_out]


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def train() -> None:
    """Trains with the workers of this generation, from the furthest step that any has reached."""
    global model, step  # noqa: PLW0603
    rankwire.torch.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    step, weights = max(rankwire.all_gather((step, model.state_dict())), key=lambda each: each[0])
    model = make_model()  # The last one has the hooks of the last group.
    model.load_state_dict(weights)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    while step < STEPS:
        if step == FATAL_STEP and rank == 1 and rankwire.generation() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.manual_seed(step)
        batch = torch.randperm(len(y))[rank::size][:BATCH]
        optimizer.zero_grad()
        cross_entropy(parallel(x[batch]), y[batch]).backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % 100 == 0:
            loss = cross_entropy(model(x), y).item()
            print(f"generation {rankwire.generation()}, step {step}: loss {loss:.3f}")
    rankwire.barrier()


def worker_is_lost() -> bool:
    """Gloo's errors do not say. A barrier does, unless the others are still at work."""
    try:
        rankwire.barrier(timeout=30, name="after an error")
    except rankwire.Error as error:
        return isinstance(error, rankwire.WorkerLost)
    return False


torch.manual_seed(0)
torch.set_num_threads(1)
model, step = make_model(), 0
rankwire.init()  # In a replacement, it returns when the others regroup.
world_size = len(rankwire.workers())
while True:
    try:
        train()
        break
    except RuntimeError:
        if not worker_is_lost():
            raise
    print(f"a worker was lost at step {step}: regrouping")
    rankwire.regroup(min_workers=world_size)  # Leave that out to go on with fewer.

accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()
if rankwire.me().rank == 0:
    print(f"accuracy on {int(held_out.sum())} held-out images: {accuracy:.3f}")
rankwire.shutdown()
torch.distributed.destroy_process_group()
if accuracy < REQUIRED_ACCURACY:
    sys.exit(f"the accuracy is below {REQUIRED_ACCURACY}")
