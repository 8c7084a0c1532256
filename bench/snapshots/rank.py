"""What a rank of a job can be told to do. Instants are of the clock that all processes share."""

from __future__ import annotations

import time
from collections.abc import Iterable

# Unbundled, the extension needs the toolchain's libstdc++, and PyTorch would load the system's.
import rankwire

# isort: split
import torch

from bench.processes import TIMEOUT
from bench.snapshots import weights
from bench.snapshots.weights import Checksums, Weights

_NAME = "weights"

# This rank's value: the one that it sends, or the last that it has received.
model: Weights = {}


def join(rank: int, size: int, master: str) -> None:
    rankwire.init(None, rank, size, master=master, timeout=TIMEOUT)


def join_gloo(rank: int, size: int, master: str) -> None:
    torch.distributed.init_process_group("gloo", f"tcp://{master}", rank=rank, world_size=size)
    torch.distributed.broadcast(torch.zeros(1 << 18), 0)


def make_model(size: int, pytorch: bool = False, seed: int = 0) -> None:
    keep(weights.make(size, pytorch=pytorch, seed=seed))


def keep(value: Weights) -> None:
    model.clear()
    model.update(value)


def change(tensors: int = weights.TENSORS) -> None:
    weights.change(model, tensors)


def checksums() -> Checksums:
    return weights.checksums(model)


def publish() -> tuple[float, float]:
    """Returns when it began, and when it returned."""
    start = time.monotonic()
    rankwire.publish(_NAME, model)
    return start, time.monotonic()


def fetch(newer_than: int, in_place: bool = False, read: bool = False) -> float:
    """Returns when it had the value; with `read`, when it had also read every byte."""
    if in_place:
        rankwire.fetch(_NAME, newer_than=newer_than, into=model)
    else:
        keep(rankwire.fetch(_NAME, newer_than=newer_than)[1])
    if read:
        checksums()
    return time.monotonic()


def call(ranks: Iterable[int]) -> float:
    """Returns the seconds that calls with the model take, all at once, on open connections."""
    names = [f"worker{rank}" for rank in ranks]
    for name in names:
        rankwire.rpc_sync(name, keep, args=(weights.make(2 << 20),))
    start = time.monotonic()
    for future in [rankwire.rpc_async(name, keep, args=(model,), timeout=120) for name in names]:
        future.wait()
    return time.monotonic() - start


def broadcast_with_gloo() -> tuple[float, float]:
    """As one flat tensor, whose making is not timed. Returns when it began and ended."""
    flat = torch.cat(list(model.values()))
    torch.distributed.barrier()
    start = time.monotonic()
    torch.distributed.broadcast(flat, 0)
    end = time.monotonic()
    keep(dict(zip(model, flat.chunk(len(model)), strict=True)))
    return start, end
