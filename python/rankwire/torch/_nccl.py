"""Aborts NCCL's groups after a failure, and keeps any step from using an aborted result.

A collective returns before its kernel has run, and an abort lets the kernels of every member end on
undefined data. So results are confirmed, under a lease. A worker writes a key to the job's store
`ABORT_DELAY` before it aborts. Whatever finishes within that delay of a check that found no key
is therefore good. A worker that cannot reach the store asks every other worker instead.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwire import _native, _process_state
from rankwire._errors import Error
from rankwire._workers import WorkerInfo
from rankwire.torch import _activity, _generation, _gradients, _group_hooks, _patching

# All in seconds. The lease is shorter than the delay, since hosts' clocks differ in rate.
ABORT_DELAY = 0.5
_LEASE = 0.4
_MONITOR_PERIOD = 0.1
_MAX_PAUSE = 0.001

_BACKEND_NAMES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_INTACT_FUNCTION = "rankwire.nccl_intact"


def _backend_types() -> tuple[type, ...]:
    return tuple({getattr(c10d, name) for name in _BACKEND_NAMES if hasattr(c10d, name)})


def _backends_of(group: dist.ProcessGroup) -> list[Any]:
    backends = map(group._get_backend, group._device_types)
    unwrapped = (getattr(each, "wrapped_pg", each) for each in backends)
    return [each for each in unwrapped if isinstance(each, _backend_types())]


class Watchdog:
    """Replaces PyTorch's watchdog for one default group and its subgroups. Safe from any thread."""

    def __init__(self, generation: _generation.Generation, abort: Callable[[], None]) -> None:
        self.generation = generation
        self.has_groups = False
        self._abort = abort
        self._key = f"{generation.prefix}start{generation.groups_started}/aborting"
        self._failure: str | None = None
        self._intact_at = -math.inf
        self._backward = -1
        self._aborting = False
        self._unconfirmed = False
        self._not_waited_for: weakref.WeakSet[dist.Work] = weakref.WeakSet()

    def announce_abort(self) -> None:
        self._aborting = True
        if self.has_groups and self.generation.is_current():
            with contextlib.suppress(Error):
                self.generation.store.set(self._key, "")

    def intact_key(self) -> bytes:
        """Returns our key unless we are aborting, for a worker that cannot reach the store."""
        return b"" if self._aborting or not self.generation.is_current() else self._key.encode()

    def start_monitor(self) -> None:
        if not self.has_groups:
            self.has_groups = True
            # No daemon: an interpreter that exits while a thread is inside PyTorch crashes.
            threading.Thread(target=self._monitor, name="rankwire-nccl", daemon=False).start()

    def _is_active(self) -> bool:
        return self is _latest and self.has_groups and self.generation.is_current()

    def _look_for_errors(self) -> bool:
        """Returns whether any of the groups is left."""
        left = False
        for group, (_, store) in c10d._world.pg_map.copy().items():
            if _watchdog_of(store) is self:
                left = True
                with contextlib.suppress(RuntimeError):  # Another thread is destroying it.
                    for error in {each.get_error().name for each in _backends_of(group)}:
                        if error != "SUCCESS":
                            self._failure = (
                                f'NCCL has failed with {error} in group "{group.group_name}"'
                            )
        return left

    def _monitor(self) -> None:
        """PyTorch's watchdog still detects timeouts and NCCL's errors, but only records them.

        A kernel may be stuck after a regroup or a shutdown too, so this lasts as the groups do.
        """
        while self._failure is None and threading.main_thread().is_alive():
            active = self._is_active()
            if not active:
                self.give_up()
            if not (self._look_for_errors() or active):
                return
            time.sleep(_MONITOR_PERIOD)
        if self._failure is not None:
            self.announce_abort()
            time.sleep(ABORT_DELAY)
            if self is _latest:
                self._abort()

    def _is_another_aborting(self) -> bool:
        try:
            return self.generation.store.check(self._key)
        except Error:
            # The coordinator may be alive for the others, who abort once it has lost this worker.
            agent = self.generation.agent
            calls = [
                agent.start_call(
                    each.name, _INTACT_FUNCTION, [b""], None, None, None, False, True, True
                )
                for each in (WorkerInfo(*row) for row in agent.workers())
                if each.rank != self.generation.rank and each.state != "COMPLETED"
            ]
            return any(bytes(each.result()) != self._key.encode() for each in calls)

    def _check(self) -> None:
        self.generation.check_members("waiting for NCCL")
        if self._failure is None and (now := time.monotonic()) - self._intact_at > _LEASE:
            if self._is_another_aborting():
                self._failure = "another worker is aborting its NCCL groups"
                self.generation.look_for_losses()
                self.generation.check_members("waiting for NCCL")
            else:
                self._intact_at = now
        if self._failure is not None:
            raise dist.DistBackendError(
                f"{self._failure}, so their results are undefined: call rankwire.regroup(), and "
                "start a new group"
            )
        self._check_current()

    def _check_current(self) -> None:
        if _process_state.peek() is not self.generation.session:
            raise dist.DistBackendError(
                "Rankwire has stopped, so this NCCL group's results cannot be confirmed: wait for "
                "the last collective before rankwire.shutdown() or leave()"
            )
        if not self._is_active():
            raise dist.DistBackendError(
                "the job has regrouped or started another group, so this NCCL group's results "
                "cannot be confirmed: call rankwire.torch.init_process_group() after a regroup, "
                "and repeat the step"
            )

    def give_up(self) -> None:
        """Marks all gradients as undefined if some collective can no longer be confirmed."""
        with _giving_up:
            if self._unconfirmed or self._not_waited_for:
                _gradients.mark_undefined()
                self._unconfirmed = False
                self._not_waited_for.clear()

    def confirm(self) -> None:
        """Waits for the current stream, and raises unless the collectives on it were good."""
        if not self._is_active():
            self.give_up()
            return
        if not (torch.cuda.is_initialized() and (dist.is_initialized() or self._unconfirmed)):
            return
        bound = dist.group.WORLD.bound_device_id if dist.is_initialized() else None
        with torch.cuda.device(bound or torch.cuda.current_device()):
            if torch.cuda.is_current_stream_capturing():
                return
            event = torch.cuda.current_stream().record_event()
        start = time.monotonic()
        try:
            with _activity.waiting_for_device():
                while not event.query():
                    self._check()
                    time.sleep(min((time.monotonic() - start) / 8, _MAX_PAUSE))
            self._check()
        except RuntimeError:
            self.give_up()
            raise
        self._unconfirmed = False

    def track_work(self, work: dist.Work | None) -> None:
        # While Python holds this object, PyTorch hands the same one to the collective's caller.
        _newest[threading.get_ident()] = work
        if work is not None:
            _owners[work] = self
            self._not_waited_for.add(work)

    def after_wait(self, work: dist.Work) -> None:
        if not self._is_active():
            self.give_up()
            self._check_current()
        if work in self._not_waited_for:
            self._unconfirmed = True
            self._not_waited_for.discard(work)
        if _confirm_collective():
            _owners.pop(work, None)

    def after_collective(self, issued: Any) -> None:
        self._check_current()
        self._unconfirmed = True
        backward = torch._C._current_graph_task_id()
        self.track_work(issued.work if issued.async_op else None)
        if not issued.async_op:
            _confirm_collective()
        elif backward not in (-1, self._backward):
            # Twice, to come after the callback in which DistributedDataParallel waits.
            self._backward = backward
            queue = torch.autograd.Variable._execution_engine.queue_callback
            after = functools.partial(self._after_backward, threading.get_ident())
            queue(functools.partial(queue, after))

    def _after_backward(self, thread: int) -> None:
        _newest.pop(thread, None)
        self.confirm()
        self._check_current()


