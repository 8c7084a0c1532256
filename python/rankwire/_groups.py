"""Named groups of workers."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from rankwire import _calls, _collectives, _native, _process_state
from rankwire._errors import Error, from_status
from rankwire._future import Future
from rankwire._workers import WorkerInfo

T = TypeVar("T")

_LIVE = ("RUNNING", "STALLED")
# The codes with which a call cannot start because its worker has just gone.
_GONE = ("WORKER_LOST", "UNAVAILABLE", "NOT_FOUND")


class _NotStarted(concurrent.futures.Future[Any]):
    """Stands for the `Future` of a call that has failed at its start."""

    wait = concurrent.futures.Future.result

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self.result()


@dataclass(frozen=True)
class Group:
    """Workers that have ranks, collectives and generations of their own. `group` gives one.

    Anybody may list its workers and call them. The rest is for its members, and a loss outside the
    group fails none of it.

    Attributes:
        name: None for the whole job.
    """

    name: str | None

    def workers(self) -> list[WorkerInfo]:
        """Returns its workers in the order of their ranks here, and then those that have no rank.

        One that is lost stays until the group regroups, or until its replacement takes its place.
        """
        return [WorkerInfo(*row) for row in _process_state.current().agent.workers(self.name)]

    def rpc_async(
        self,
        fn: _calls.Function,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        *,
        raw: bool = False,
    ) -> list[Future[Any]]:
        """Calls every live worker, and returns their futures in the order of `workers`.

        Each future has its own result or error, and its `WorkerInfo` as ``worker``.
        """
        args, kwargs = _calls.arguments(args, kwargs)
        workers = self.workers()
        if not workers:
            raise from_status("NOT_FOUND", f'no worker is in the group "{self.name}"')
        futures = []
        for each in (each for each in workers if each.state in _LIVE):
            try:
                future = _calls.rpc_async(each.name, fn, args, kwargs, timeout, raw=raw)
            except Error as error:
                if error.code not in _GONE:
                    raise
                future = cast("Future[Any]", _NotStarted())
                future.set_exception(error)
            future.worker = each
            futures.append(future)
        return futures

    @property
    def rank(self) -> int:
        """This worker's rank here. It is -1 from a late join until the group's next regroup."""
        agent = agent_of(self)
        name = _process_state.current().agent.worker()[0]
        return agent.worker(name)[1] if agent.generation() > 0 else -1

    @property
    def size(self) -> int:
        """How many ranks its generation has."""
        return len(agent_of(self).workers())

    def generation(self) -> int:
        """As `rankwire.generation`. It is 0 until a worker that joined late has been let in."""
        return agent_of(self).generation()

    def regroup(self, min_workers: int | None = None, timeout: float | None = None) -> int:
        """As `rankwire.regroup`, among its workers alone."""
        return agent_of(self).regroup(min_workers or 0, _process_state.seconds(timeout))

    def barrier(self, timeout: float | None = None, *, name: str | None = None) -> None:
        """As `rankwire.barrier`, among its members."""
        _collectives.barrier_in(agent_of(self), timeout, name)

    def all_gather(
        self, obj: T, timeout: float | None = None, *, name: str | None = None
    ) -> list[T]:
        """As `rankwire.all_gather`, in the order of its ranks."""
        return _collectives.all_gather_in(agent_of(self), obj, timeout, name)

    def broadcast(
        self,
        obj: Any = None,
        root: int = 0,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """As `rankwire.broadcast`, where `root` is one of its ranks."""
        return _collectives.broadcast_in(agent_of(self), obj, root, timeout, name)


def group(name: str | None = None) -> Group:
    """Returns the group of that name; by default this worker's, or else the whole job."""
    if name is None:
        return Group(_process_state.current().agent.worker()[5])
    if not isinstance(name, str):
        raise TypeError(f"a group's name is a str, not {name!r}")
    if not name:
        raise ValueError("a group's name cannot be empty: give None for this worker's own")
    return Group(name)


def agent_of(given: Group | str | None) -> _native.Agent:
    """Returns this worker's agent as a member of that group, where None is the whole job."""
    session = _process_state.current()
    name = given.name if isinstance(given, Group) else given
    if name is None:
        return session.agent
    if not isinstance(name, str):
        raise TypeError(f"group is {given!r}: give what rankwire.group() returns, or its name")
    me, *_, own = session.agent.worker()
    if name != own or session.in_group is None:
        raise _process_state.misuse(
            f'worker "{me}" is not in the group "{name}", and so can only list and call its workers'
        )
    return session.in_group
