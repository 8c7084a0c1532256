"""NCCL's groups: who aborts them, and that no step succeeds on what an abort has left behind.

A collective returns before its kernel has run, and an abort lets the kernels of every member end on
undefined data. So results are confirmed, under a lease. A worker writes a key to the job's store
`ABORT_DELAY` before it aborts. Whatever finishes within that delay of a look that missed the key
is therefore good.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwire import _session
from rankwire._errors import Error
from rankwire.torch import _generation, _patching

# All in seconds. The lease is shorter than the delay, since hosts' clocks differ in rate.
ABORT_DELAY = 0.5
_LEASE = 0.4
_MONITOR_PERIOD = 0.1
_MAX_PAUSE = 0.001

_BACKEND_NAMES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_HOOK_ID = 0x7257


def _backend_types() -> tuple[type, ...]:
    return tuple({getattr(c10d, name) for name in _BACKEND_NAMES if hasattr(c10d, name)})


def _backends_of(group: dist.ProcessGroup) -> list[Any]:
    backends = map(group._get_backend, group._device_types)
    unwrapped = (getattr(each, "wrapped_pg", each) for each in backends)
    return [each for each in unwrapped if isinstance(each, _backend_types())]


class Watchdog:
    """Of one default group and its subgroups, in the place of PyTorch's. Safe from any thread."""

    def __init__(self, generation: _generation.Generation, abort: Callable[[], None]) -> None:
        self.generation = generation
        self.has_groups = False
        self._abort = abort
        self._key = f"{generation.prefix}start{generation.groups_started}/aborting"
        self._failure: str | None = None
        self._intact_at = -math.inf
        self._backward = -1

    def announce_abort(self) -> None:
        """A worker that the coordinator has shut out, or that has lost it, cannot."""
        if self.has_groups and self.generation.is_current():
            with contextlib.suppress(Error), self.generation.writing([self._key]):
                self.generation.store.set(self._key, "")

    def note_group(self) -> None:
        if not self.has_groups:
            self.has_groups = True
            # No daemon: an interpreter that exits while a thread is inside PyTorch crashes.
            threading.Thread(target=self._monitor, name="rankwire-nccl", daemon=False).start()

    def _is_active(self) -> bool:
        return self is _latest and self.has_groups and self.generation.is_current()

    def _monitor(self) -> None:
        """PyTorch's watchdog still notices timeouts and NCCL's errors, but only records them."""
        while self._failure is None and threading.main_thread().is_alive() and self._is_active():
            for group in c10d._world.pg_map.copy():
                for backend in _backends_of(group):
                    if (error := backend.get_error().name) != "SUCCESS":
                        self._failure = (
                            f'NCCL has failed with {error} in group "{group.group_name}"'
                        )
            group = backend = None  # A group that is destroyed must not live on here.
            time.sleep(_MONITOR_PERIOD)
        if self._failure is not None:
            self.announce_abort()
            time.sleep(ABORT_DELAY)
            if self._is_active():
                self._abort()

    def _check(self) -> None:
        self.generation.check_members("waiting for NCCL")
        if self._failure is None and (now := time.monotonic()) - self._intact_at > _LEASE:
            if self.generation.store.check(self._key):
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

    def confirm(self) -> None:
        """Waits for the current stream, and raises unless the collectives on it were good."""
        if not (self._is_active() and dist.is_initialized() and torch.cuda.is_initialized()):
            return
        with torch.cuda.device(dist.group.WORLD.bound_device_id or torch.cuda.current_device()):
            if torch.cuda.is_current_stream_capturing():
                return
            event = torch.cuda.current_stream().record_event()
        start = time.monotonic()
        while not event.query():
            self._check()
            time.sleep(min((time.monotonic() - start) / 8, _MAX_PAUSE))
        self._check()

    def after_collective(self, issued: Any) -> None:
        if _session.peek() is self.generation.session and not self.generation.is_current():
            raise dist.DistBackendError(
                "the job has regrouped since this NCCL group was made: call "
                "rankwire.torch.init_process_group() again"
            )
        backward = torch._C._current_graph_task_id()
        if not issued.async_op:
            _confirm_collective()
        elif backward not in (-1, self._backward):
            # Twice, to come after the callback in which DistributedDataParallel waits.
            self._backward = backward
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self.confirm))


_latest: Watchdog | None = None
_device: torch.device | None = None


def _confirm(*_: object) -> None:
    if _latest is not None:
        _latest.confirm()


def _confirm_collective() -> None:
    if os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "0":
        _confirm()


def _wait(wait: Callable[..., bool], *args: Any, **keywords: Any) -> bool:
    done = wait(*args, **keywords)
    _confirm_collective()
    return done


def _watchdog_of(store: dist.Store) -> Watchdog | None:
    ours = _latest is not None and _generation.of_store(store) is _latest.generation
    return _latest if ours else None


def _connect(
    init: Callable[..., None], backend: Any, store: dist.Store, *args: Any, **keywords: Any
) -> None:
    watchdog = _watchdog_of(store)
    if watchdog is None:
        init(backend, store, *args, **keywords)
        return
    # In every other mode PyTorch ends the process, or aborts unannounced. torchrun sets one.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    if (interface := watchdog.generation.session.agent.interface()[1]) is not None:
        os.environ["NCCL_SOCKET_IFNAME"] = interface
    _install_confirmation()
    watchdog.note_group()
    watchdog.generation.connect(
        lambda: init(backend, store, *args, **keywords), "connecting an NCCL group"
    )


def _connect_eagerly(connect: Callable[..., None], *args: Any) -> None:
    if _latest is not None and _latest._is_active():
        _latest.generation.connect(lambda: connect(*args), "connecting an NCCL group")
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


def _register(
    register: Callable[..., None], group: dist.ProcessGroup, *args: Any, **keywords: Any
) -> None:
    register(group, *args, **keywords)
    watchdog = _watchdog_of(c10d._world.pg_map[group][1])
    if watchdog is not None and _backends_of(group) and hasattr(group, "register_post_hook"):
        group.register_post_hook(_HOOK_ID, watchdog.after_collective)


def _at_exit() -> None:
    """The destructor of a group that is still there aborts it."""
    if _latest is not None and _latest._is_active() and dist.is_initialized():
        _latest.announce_abort()
        time.sleep(ABORT_DELAY)


@functools.cache
def _install_confirmation() -> None:
    _patching.wrap(dist.Work, "wait", _wait)
    register_optimizer_step_pre_hook(torch._disable_dynamo(_confirm))
    atexit.register(_at_exit)


@functools.cache
def _install() -> None:
    for backend in _backend_types():
        _patching.wrap(backend, "__init__", _connect)
        _patching.wrap(backend, "eager_connect_single_device", _connect_eagerly)
    _patching.wrap(c10d, "_get_split_source", _split_source)
    _patching.wrap(c10d, "_nccl2_device", _choose_device)
    _patching.wrap(c10d, "_register_pg_in_world", _register)


def watch(generation: _generation.Generation, abort: Callable[[], None]) -> Watchdog:
    """Covers the groups that are made from now on. `abort` aborts them all."""
    global _latest  # noqa: PLW0603
    _install()
    _latest = Watchdog(generation, abort)
    return _latest
