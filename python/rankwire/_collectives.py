"""The collectives: `barrier`, `all_gather` and `broadcast`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rankwire import _native, _pickling, _process_state, _values
from rankwire._errors import Error, SerializationError, from_status

T = TypeVar("T")

_RANK_BITS = 31

# `rankwire.torch.resilient` must know where in a step something can fail.
on_collective: Callable[[], None] | None = None


@contextlib.contextmanager
def preparing(agent: _native.Agent, name: str | None) -> Iterator[None]:
    """Fails the collective for the others too, or this worker's next call would complete it."""
    try:
        yield
    except BaseException as error:
        for_value = isinstance(error, SerializationError)
        cause = str(error) if for_value else _pickling.describe(error)
        agent.abort_collective(name, cause.encode(errors="backslashreplace"), for_value)
        raise


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Raises another worker's `SerializationError` as one."""
    try:
        yield
    except Error as error:
        if error.code != SerializationError.code or not error.ranks:
            raise
        raise from_status(error.code, str(error), error.ranks, SerializationError) from None


def begin(agent: _native.Agent, timeout: float | None, name: str | None) -> float:
    """Returns the seconds, once this worker has its rank. A late joiner waits for that."""
    with preparing(agent, name):
        seconds = float(_process_state.seconds(timeout))
    if (observer := on_collective) is not None:
        observer()
    agent.await_membership(seconds)
    return seconds


def barrier_in(agent: _native.Agent, timeout: float | None, name: str | None) -> None:
    agent.barrier(name, begin(agent, timeout, name))


def all_gather_in(agent: _native.Agent, obj: T, timeout: float | None, name: str | None) -> list[T]:
    session, seconds = _process_state.current(), begin(agent, timeout, name)
    with preparing(agent, name):
        value = _values.encode(session, obj, agent.small_value_limit(True))
    with waiting():
        values = agent.all_gather(name, value, seconds)
    return [_values.decode(session, each, f"rank {rank}", rank) for rank, each in enumerate(values)]


def broadcast_in(
    agent: _native.Agent, obj: Any, root: int, timeout: float | None, name: str | None
) -> Any:
    session, seconds = _process_state.current(), begin(agent, timeout, name)
    with preparing(agent, name):
        if not hasattr(root, "__index__"):
            raise TypeError(f"the root is {root!r}: give its rank, such as worker(name).rank")
        root = operator.index(root)
        if root.bit_length() > _RANK_BITS:
            raise from_status("INVALID_ARGUMENT", f"the root is {root}: give a worker's rank")
        limit = agent.small_value_limit(False)
        value = _values.encode(session, obj, limit) if agent.worker()[1] == root else []
    with waiting():
        (segments,) = agent.broadcast(name, value, seconds, root)
    return _values.decode(session, segments, f"rank {root}", root)


def barrier(timeout: float | None = None, *, name: str | None = None) -> None:
    """Waits until every worker has called it.

    Args:
        timeout: Seconds; by default, the join timeout.
        name: Calls of the same name meet, so threads that wait at once each need their own.

    Raises:
        WorkerLost: At once, and until `regroup`.
        Timeout: Its ``ranks`` had not arrived. The call is withdrawn, as if never made, so this
            worker's next call under that name takes its place.
    """
    barrier_in(_process_state.current().agent, timeout, name)


def all_gather(obj: T, timeout: float | None = None, *, name: str | None = None) -> list[T]:
    """Returns every worker's `obj`, in rank order. It waits and fails as `barrier` does.

    Large values go from worker to worker, as snapshots do. If one worker's `obj` cannot be
    pickled, the call raises on every worker.
    """
    return all_gather_in(_process_state.current().agent, obj, timeout, name)


def broadcast(
    obj: Any = None, root: int = 0, timeout: float | None = None, *, name: str | None = None
) -> Any:
    """Returns the `obj` of rank `root`. It waits and fails as `all_gather` does."""
    return broadcast_in(_process_state.current().agent, obj, root, timeout, name)
