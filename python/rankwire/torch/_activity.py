"""Counts the collectives of PyTorch's groups, and times the waits for them, for `rankwire status`.

It covers every group of a worker's process, whether Rankwire has started it or not.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwire import _native, _process_state
from rankwire.torch import _generation, _gloo_waits, _group_hooks, _patching

_POINT_TO_POINT = ("send", "recv")
_DDP = "torch.nn.parallel.distributed"
_ID_KEY = "rankwire/group_id"


class _Operation(NamedTuple):
    group: _Group
    sequence: int  # 0 for a send or a receive
    name: str
    peer: int
    issued_at: float

    def waiting(self, limit: float = 0.0) -> _native.Wait:
        """`limit` is the wait's own timeout in seconds, or 0."""
        group = self.group
        # The timeout of a send or a receive begins with the wait, which may come much later.
        start = self.issued_at if self.sequence and not limit else time.monotonic()
        deadline = start + (limit or group.timeout())
        # The main thread waits for a backward pass, which has a thread of its own on a GPU.
        in_backward = torch._C._current_graph_task_id() != -1
        return group.agent.wait_in_group(
            group.id, self.sequence, self.name, self.peer, deadline, in_backward
        )


@functools.cache
def _name_of(operation: Any) -> str:
    """The first words of the function's name, so that the variants of an operation match."""
    name: str = operation.name.lower()
    for joined, parted in (("allgather", "all_gather"), ("allreduce", "all_reduce")):
        name = name.replace(joined, parted)
    return name.replace("alltoall", "all_to_all").removesuffix("_base")


def _id_of(group: dist.ProcessGroup) -> int:
    """A job may hold several worlds of PyTorch's, whose groups have the same names."""
    store = c10d._world.pg_map[group][1]
    if (generation := _generation.of_store(store)) is not None:
        name = f"{generation.prefix}{generation.groups_started}/{group.group_name}".encode()
    else:
        name = store.compare_set(_ID_KEY, "", secrets.token_hex(8))
    ranks = repr(list(c10d._world.pg_group_ranks.get(group) or range(group.size()))).encode()
    return int.from_bytes(hashlib.sha256(name + ranks).digest()[:8]) or 1


class _Group:
    def __init__(self, group: dist.ProcessGroup, agent: _native.Agent) -> None:
        self.id = _id_of(group)
        self._rank = group.rank()
        self._entered = 0
        # In a group that Rankwire has started, `_gloo_waits` and `_nccl` wait in DDP's place.
        self._is_foreign = _generation.of_store(c10d._world.pg_map[group][1]) is None
        self._backward = -1
        self._of_backward: list[_Operation] = []
        backends = map(group._get_backend, group._device_types)
        options = (getattr(getattr(each, "wrapped_pg", each), "options", None) for each in backends)
        self._options: list[Any] = [each for each in options if hasattr(each, "_timeout")]
        self.report_to(agent)

    def report_to(self, agent: _native.Agent) -> None:
        self.agent = agent
        agent.enter_group(self.id, self._rank, self._entered, None)

    def timeout(self) -> float:
        """In seconds. A program can change it."""
        timeout: timedelta = self._options[0]._timeout if self._options else timedelta.max
        return timeout.total_seconds()

    def before_issue(self, issuing: Any) -> None:
        global _last  # noqa: PLW0603
        name = _name_of(issuing.name)
        if name in _POINT_TO_POINT:
            operation = _Operation(self, 0, name, issuing.root, time.monotonic())
        else:
            self._entered += 1
            self.agent.enter_group(self.id, self._rank, self._entered, name)
            operation = _Operation(self, self._entered, name, -1, time.monotonic())
        _last = _newest.operation = operation

    def after_issue(self, issued: Any) -> None:
        # While Python holds this object, PyTorch hands the same one to the operation's caller.
        _newest.work = work = issued.work
        if work is not None:
            _operations[work] = _newest.operation
            if self._is_foreign and _newest.operation.sequence:
                self._time_waits_in_cpp(work, sys._getframe().f_back)

    def _time_waits_in_cpp(self, work: dist.Work, caller: FrameType | None) -> None:
        """DistributedDataParallel waits for its buffers at once, and for gradients later."""
        if (backward := torch._C._current_graph_task_id()) != -1:
            if backward != self._backward:
                self._backward, self._of_backward = backward, []
                _queue_callback(functools.partial(_time_end_of_backward, self._of_backward))
            self._of_backward.append(_newest.operation)
        elif caller is not None and caller.f_globals.get("__name__") == _DDP:
            work.wait()

    def end(self, group: dist.ProcessGroup) -> None:
        del _groups[group]
        _newest.work = None
        self.agent.leave_group(self.id)


_groups: dict[dist.ProcessGroup, _Group] = {}
_operations: weakref.WeakKeyDictionary[dist.Work, _Operation] = weakref.WeakKeyDictionary()
# The operation that each thread has issued last, and the last of all.
_newest = threading.local()
_last: _Operation | None = None


def _queue_callback(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _time_end_of_backward(operations: list[_Operation]) -> None:
    """DDP waits in a later callback than this one, and one that is queued now runs after that."""
    wait = operations[-1]._replace(issued_at=operations[0].issued_at).waiting()
    _queue_callback(functools.partial(wait.__exit__, None, None, None))


def waiting_for_device() -> AbstractContextManager[object]:
    """For a wait on a GPU's stream, which has the last operation on it."""
    return contextlib.nullcontext() if _last is None else _last.waiting()


def _wait(wait: Callable[..., bool], work: dist.Work, *args: Any, **keywords: Any) -> bool:
    if (operation := _operations.get(work)) is None:
        return wait(work, *args, **keywords)
    _newest.work = None
    limit = args[0] if args else keywords.get("timeout")
    with operation.waiting(limit.total_seconds() if isinstance(limit, timedelta) else 0.0):
        return wait(work, *args, **keywords)


def _cover(group: dist.ProcessGroup) -> None:
    if (session := _process_state.peek()) is None or group.size() < 2:
        return
    if group in _groups:
        _groups[group].report_to(session.agent)
        return
    # A backend of somebody else's may lack what is asked of it here, and is then left out.
    with contextlib.suppress(RuntimeError):
        counted = _groups[group] = _Group(group, session.agent)
        _group_hooks.add(group, counted.after_issue, counted.end, counted.before_issue)


@functools.cache
def _install() -> None:
    _gloo_waits.install()  # Its wait must be the inner one, since it waits many times for one.
    _patching.wrap(dist.Work, "wait", _wait)
    _patching.exempt_from_compile(_time_end_of_backward)
    _group_hooks.on_new_group(_cover)


def install() -> None:
    """Covers the groups that there are, and those that are made from now on."""
    if _group_hooks.AVAILABLE:
        _install()
        for group in list(c10d._world.pg_map):
            _cover(group)
