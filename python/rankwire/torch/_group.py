"""Starting PyTorch's default process group, and aborting its groups when a member is lost."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwire import _lifecycle, _session
from rankwire.torch import _generation
from rankwire.torch._store import Store, generation_of

# Seconds between looks at what announces nothing.
_POLL = 0.1

# Gloo does not fail a transfer that is half done when its connection closes. Those between
# survivors get this many seconds to finish.
_SETTLE = 0.5

# A tag under which nobody sends, with room above it for one for each of Gloo's devices.
_UNUSED_TAG = 0x7257_0000

# Keeps the aborts after a loss apart from the teardown.
_aborting = threading.Lock()


def _close_connections(gloo: dist.ProcessGroupGloo) -> None:
    """Gloo has no abort. But when a receive times out, it closes all of that device's connections,
    and fails whatever waits on them. A tag picks the device."""
    for device in range(len(gloo.options._devices)):
        with contextlib.suppress(RuntimeError):
            receive = gloo.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG + device)
            receive.wait(timedelta(milliseconds=1))


def _close_gloo(group: dist.ProcessGroup) -> None:
    for device in group._device_types:
        backend = group._get_backend(device)
        if isinstance(backend, dist.ProcessGroupGloo):
            _close_connections(backend)


def _abort(group: dist.ProcessGroup) -> None:
    _close_gloo(group)
    group.abort()


def _abort_groups(generation: _generation.Generation, aborted: set[str]) -> None:
    """Each in a thread of its own, since one NCCL communicator's abort may wait for another's."""
    threads = []
    for group, (_, store) in c10d._world.pg_map.copy().items():
        if generation_of(store) is generation and group.group_name not in aborted:
            aborted.add(group.group_name)
            threads.append(threading.Thread(target=_abort, args=(group,), name="rankwire-abort"))
            threads[-1].start()
    for thread in threads:
        thread.join()


def _keep_aborting(generation: _generation.Generation) -> None:
    """Goes on until the regroup, for a group that was being made at the moment of the loss."""
    aborted: set[str] = set()
    time.sleep(_SETTLE)
    while threading.main_thread().is_alive():
        with _aborting:
            _abort_groups(generation, aborted)
        if not generation.is_current():
            return
        time.sleep(_POLL)


def _on_loss(generation: _generation.Generation) -> None:
    # No daemon: an interpreter that exits while a thread is inside PyTorch crashes.
    threading.Thread(
        target=_keep_aborting, args=(generation,), name="rankwire-abort", daemon=False
    ).start()


def _connect_gloo(create: Callable[..., Any], options: Any, *more: Any) -> Any:
    """Nothing ends Gloo's wait for a peer to connect, so a loss leaves it behind in a thread."""
    generation = generation_of(options.store)
    if generation is None:
        return create(options, *more)
    made: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def connect() -> None:
        try:
            made.set_result(create(options, *more))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=connect, name="rankwire-gloo", daemon=True).start()
    while not concurrent.futures.wait([made], _POLL).done:
        generation.check_members("connecting a Gloo group")
    return made.result()


@functools.cache
def _guard_gloo() -> None:
    # Before 2.14 PyTorch makes Gloo's groups itself, with no creator to wrap.
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        return
    dist.Backend._ensure_backend_registered("gloo")
    plugin = dist.Backend._plugins["GLOO"]
    guarded = functools.partial(_connect_gloo, plugin.creator_fn)
    dist.Backend._plugins["GLOO"] = plugin._replace(creator_fn=guarded)


def _end_earlier_groups(generation: _generation.Generation) -> None:
    if dist.is_initialized() and generation_of(c10d._get_default_store()) not in (None, generation):
        with _aborting:
            for group in c10d._world.pg_map:
                _close_gloo(group)
            c10d._abort_process_group()


def init_process_group(
    backend: str | None = None, timeout: timedelta | None = None, **options: Any
) -> None:
    """Starts PyTorch's default group, with the ranks of the job's current generation.

    It joins the job unless `rankwire.init` has, and ends the groups of an earlier generation. When
    a member is lost, this group and its subgroups are aborted: catch the ``RuntimeError`` of their
    collectives, call `rankwire.regroup`, and call this again.

    Args:
        backend: As for ``torch.distributed.init_process_group``, such as ``"gloo"``.
        timeout: Of the group's operations, and of its store's; by default, PyTorch's.
        options: Further keywords of that function, such as ``device_id``.

    Raises:
        WorkerLost: A member was lost first.
    """
    if timeout is not None:
        c10d._check_valid_timeout(timeout)
    if _session.peek() is None:
        _lifecycle.init()
    generation = _generation.current()
    _end_earlier_groups(generation)
    if dist.is_initialized():
        raise ValueError(
            "the default process group has been started already: call rankwire.regroup() or "
            "torch.distributed.destroy_process_group() first"
        )
    _guard_gloo()
    generation.on_loss = _on_loss
    generation.check_members("starting a process group")
    store = Store(dist.default_pg_timeout if timeout is None else timeout)
    dist.init_process_group(
        backend,
        timeout=timeout,
        # A group that was destroyed has left its addresses under the names that this one will use.
        store=dist.PrefixStore(f"start{generation.groups_started}", store),
        rank=generation.rank,
        world_size=generation.size,
        **options,
    )
    generation.groups_started += 1
