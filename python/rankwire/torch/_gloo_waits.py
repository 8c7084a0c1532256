"""Ends the waits that Gloo leaves hanging when it closes a connection.

Gloo wakes nobody who waits for a message that is half transferred, or for one from any rank, and
nothing but its timeout frees that thread. ``reconfigure`` keeps the same threads. So no thread of
the program's is left to wait inside Gloo: it waits here, for a short time at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwire.torch import _generation, _patching

# In seconds: one wait inside Gloo, and the time that an operation gets to fail by itself.
_SLICE = 0.1
_GRACE = 0.1

_POINT_TO_POINT = ("SEND", "RECV")
# These modules call C++ that issues a collective and waits for it, out of our sight.
_WAIT_IN_CPP = ("torch.nn.parallel.distributed", "torch.distributed.utils", "torch._ops")


class Operations:
    """Those of one group, on the types of device for which it uses Gloo."""

    def __init__(self, generation: _generation.Generation, devices: set[str]) -> None:
        self._generation = generation
        self._devices = devices
        self._running: set[dist.Work] = set()
        self._given_up = False
        self.has_failed = False
        self._gates: set[torch.futures.Future[None]] = set()
        self._backward = -1
        self._of_backward: list[dist.Work] = []

    def _forget_completed(self) -> None:
        self._running.difference_update(
            [each for each in list(self._running) if each.is_completed()]
        )

    def after_issue(self, issued: Any) -> None:
        work, device = issued.work, getattr(_newest, "device", None)
        # The group may have NCCL too, which aborts when a wait's timeout passes.
        if work is None or device not in self._devices:
            return
        # While Python holds this object, PyTorch hands the same one to the operation's caller.
        _newest.work = work
        completes_alone = _completes_alone(issued)
        _owners[work] = _Owner(self, completes_alone, device == "cpu")
        if completes_alone:
            self._forget_completed()
            self._running.add(work)
        backward, caller = torch._C._current_graph_task_id(), sys._getframe().f_back
        is_pair = issued.name.name in _POINT_TO_POINT
        if not is_pair and caller is not None and caller.f_globals.get("__name__") in _WAIT_IN_CPP:
            work.wait()
        elif completes_alone and backward != -1 and issued.async_op:
            # This comes before the callback in which DistributedDataParallel waits.
            if backward != self._backward:
                self._backward, self._of_backward = backward, []
                queue = torch.autograd.Variable._execution_engine.queue_callback
                queue(functools.partial(_wait_for_all, self._of_backward))
            self._of_backward.append(work)

    def _check(self) -> None:
        if self._given_up:
            self._generation.check_members("waiting for Gloo")
            raise dist.DistBackendError("this Gloo group has been aborted")

    def wait(self, wait: Callable[..., bool], work: dist.Work, timeout: timedelta) -> bool:
        deadline = time.monotonic() + (timeout.total_seconds() or float("inf"))
        while not work.is_completed():
            self._check()
            if (left := deadline - time.monotonic()) <= _SLICE:
                return wait(work, timedelta(seconds=max(left, 0.001)))
            with contextlib.suppress(RuntimeError):  # The time has passed, or it has failed.
                wait(work, timedelta(seconds=_SLICE))
        self._running.discard(work)
        return wait(work)

    def wait_in_thread(
        self, wait: Callable[..., bool], work: dist.Work, timeout: timedelta
    ) -> bool:
        """Such a wait ignores its timeout, or closes the connections when that passes."""
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def wait_as_caller() -> bool:
            on_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
            try:
                with torch.inference_mode(inference), torch.set_grad_enabled(grad), on_stream:
                    return wait(work, timeout)
            finally:
                self._running.discard(work)

        self._running.add(work)
        return self._generation.run_in_thread(wait_as_caller, "waiting for Gloo")

    def future(self, inner: Any) -> Any:
        """Returns a future that completes as `inner` does, or fails when the group is given up."""
        gate: torch.futures.Future[None] = torch.futures.Future()
        self._gates.add(gate)
        inner.add_done_callback(lambda _: self._open(gate))
        if self._given_up:
            self._open(gate)

        def outcome(_: object) -> Any:
            if not inner.done():
                self._check()
            return inner.value()

        return gate.then(outcome)

    def _open(self, gate: torch.futures.Future[None]) -> None:
        try:
            self._gates.remove(gate)
        except KeyError:
            return
        gate.set_result(None)

    def give_up(self, group: dist.ProcessGroup) -> None:
        """The group's connections have been closed."""
        deadline = time.monotonic() + _GRACE
        while self._running and time.monotonic() < deadline:
            time.sleep(0.001)
            self._forget_completed()
        if self._running and not self._given_up:
            # Its destructor would wait for the stuck thread, at the latest when Python exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        self._running.clear()
        self._given_up = True
        for gate in list(self._gates):
            self._open(gate)


class _Owner(NamedTuple):
    operations: Operations
    completes_alone: bool
    on_host: bool


_newest = threading.local()
_owners: weakref.WeakKeyDictionary[dist.Work, _Owner] = weakref.WeakKeyDictionary()
_has_future: dict[object, bool] = {}


def note_device(issuing: Any) -> None:
    """Only the hook before an operation is told of it."""
    tensors = issuing.input_tensors or issuing.output_tensors
    device = tensors[0].device if tensors else getattr(issuing, "device", None)
    _newest.device = "cpu" if device is None else device.type


def _completes_alone(issued: Any) -> bool:
    """The others, such as a send or a reduce-scatter, do a part of their work in their `wait`."""
    if issued.name not in _has_future:
        try:
            issued.work.get_future()
            _has_future[issued.name] = issued.name.name not in _POINT_TO_POINT
        except RuntimeError:
            _has_future[issued.name] = False
    return _has_future[issued.name]


def _wait_for_all(works: list[dist.Work]) -> None:
    while works:
        works.pop().wait()


def _wait(
    wait: Callable[..., bool], work: dist.Work, timeout: timedelta | float = timedelta(0)
) -> bool:
    if (owner := _owners.get(work)) is None:
        return wait(work, timeout)
    _newest.work = None
    operations, completes_alone, _ = owner
    timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    try:
        return (operations.wait if completes_alone else operations.wait_in_thread)(
            wait, work, timeout
        )
    except RuntimeError:
        operations.has_failed = True
        raise


def _get_future(get: Callable[..., Any], work: dist.Work) -> Any:
    """A GPU's future also orders its streams, which one of ours would not."""
    owner = _owners.get(work)
    if owner is None or not (owner.completes_alone and owner.on_host):
        return get(work)
    return owner.operations.future(get(work))


@functools.cache
def install() -> None:
    _patching.exempt_from_compile(_wait_for_all)
    _patching.wrap(dist.Work, "wait", _wait)
    _patching.wrap(dist.Work, "get_future", _get_future)
