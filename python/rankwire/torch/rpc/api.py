"""Stands in for ``torch.distributed.rpc.api``, with the private names that libraries use."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from rankwire.torch.rpc import _calls, _futures, _group
from rankwire.torch.rpc._calls import PyRRef, RRef, remote, rpc_async, rpc_sync
from rankwire.torch.rpc._gather import all_gather as _all_gather
from rankwire.torch.rpc._group import WorkerInfo, get_rpc_timeout, get_worker_info, shutdown
from rankwire.torch.rpc._group import is_initialized as _is_current_rpc_agent_set

__all__ = [
    "AllGatherStates",
    "PyRRef",
    "RRef",
    "WorkerInfo",
    "_all_gather",
    "_barrier",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_require_initialized",
    "_set_rpc_timeout",
    "_wait_all",
    "_wait_all_workers",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class AllGatherStates:
    """The state of one all-gather, for libraries that write their own."""

    gathered_objects: dict[str, Any] = field(default_factory=dict)
    proceed_signal: threading.Event = field(default_factory=threading.Event)


class _Agent:
    """What libraries ask of PyTorch's agent."""

    get_worker_info = staticmethod(get_worker_info)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return _group.current().infos()

    def _get_device_map(self, to: WorkerInfo) -> dict[Any, Any]:
        return {}


def _get_current_rpc_agent() -> _Agent:
    _group.current()
    return _Agent()


def _require_initialized(func: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        _group.current()
        return func(*args, **kwargs)

    return checked


def _set_rpc_timeout(seconds: float) -> None:
    _group.current().rpc_timeout = seconds


def _barrier(worker_names: Iterable[str]) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = 0) -> None:
    _all_gather(None, timeout=timeout)


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """Waits, at its end, for each `rpc_async` that this thread has started within it."""
    futures: list[_futures.Future] = []
    token = _calls.collected.set(futures)
    try:
        yield
    finally:
        _calls.collected.reset(token)
        for each in futures:
            each.wait()
