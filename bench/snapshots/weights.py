"""The value that every contender sends: a dict of tensors, as NumPy's or as PyTorch's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy  # type: ignore[import-not-found]
import torch

from tools.dev.process import DevError

TENSORS = 100

Weights = dict[str, Any]
Checksums = dict[str, int]


def make(size: int, *, pytorch: bool = False, seed: int = 0) -> Weights:
    """About `size` bytes. No two tensors are alike."""
    random = numpy.random.default_rng(seed)
    count = size // TENSORS // 8 * 2
    arrays = {f"layer{i}.weight": random.random(count, "float32") for i in range(TENSORS)}
    return {key: torch.from_numpy(each) for key, each in arrays.items()} if pytorch else arrays


def change(weights: Weights, tensors: int = TENSORS) -> None:
    """Changes every element of the last `tensors`."""
    for tensor in list(weights.values())[-tensors:]:
        tensor += 1  # noqa: PLW2901


def copy_into(target: Weights, source: Weights) -> None:
    for key, tensor in source.items():
        target[key][...] = tensor


def checksums(weights: Weights) -> Checksums:
    """Reads every byte, at about the speed of memory."""
    return {key: int(numpy.asarray(each).view("uint64").sum()) for key, each in weights.items()}


def require_equal(sent: Checksums, received: Mapping[int, Checksums]) -> None:
    if wrong := [rank for rank, sums in received.items() if sums != sent]:
        raise DevError(f"ranks {wrong} do not have the value that was sent")
