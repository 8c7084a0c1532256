"""Starting and ending RPC, and the workers as PyTorch names them."""

from __future__ import annotations

import math
import operator
import os
import threading
from dataclasses import dataclass, field
from typing import Any

import rankwire
from rankwire import _process_state
from rankwire._errors import config_error
from rankwire.torch.rpc import _options, _unsupported

UNSET_TIMEOUT = -1.0


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank when it was looked up."""

    name: str
    id: int

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


@dataclass
class Group:
    rpc_timeout: float
    # None while `init_rpc` is starting the agent, which may already run handlers.
    session: _process_state.Session | None = None
    # An agent that was running before `init_rpc` keeps its name, so its worker has two.
    agent_names: dict[str, str] = field(default_factory=dict)
    rpc_names: dict[str, str] = field(default_factory=dict)

    def seconds(self, timeout: float) -> float:
        """To PyTorch, a timeout of 0 is none."""
        return (self.rpc_timeout if timeout == UNSET_TIMEOUT else timeout) or math.inf

    def target(self, to: object) -> str | int:
        if isinstance(to, WorkerInfo):
            to = to.name
        if isinstance(to, str):
            return self.agent_names.get(to, to)
        if isinstance(to, int):
            return to
        raise ValueError(f"a worker is given by its name, its rank or its WorkerInfo, not {to!r}")

    def info(self, worker: rankwire.WorkerInfo) -> WorkerInfo:
        return WorkerInfo(self.rpc_names.get(worker.name, worker.name), worker.rank)


_starting = threading.Lock()
_group: Group | None = None


def _live() -> Group | None:
    """`rankwire.shutdown` and a fork also end a group."""
    group, session = _group, _process_state.peek()
    if group is None or session is None:
        return None
    return group if group.session is None or group.session is session else None


def current() -> Group:
    group = _live()
    if group is None:
        raise _process_state.misuse(
            "RPC has not been initialized: call rankwire.torch.rpc.init_rpc first"
        )
    return group


def _publish(group: Group | None) -> None:
    global _group  # noqa: PLW0603
    _group = group
    _unsupported.patch_autograd(group is not None)


def _start(name: str, rank: int | None, world_size: int | None, options: Any) -> None:
    sized = world_size or any(map(os.environ.get, ("WORLD_SIZE", "RANKWIRE_WORLD_SIZE")))
    if rank is not None and not sized:
        raise config_error(
            "init_rpc has a rank and no world_size, and dynamic groups are not supported: give "
            "world_size. To replace workers, use `rankwire run --elastic` and rankwire.regroup()"
        )
    master = _options.master(options.init_method)
    _publish(Group(options.rpc_timeout))
    rankwire.init(name, rank, world_size, master=master, threads=options.num_worker_threads)
    current().session = _process_state.current()


def _adopt(name: str, rank: int | None, world_size: int | None, options: Any) -> None:
    me, size = rankwire.me(), len(rankwire.workers())
    if rank not in (None, me.rank) or world_size not in (None, size):
        raise config_error(
            f"init_rpc has rank={rank} and world_size={world_size}, but this process has already "
            f"joined as rank {me.rank} of {size}: give those, or neither"
        )
    group = Group(options.rpc_timeout, _process_state.current())
    for rpc_name, agent_name in rankwire.all_gather((name, me.name), name="torch.rpc.names"):
        if group.agent_names.setdefault(rpc_name, agent_name) != agent_name:
            raise config_error(f'two workers are named "{rpc_name}": give each its own name')
        group.rpc_names[agent_name] = rpc_name
    _publish(group)
    rankwire.barrier(name="torch.rpc.ready")  # So that no call finds a worker without the names.


def init_rpc(
    name: str,
    backend: _options.BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: _options.TensorPipeRpcBackendOptions | None = None,
) -> None:
    """Joins the job, and returns when every worker has.

    A rank or world size that is not given comes from the launcher. After `rankwire.init` or
    `rankwire.torch.init_process_group` it uses the running agent, with that agent's threads.

    Raises:
        ConfigError: An option cannot be honoured, or disagrees with the job.
    """
    options = rpc_backend_options
    if options is None:
        options = _options.TensorPipeRpcBackendOptions()
    _options.check(backend, options)
    if not isinstance(name, str):
        raise config_error(f"the name is {name!r}: give a string")
    own_rank = None if rank == -1 else operator.index(rank)
    size = operator.index(world_size) if world_size and world_size != -1 else None
    with _starting:
        if _live() is not None:
            raise _process_state.misuse(
                "RPC is already initialized: call shutdown() before init_rpc()"
            )
        try:
            (_start if _process_state.peek() is None else _adopt)(name, own_rank, size, options)
        except BaseException:
            _publish(None)
            raise


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stops this worker's agent, whoever started it.

    Args:
        graceful: First serve until every worker has called this, and no call is in flight.
        timeout: The seconds to wait for that; 0 for no limit.
    """
    seconds = current().seconds(timeout)
    try:
        if graceful:
            rankwire.shutdown(seconds)
        else:
            rankwire.leave()
    finally:
        if _live() is None:
            _publish(None)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Returns the worker of this name or rank; by default, this one."""
    group = current()
    if worker_name is None:
        return group.info(rankwire.me())
    return group.info(rankwire.worker(group.target(worker_name)))


def get_rpc_timeout() -> float:
    """Returns the seconds that a call may take if it sets no timeout; 0 for no limit."""
    return float(current().rpc_timeout)


def is_available() -> bool:
    """Returns True, even if PyTorch was built without its own RPC."""
    return True
