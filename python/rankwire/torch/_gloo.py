"""Gloo's groups on our store: the address at which they listen, and ending their waits."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwire import _process_state
from rankwire._workers import WorkerInfo
from rankwire.torch import _generation, _gloo_waits, _group_hooks, _patching

# A tag under which nobody sends, with room above it for one for each of Gloo's devices.
_UNUSED_TAG = 0x7257_0000

# As PyTorch gives a group that has one device.
_THREADS = 2

_operations: weakref.WeakKeyDictionary[dist.ProcessGroup, _gloo_waits.Operations] = (
    weakref.WeakKeyDictionary()
)
# With TORCH_DISTRIBUTED_DEBUG=DETAIL, each group checks its collectives on another, which no
# attribute gives. So all of a generation's are kept here.
_for_debugging: weakref.WeakKeyDictionary[_generation.Generation, list[Any]] = (
    weakref.WeakKeyDictionary()
)


def _find_device(session: _process_state.Session) -> Any:
    """Gloo's own choice is the address of the host's name, which is often 127.0.1.1."""
    create = dist.ProcessGroupGloo.create_device
    try:
        return create(hostname=WorkerInfo(*session.agent.worker()).ip)
    except RuntimeError:  # It is a translated address, at which this host cannot listen.
        name, _ = session.agent.interface()
        return create(interface=name) if name else dist.ProcessGroupGloo.create_default_device()


def _options(
    session: _process_state.Session, timeout: timedelta = dist.default_pg_timeout, **fields: Any
) -> Any:
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._threads = [_find_device(session)], _THREADS
    options._timeout = timeout
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _connect(
    init: Callable[..., None], gloo: Any, store: dist.Store, *args: Any, **keywords: Any
) -> None:
    generation = _generation.of_store(store)
    if generation is None:
        init(gloo, store, *args, **keywords)
        return
    if "timeout" in keywords and not os.environ.get("GLOO_SOCKET_IFNAME"):
        keywords = {"options": _options(generation.session, **keywords)}
    generation.run_in_thread(
        lambda: init(gloo, store, *args, **keywords), "connecting a Gloo group"
    )
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        _for_debugging.setdefault(generation, []).append(gloo)


@functools.cache
def install() -> None:
    _patching.wrap(dist.ProcessGroupGloo, "__init__", _connect)


def _backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    """Returns those that are Gloo's, by the type of device."""
    backends = {each.type: group._get_backend(each) for each in group._device_types}
    unwrapped = {device: getattr(each, "wrapped_pg", each) for device, each in backends.items()}
    return {device: x for device, x in unwrapped.items() if isinstance(x, dist.ProcessGroupGloo)}


def cover(group: dist.ProcessGroup, generation: _generation.Generation) -> None:
    """`group` is new, and on our store."""
    if (devices := set(_backends_of(group))) and _group_hooks.AVAILABLE:
        _gloo_waits.install()
        operations = _operations[group] = _gloo_waits.Operations(generation, devices)
        ending = functools.partial(_end, generation)
        _group_hooks.add(group, operations.after_issue, ending, _gloo_waits.note_device)


def _end(generation: _generation.Generation, group: dist.ProcessGroup) -> None:
    if _operations[group].has_failed:
        abort(group, generation)


def _close_connections(gloo: Any) -> None:
    """Gloo has no abort. But when a receive times out, it closes all of that device's connections,
    and fails most of what waits on them. A tag picks the device."""
    for device in range(len(gloo.options._devices)):
        with contextlib.suppress(RuntimeError):
            into = [torch.empty(1, device="cpu")]
            gloo.recv_anysource(into, _UNUSED_TAG + device).wait(timedelta(milliseconds=1))


def abort(group: dist.ProcessGroup, generation: _generation.Generation) -> None:
    for gloo in (*_for_debugging.pop(generation, ()), *_backends_of(group).values()):
        _close_connections(gloo)
    if group in _operations:
        _operations[group].give_up(group)
