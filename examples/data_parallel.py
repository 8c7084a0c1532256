"""Trains a classifier of handwritten digits. Kill any worker, and no step is lost.

pip install torch scikit-learn
rankwire run -n 3 --elastic --spares 1 -- python data_parallel.py
"""

import os
import sys

import torch
from sklearn.datasets import load_digits  # type: ignore[import-not-found]
from torch.nn.functional import cross_entropy

import rankwire.torch

STEPS, BATCH, REQUIRED_ACCURACY = 600, 32, 0.93

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0
x, y = images[~held_out], labels[~held_out]

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 10)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


@rankwire.torch.resilient("gloo")
def train(state: rankwire.torch.State) -> None:
    """After a loss this runs again, from the last commit."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(state.step, STEPS):
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(step))
        batch = order[rank::size][:BATCH]
        optimizer.zero_grad()
        loss = cross_entropy(parallel(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
        state.commit()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f} in process {os.getpid()}")


train(rankwire.torch.State(model=model, optimizer=optimizer, scheduler=scheduler))
rankwire.shutdown()
model.eval()
accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()
print(f"accuracy on {int(held_out.sum())} held-out images: {accuracy:.3f}")
torch.distributed.destroy_process_group()
if accuracy < REQUIRED_ACCURACY:
    sys.exit(f"the accuracy is below {REQUIRED_ACCURACY}")
