"""Stands in for ``torch.distributed.rpc.functions``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

__all__ = ["async_execution"]

P = ParamSpec("P")
T = TypeVar("T")

# PyTorch's own mark, so that a library which uses its decorator works too.
_MARK = "_wrapped_async_rpc_function"


def async_execution(fn: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that returns a ``torch.futures.Future``, whose result is then the reply.

    No thread is held until then. Put it below ``@staticmethod`` or ``@classmethod``.
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*args, **kwargs)

    setattr(marked, _MARK, fn)
    return marked
