"""The job's workers, and changes among them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self, SupportsIndex, TypeVar, cast

from rankwire import _process_state


class _Row(NamedTuple):
    name: str
    rank: int
    ip: str
    port: int
    state: str


class WorkerInfo(_Row):
    """One worker, as it was when it was looked up. It is a tuple of these, without `group`.

    Attributes:
        name: It never changes.
        rank: In the whole job. It may change at a regroup, and is -1 until a worker has one.
        ip: Where it listens.
        port: Likewise.
        state: ``"UNINITED"``, ``"RUNNING"``, ``"STALLED"``, ``"COMPLETED"`` or ``"LOST"``.
    """

    _group: str | None = None

    def __new__(
        cls,
        name: str,
        rank: int,
        ip: str,
        port: int,
        state: str = "UNINITED",
        group: str | None = None,
    ) -> Self:
        info = super().__new__(cls, name, rank, ip, port, state)
        if group is not None:
            info._group = group
        return info

    @property
    def group(self) -> str | None:
        """The name of its group, or None."""
        return self._group

    def _replace(self, **changes: Any) -> Self:
        group = changes.pop("group", self.group)
        name, rank, ip, port, state = super()._replace(**changes)
        return self.__new__(type(self), name, rank, ip, port, state, group)

    def __repr__(self) -> str:
        fields = super().__repr__()
        return fields if self.group is None else f"{fields[:-1]}, group={self.group!r})"


Target = str | SupportsIndex | WorkerInfo
Watcher = TypeVar("Watcher", bound=Callable[[WorkerInfo, str], object])


def locate(to: Target) -> tuple[str | None, int]:
    """Returns a name, or else a rank."""
    # Before the name, which an IntEnum has too.
    if hasattr(to, "__index__"):
        return None, operator.index(cast(SupportsIndex, to))
    name = to if isinstance(to, str) else getattr(to, "name", None)
    if not isinstance(name, str):
        raise TypeError(f"a worker is given by its name, its rank or its WorkerInfo, not {to!r}")
    return name, -1


def me() -> WorkerInfo:
    """Returns this worker."""
    return WorkerInfo(*_process_state.current().agent.worker())


def worker(which: Target) -> WorkerInfo:
    """Returns the worker of this name or rank."""
    return WorkerInfo(*_process_state.current().agent.worker(*locate(which)))


def workers() -> list[WorkerInfo]:
    """Returns every worker of the current generation, in rank order."""
    return [WorkerInfo(*row) for row in _process_state.current().agent.workers()]


def watch(callback: Watcher) -> Watcher:
    """Has ``callback(worker, cause)`` told of each change of a worker's state, until the shutdown.

    It is called in order, on one of Rankwire's threads. `cause` says how a worker was lost, and is
    otherwise empty. Returns `callback`, so it can be a decorator.
    """
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError(f"watch takes a plain function of a worker and a cause, not {callback!r}")
    _process_state.current().agent.watch(lambda row, cause: callback(WorkerInfo(*row), cause))
    return callback


def progress(step: int, name: str | None = None) -> None:
    """Reports the counter `name`, by default ``step``.

    With ``init(stall_timeout=)``, a worker is ``STALLED`` when the monitored counter stops. That is
    ``step``, unless ``init(progress_name=)`` names another.
    """
    if not 0 <= operator.index(step) < 1 << 64:
        raise ValueError(f"the step is {step}: count from 0, in 64 bits")
    _process_state.current().agent.progress(name, operator.index(step))


def generation() -> int:
    """Returns 1 after `init`, and one more after each `regroup`."""
    return _process_state.current().agent.generation()


def regroup(min_workers: int | None = None, timeout: float | None = None) -> int:
    """Agrees on the next generation, as after a loss, and returns its number.

    It returns when every live worker has called it and, with those that wait to be let in, they
    are at least `min_workers`. Names stay, and ranks are dense again: read yours from `me`.

    Raises:
        Timeout: Also early, once the launcher will not replace a worker that `min_workers` needs.
    """
    return _process_state.current().agent.regroup(min_workers or 0, _process_state.seconds(timeout))
