"""Starting and ending RPC, and the workers as PyTorch names them."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any, cast

import rankwire
from rankwire import _process_state
from rankwire._errors import config_error, from_status
from rankwire.torch.rpc import _options, _unsupported
from rankwire.torch.rpc.constants import UNSET_RPC_TIMEOUT

# The named group of the workers of a dynamic group, who need no regroup to come and go.
_DYNAMIC = "rpc"
# Starts the name under which a worker joins when its own is taken. Its own follows a colon.
_DUPLICATE = "rankwire-duplicate-"
# The seconds for which workers that know of a duplicate name wait for those that may not.
_DUPLICATE_WAIT = 10.0


class _UnplacedError(ValueError, rankwire.ConfigError):
    """The environment lacks a rank or an address, for which PyTorch raises ValueError."""


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank when it was looked up."""

    name: str
    id: int

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"

    def __setstate__(self, state: dict[str, Any] | tuple[str, int]) -> None:
        """PyTorch pickles its own as a tuple."""
        vars(self).update(state if isinstance(state, dict) else {"name": state[0], "id": state[1]})


@dataclass
class Group:
    rpc_timeout: float
    # None while `init_rpc` is starting the agent, which may already run handlers.
    session: _process_state.Session | None = None
    # An agent that was running before `init_rpc` keeps its name, so its worker has two.
    agent_names: dict[str, str] = field(default_factory=dict)
    rpc_names: dict[str, str] = field(default_factory=dict)
    # Only in a dynamic group, whose ranks the job does not know: each by name, the oldest first.
    ranks: dict[str, int] = field(default_factory=dict)

    def seconds(self, timeout: float) -> float:
        """To PyTorch, a timeout of 0 is none."""
        return (self.rpc_timeout if timeout == UNSET_RPC_TIMEOUT else timeout) or math.inf

    def target(self, to: object) -> str | int:
        if isinstance(to, WorkerInfo):
            to = to.name
        if self.ranks and isinstance(to, str | int):
            return self._present(to)
        if isinstance(to, str):
            return self.agent_names.get(to, to)
        if isinstance(to, int):
            return to
        raise ValueError(f"a worker is given by its name, its rank or its WorkerInfo, not {to!r}")

    def _present(self, to: str | int) -> str:
        """A dynamic group forgets a worker that has left. One that is lost yields its rank."""
        names = (
            [to] if isinstance(to, str) else [n for n, r in self.ranks.copy().items() if r == to]
        )
        states = {name: rankwire.worker(name).state for name in names if name in self.ranks}
        present = [name for name, state in states.items() if state != "COMPLETED"]
        if not present:
            raise from_status("NOT_FOUND", f"worker {to!r} has not joined the group, or has left")
        return min(present, key=lambda name: states[name] == "LOST")

    def info(self, worker: rankwire.WorkerInfo) -> WorkerInfo:
        name = worker.name
        return WorkerInfo(self.rpc_names.get(name, name), self.ranks.get(name, worker.rank))

    def infos(self) -> list[WorkerInfo]:
        if not self.ranks:
            return [self.info(each) for each in rankwire.workers()]
        return [self.info(each) for each in _live_members() if each.name in self.ranks]


_starting = threading.Lock()
_group: Group | None = None


def _live() -> Group | None:
    """`rankwire.shutdown` and a fork also end a group."""
    group, session = _group, _process_state.peek()
    if group is None or session is None:
        return None
    return group if group.session is None or group.session is session else None


def is_initialized() -> bool:
    return _live() is not None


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


def _duplicate_name(name: str) -> rankwire.Error:
    return config_error(f'two workers are named "{name}": give each its own name')


def _is_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))


