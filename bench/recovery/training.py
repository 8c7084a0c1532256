"""The model and the step of every contender. Each worker appends its events to the file EVENTS."""

from __future__ import annotations

import os
import time
from typing import Any

import torch

_WIDTH = 1024
# A parameter and AdamW's two moments.
_STATE_BYTES = 12
# With no size, the model has as many tensors as a ResNet-50, and sleeps as for a GPU.
_SMALL_LAYERS, _SMALL_WIDTH, _SLEEP = 53, 64, 0.175

_STATE_SIZE = int(os.environ["STATE_SIZE"])


def tell(event: str, number: object = 0) -> None:
    with open(os.environ["EVENTS"], "a") as events:
        events.write(f"{event} {number} {os.getpid()} {time.monotonic()}\n")


def make() -> tuple[Any, Any]:
    """Returns the model and its optimizer."""
    torch.manual_seed(0)
    layers: list[Any] = []
    if _STATE_SIZE:
        count = round(_STATE_SIZE / _STATE_BYTES / _WIDTH**2)
        layers = [torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(count)]
    for _ in range(0 if _STATE_SIZE else _SMALL_LAYERS):
        layers += [
            torch.nn.Linear(_SMALL_WIDTH, _SMALL_WIDTH, bias=False),
            torch.nn.BatchNorm1d(_SMALL_WIDTH),
        ]
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def step(parallel: Any, optimizer: Any) -> None:
    optimizer.zero_grad()
    batch = torch.randn(8, _WIDTH if _STATE_SIZE else _SMALL_WIDTH)
    loss = parallel(batch).square().mean()
    if not _STATE_SIZE:
        time.sleep(_SLEEP)
    loss.backward()
    optimizer.step()
