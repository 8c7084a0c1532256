"""Starting PyTorch's default process group, and aborting its groups when a member is lost."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwire import _groups, _lifecycle, _process_state
from rankwire._errors import Error, config_error
from rankwire.torch import _activity, _generation, _gloo, _group_hooks, _nccl
from rankwire.torch._store import Store

# The seconds between checks for new groups to abort.
_POLL = 0.1

# Keeps the aborts after a loss from running at the same time as the teardown.
_aborting = threading.Lock()
# Each start wraps ``sys.excepthook``, to print its rank. By the wrapper: the hook before it.
_unwrapped_hooks: dict[object, Any] = {}


def _abort(group: dist.ProcessGroup, generation: _generation.Generation) -> None:
    _gloo.abort(group, generation)
    group.abort()


def _abort_groups(generation: _generation.Generation, aborted: set[str]) -> None:
    """Each in a thread of its own, since one NCCL communicator's abort may wait for another's."""
    threads = []
    with _aborting:
        for group, (_, store) in c10d._world.pg_map.copy().items():
            if _generation.of_store(store) is generation and group.group_name not in aborted:
                aborted.add(group.group_name)
                threads.append(
                    threading.Thread(target=_abort, args=(group, generation), name="rankwire-abort")
                )
                threads[-1].start()
        for thread in threads:
            thread.join()


def _abort_once(watchdog: _nccl.Watchdog, abort: Callable[[], None]) -> None:
    watchdog.announce_abort()
    if watchdog.has_groups:
        time.sleep(_nccl.ABORT_DELAY)
    abort()


def _keep_aborting(watchdog: _nccl.Watchdog, abort: Callable[[], None]) -> None:
    """Goes on until the regroup, for a group that was being made at the moment of the loss."""
    _abort_once(watchdog, abort)
    while threading.main_thread().is_alive() and watchdog.generation.is_current():
        time.sleep(_POLL)
        abort()


def _tell_of_collective(generation: _generation.Generation, name: str, _: object) -> None:
    if (observer := generation.on_collective) is not None:
        observer(name)


def _cover(group: dist.ProcessGroup) -> None:
    if (generation := _generation.of_store(c10d._world.pg_map[group][1])) is None:
        return
    _group_hooks.add(group, functools.partial(_tell_of_collective, generation, group.group_name))
    _nccl.cover(group)
    if generation.on_loss is not None:
        _gloo.cover(group, generation)


@functools.cache
def _install() -> None:
    _group_hooks.on_new_group(_cover)


def _watch(generation: _generation.Generation) -> None:
    _activity.install()  # First, so that its hooks come before any that waits.
    _install()
    abort = functools.partial(_abort_groups, generation, set())
    watchdog = _nccl.watch(generation, abort)
    generation.abort_groups = functools.partial(_abort_once, watchdog, abort)
    # No daemon: an interpreter that exits while a thread is inside PyTorch crashes.
    generation.on_loss = lambda: threading.Thread(
        target=_keep_aborting, args=(watchdog, abort), name="rankwire-abort", daemon=False
    ).start()


def _end_earlier_groups() -> None:
    if not dist.is_initialized():
        return
    earlier = _generation.of_store(c10d._get_default_store())
    if earlier is not None and not earlier.is_current():
        with _aborting:
            for group in c10d._world.pg_map:
                _gloo.abort(group, earlier)
            c10d._abort_process_group()


def _begin_start(
    generation: _generation.Generation, timeout: timedelta | None, group: _groups.Group | str | None
) -> dist.Store:
    """Returns the store for a new default group."""
    _watch(generation)
    generation.check_members("starting a process group")
    store = Store(dist.default_pg_timeout if timeout is None else timeout, group=group)
    # A group that was destroyed has left its addresses under the names that this one will use.
    return dist.PrefixStore(f"start{generation.groups_started}", store)


def _leave_at_exit(session: _process_state.Session) -> None:
    """The program may know nothing of Rankwire. After an exception, it is right that it is lost."""
    failed = hasattr(sys, "last_value") or isinstance(sys.exception(), Exception)
    if _process_state.peek() is session and not failed:
        with contextlib.suppress(Error):
            _lifecycle.leave()


def rendezvous(
    url: str, timeout: timedelta | None = None, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    """PyTorch's handler of ``init_method="rankwire://"``, which may name the master's address."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    rank, size = (int(query.pop(name, -1)) for name in ("rank", "world_size"))
    if query or parts.path.strip("/"):
        raise config_error(f"the init_method is {url!r}: give rankwire://, or rankwire://host:port")
    if _process_state.peek() is None:
        _lifecycle.init(
            None,
            None if rank < 0 else rank,
            None if size < 0 else size,
            master=parts.netloc or None,
        )
        leave = functools.partial(_leave_at_exit, _process_state.current())
        atexit.register(leave)
        # A child that multiprocessing has forked runs these as it ends, and not atexit's.
        multiprocessing.util.Finalize(None, leave, exitpriority=0)
    generation = _generation.current(_groups.agent_of(None))
    if rank not in (-1, generation.rank) or size not in (-1, generation.size):
        raise config_error(
            f"the group has rank={rank} and world_size={size}, but this worker is rank "
            f"{generation.rank} of {generation.size}: give those, or neither"
        )
    count = c10d._world.group_count  # A new store resets it, and this group has had its number.
    store = _begin_start(generation, timeout, None)
    c10d._world.group_count = count
    generation.groups_started += 1
    yield store, generation.rank, generation.size


def init_process_group(
    backend: str | None = None,
    timeout: timedelta | None = None,
    *,
    group: _groups.Group | str | None = None,
    **options: Any,
) -> None:
    """Starts PyTorch's default group, with the ranks of the job's current generation.

    It joins the job unless `rankwire.init` has, and ends the groups of an earlier generation. When
    a member is lost, this group and its subgroups are aborted: catch the ``RuntimeError`` of their
    collectives, call `rankwire.regroup`, and call this again.

    Args:
        backend: As for ``torch.distributed.init_process_group``, such as ``"gloo"``.
        timeout: Of the group's operations, and of its store's; by default, PyTorch's.
        group: This worker's named group, whose members, ranks and regroup then take the place of
            the job's.
        options: Further keywords of that function, such as ``device_id``.

    Raises:
        WorkerLost: A member was lost first.
    """
    if timeout is not None:
        c10d._check_valid_timeout(timeout)
    if _process_state.peek() is None:
        _lifecycle.init()
    generation = _generation.current(_groups.agent_of(group))
    _end_earlier_groups()
    if dist.is_initialized():
        raise ValueError(
            "the default process group has been started already: call rankwire.regroup() or "
            "torch.distributed.destroy_process_group() first"
        )
    store = _begin_start(generation, timeout, group)
    hook = sys.excepthook = _unwrapped_hooks.pop(sys.excepthook, sys.excepthook)
    dist.init_process_group(
        backend,
        timeout=timeout,
        store=store,
        rank=generation.rank,
        world_size=generation.size,
        **options,
    )
    _unwrapped_hooks[sys.excepthook] = hook
    generation.groups_started += 1
