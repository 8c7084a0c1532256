"""Wrapping parts of ``torch.distributed``, which has no hook for how a backend connects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper` called instead, with the original first. Skips what this PyTorch lacks."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(original, *args, **keywords)

    setattr(owner, name, wrapped)