def _start(name: str, rank: int | None, world_size: int | None, options: Any) -> None:
    master = _options.master(options.init_method)
    sized = world_size or (master is None and _is_set("WORLD_SIZE", "RANKWIRE_WORLD_SIZE"))
    dynamic = rank is not None and not sized
    if dynamic and not _is_set("RANKWIRE_MASTER", "RANKWIRE_COORDINATOR"):
        master = master or _options.master_from_environment()
    launched = os.environ.get("RANKWIRE_WORLD_SIZE")
    if world_size and launched not in (None, str(world_size)) and _is_set("MASTER_PORT"):
        # It is not the job of `rankwire run`, but one that a library forms with its own processes.
        master = master or _options.master_from_environment()
    settings = {"master": master, "threads": options.num_worker_threads}
    _publish(group := Group(options.rpc_timeout))
    if dynamic:
        _join_dynamic(group, name, cast(int, rank), **settings)
    else:
        _join_static(name, rank=rank, world_size=world_size, **settings)
    group.session = _process_state.current()


def _join_static(name: str, **settings: Any) -> None:
    """A job refuses a name's second worker, and waits on. To tell all, that one joins renamed."""
    try:
        rankwire.init(name, **settings)
    except rankwire.ConfigError as error:
        if re.search("needs an address|has no rank", str(error)):
            raise from_status(error.code, str(error), kind=_UnplacedError) from None
        if "claims the name" not in str(error) or os.environ.get("RANKWIRE_JOIN_RUNNING") == "1":
            raise
        try:
            alias = f"{_DUPLICATE}{secrets.token_hex(4)}:{name[:50]}"
            rankwire.init(alias, **settings)
        except rankwire.Error:
            raise error from None
    for each in rankwire.workers():
        if each.name.startswith(_DUPLICATE):
            with contextlib.suppress(rankwire.Error):
                rankwire.shutdown(_DUPLICATE_WAIT)
            raise _duplicate_name(each.name.partition(":")[2])


def _live_members() -> list[rankwire.WorkerInfo]:
    return [w for w in rankwire.group(_DYNAMIC).workers() if w.state in {"RUNNING", "STALLED"}]


def _exchange_ranks(name: str, rank: int) -> int:
    """Runs on each worker of a dynamic group, for one that joins."""
    ranks = current().ranks
    if name != rankwire.me().name:
        ranks.pop(name, None)
        ranks[name] = rank
    return ranks[rankwire.me().name]


def _join_dynamic(group: Group, name: str, rank: int, **settings: Any) -> None:
    """Rank 0 starts a job of one. Of any two workers, the later introduces itself to the other."""
    group.ranks[name] = rank
    patience = group.seconds(UNSET_RPC_TIMEOUT)
    # A newcomer's world size is not the job's, so it cannot take rank 0's place by coming early.
    rankwire.init(
        name, rank, rank + 1, group=_DYNAMIC, join_running=rank > 0, close_wait=patience, **settings
    )
    try:
        for call in rankwire.group(_DYNAMIC).rpc_async(
            _exchange_ranks, (name, rank), None, patience
        ):
            other = call.worker.name
            if other == name or is_departure(call.exception()):
                continue
            group.ranks[other] = call.result()
            if group.ranks[other] == rank:
                raise config_error(f'"{other}" has rank {rank} already: give each worker its own')
    except BaseException:
        rankwire.leave()
        raise


def is_departure(error: BaseException | None) -> bool:
    """Whether a call has failed because its worker is lost, has left, or is leaving."""
    return isinstance(error, rankwire.Error) and error.code in {"WORKER_LOST", "UNAVAILABLE"}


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
            raise _duplicate_name(rpc_name)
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

    A rank or world size that is not given comes from the launcher. With a rank and no world size
    the group is dynamic: rank 0 starts it, and the others join and leave at any time. After
    `rankwire.init` or `rankwire.torch.init_process_group` it uses the running agent, with that
    agent's threads.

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
            A worker of a dynamic group waits for no other.
        timeout: The seconds to wait for that; 0 for no limit.
    """
    group = current()
    try:
        if graceful and not group.ranks:
            rankwire.shutdown(group.seconds(timeout))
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
