"""Wrapping parts of ``torch.distributed``, which has no hook for how a backend connects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def exempt_from_compile(function: Callable[..., Any]) -> None:
    """After a graph break, ``torch.compile`` compiles whatever Python is called, hooks included.

    Unlike ``torch.compiler.disable``, this adds no frame, and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if isinstance(function, functools.partial):
        function = function.func
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP  # It, and all that it calls.
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper` called instead, with the original first. Skips what this PyTorch lacks."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(original, *args, **keywords)

    exempt_from_compile(wrapped)
    setattr(owner, name, wrapped)
