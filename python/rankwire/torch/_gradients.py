"""Gradients that an aborted collective may have written, which no optimizer may apply."""

from __future__ import annotations

import gc

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

# Each with its version, which any write raises.
_undefined = WeakIdKeyDictionary()


def mark_undefined() -> None:
    """Marks every gradient that exists, since a collective's result is copied on in C++."""
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor) and each.requires_grad and each.is_leaf:
            gradient = each.grad
            if gradient is not None and not gradient.is_inference():
                _undefined[gradient] = gradient._version


def check(optimizer: torch.optim.Optimizer) -> None:
    if not _undefined:
        return
    for group in optimizer.param_groups:
        for gradient in (each.grad for each in group["params"] if each.grad is not None):
            if gradient in _undefined and _undefined[gradient] == gradient._version:
                raise dist.DistBackendError(
                    "a gradient may come from an NCCL collective that was never confirmed, so it "
                    "is undefined: call zero_grad(), and repeat the step"
                )