_latest: Watchdog | None = None
_device: torch.device | None = None
_giving_up = threading.Lock()
# The operations that have not been confirmed, and each thread's last one.
_owners: weakref.WeakKeyDictionary[dist.Work, Watchdog] = weakref.WeakKeyDictionary()
_newest: dict[int, dist.Work | None] = {}
_hooked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def is_in_use() -> bool:
    return _latest is not None and _latest.has_groups


def confirm() -> None:
    _newest.pop(threading.get_ident(), None)
    if _latest is not None:
        _latest.confirm()


def _confirm_collective() -> bool:
    if blocking := os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "0":
        confirm()
    return blocking


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    confirm()
    _gradients.check(optimizer)


def _wait(wait: Callable[..., bool], work: dist.Work, *args: Any, **keywords: Any) -> bool:
    done = wait(work, *args, **keywords)
    if (owner := _owners.get(work)) is not None:
        owner.after_wait(work)
    else:
        _confirm_collective()
    return done


def _end_coalescing(end: Callable[..., Any], group: dist.ProcessGroup, *args: Any) -> Any:
    """Tracks the operation that `batch_isend_irecv` returns, for which no hook runs."""
    work = end(group, *args)
    if group in _hooked and _latest is not None and _latest._is_active():
        _latest.track_work(work)
    return work


