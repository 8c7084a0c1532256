"""Gloo's groups on our store: the address at which they listen, and ending their waits."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwire import _process_state
from rankwire._workers import WorkerInfo
from rankwire.torch import _generation, _patching

# A tag under which nobody sends, with room above it for one for each of Gloo's devices.
_UNUSED_TAG = 0x7257_0000

# As PyTorch gives a group that has one device.
_THREADS = 2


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
    generation.connect(lambda: init(gloo, store, *args, **keywords), "connecting a Gloo group")


@functools.cache
def install() -> None:
    _patching.wrap(dist.ProcessGroupGloo, "__init__", _connect)


def close_connections(group: dist.ProcessGroup) -> None:
    """Gloo has no abort. But when a receive times out, it closes all of that device's connections,
    and fails whatever waits on them. A tag picks the device."""
    for gloo in map(group._get_backend, group._device_types):
        if isinstance(gloo, dist.ProcessGroupGloo):
            for device in range(len(gloo.options._devices)):
                with contextlib.suppress(RuntimeError):
                    into = [torch.empty(1, device="cpu")]
                    gloo.recv_anysource(into, _UNUSED_TAG + device).wait(timedelta(milliseconds=1))
