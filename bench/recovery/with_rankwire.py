"""A worker under `rankwire run --elastic --spares 1`."""

# Unbundled, the extension needs the toolchain's libstdc++, and PyTorch would load the system's.
import rankwire.torch

# isort: split
from torch.nn.parallel import DistributedDataParallel

from bench.recovery import training

model, optimizer = training.make()


@rankwire.torch.resilient("gloo")
def train(state: rankwire.torch.State) -> None:
    parallel = DistributedDataParallel(model)
    training.tell("resumed", state.step)
    while True:
        training.step(parallel, optimizer)
        state.commit()
        training.tell("step", state.step)


training.tell("ready")
train(rankwire.torch.State(model=model, optimizer=optimizer))