def _watchdog_of(store: dist.Store) -> Watchdog | None:
    ours = _latest is not None and _generation.of_store(store) is _latest.generation
    return _latest if ours else None


@contextlib.contextmanager
def _recording_errors_only() -> Iterator[None]:
    """Turns off PyTorch's error handling, which ends the process or aborts unannounced, for the
    backends that are made meanwhile. Other groups, and child processes, keep the user's setting."""
    before = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = "0"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_ERROR_HANDLING, None)
        else:
            os.environ[_ERROR_HANDLING] = before


def _connect(
    init: Callable[..., None], backend: Any, store: dist.Store, *args: Any, **keywords: Any
) -> None:
    watchdog = _watchdog_of(store)
    if watchdog is None:
        init(backend, store, *args, **keywords)
        return
    if (interface := watchdog.generation.session.agent.interface()[1]) is not None:
        os.environ["NCCL_SOCKET_IFNAME"] = interface
    _install_confirmation()
    watchdog.start_monitor()
    with _recording_errors_only():
        watchdog.generation.run_in_thread(
            lambda: init(backend, store, *args, **keywords), "connecting an NCCL group"
        )


def _derive(derive: Callable[..., Any], parent: Any, *args: Any, **keywords: Any) -> Any:
    """A group that is split or shrunk from another is constructed in C++."""
    ours = any(
        _watchdog_of(store) and parent in (group, *_backends_of(group))
        for group, (_, store) in c10d._world.pg_map.items()
    )
    with _recording_errors_only() if ours else contextlib.nullcontext():
        return derive(parent, *args, **keywords)


def _connect_eagerly(connect: Callable[..., None], *args: Any) -> None:
    if _latest is not None and _latest._is_active():
        _latest.generation.run_in_thread(lambda: connect(*args), "connecting an NCCL group")
    else:
        connect(*args)


def _split_source(find: Callable[..., Any], parent: dist.ProcessGroup, *args: Any) -> Any:
    """A split blocks inside its parent, which could then not be aborted."""
    return None if _watchdog_of(c10d._world.pg_map[parent][1]) else find(parent, *args)


def _choose_device(choose: Callable[[Any], Any], options: Any) -> Any:
    """With no LOCAL_RANK, PyTorch's choice follows the rank, which a regroup changes."""
    global _device  # noqa: PLW0603
    watchdog, group = _watchdog_of(options.store), options.process_group
    if watchdog is None:
        return choose(options)
    if group.bound_device_id is None:
        ordinal = watchdog.generation.session.cuda_device
        group.bound_device_id = _device if ordinal is None else torch.device("cuda", ordinal)
    _device = choose(options)
    return _device


def cover(group: dist.ProcessGroup) -> None:
    """`group` is new, and on our store."""
    watchdog = _watchdog_of(c10d._world.pg_map[group][1])
    if watchdog is not None and _backends_of(group) and _group_hooks.AVAILABLE:
        _group_hooks.add(group, watchdog.after_collective)
        _hooked.add(group)


def _at_exit() -> None:
    """Announces the abort that the destructor of a live group is about to make."""
    _newest.clear()
    if _latest is not None and _latest._is_active() and dist.is_initialized():
        _latest.announce_abort()
        time.sleep(ABORT_DELAY)


@functools.cache
def _install_confirmation() -> None:
    _patching.exempt_from_compile(Watchdog._after_backward)
    _patching.wrap(dist.Work, "wait", _wait)
    _patching.wrap(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
    _patching.wrap(dist.ProcessGroup, "split_group", _derive)
    _patching.wrap(torch._C._distributed_c10d.Backend, "shrink", _derive)
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
    atexit.register(_at_exit)


@functools.cache
def _install() -> None:
    for backend in _backend_types():
        _patching.wrap(backend, "__init__", _connect)
        _patching.wrap(backend, "eager_connect_single_device", _connect_eagerly)
    _patching.wrap(c10d, "_get_split_source", _split_source)
    _patching.wrap(c10d, "_nccl2_device", _choose_device)


def _serve_intact(call: _native.Call, _: bool) -> None:
    call.reply([b"" if _latest is None else _latest.intact_key()])


def watch(generation: _generation.Generation, abort: Callable[[], None]) -> Watchdog:
    """Covers the groups that are made from now on. `abort` aborts them all."""
    global _latest  # noqa: PLW0603
    _install()
    if _latest is not None:
        _latest.give_up()
    if _latest is None or _latest.generation.session is not generation.session:
        generation.session.agent.register(_INTACT_FUNCTION, _serve_intact, True)
    _latest = Watchdog(generation, abort)
    return _latest
