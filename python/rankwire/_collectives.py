"""The collectives: `barrier`, `all_gather` and `broadcast`."""

from __future__ import annotations

import contextlib
import json
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from rankwire import _native, _pickling, _process_state
from rankwire._errors import Error, SerializationError, from_status

if TYPE_CHECKING:
    from typing_extensions import Buffer

T = TypeVar("T")

# Every pickle starts with this byte, and no JSON does.
_PICKLE = b"\x80"
_RANK_BITS = 31


def _encode(session: _process_state.Session, value: object) -> list[Buffer]:
    if session.allow_pickle:
        return _pickling.dumps(value, "the value", most_segments=1)
    try:
        return [json.dumps(value).encode()]
    except (TypeError, ValueError, RecursionError) as error:
        raise SerializationError(
            f"with allow_pickle=False a value must suit JSON: {error}"
        ) from None


def _decode(session: _process_state.Session, data: _native.Memory, rank: int) -> Any:
    if memoryview(data)[:1] != _PICKLE:
        try:
            return json.loads(bytes(data))
        except ValueError:
            raise SerializationError(f"rank {rank} sent neither a pickle nor JSON") from None
    if not session.allow_pickle:
        message = f"rank {rank} sent a pickle, and this worker has allow_pickle=False"
        raise from_status("PERMISSION_DENIED", message, (rank,))
    return _pickling.loads([data], f"the value of rank {rank}")


@contextlib.contextmanager
def _preparing(session: _process_state.Session, name: str | None) -> Iterator[None]:
    """Fails the collective for the others too, or this worker's next call would complete it."""
    try:
        yield
    except BaseException as error:
        for_value = isinstance(error, SerializationError)
        cause = str(error) if for_value else _pickling.describe(error)
        session.agent.abort_collective(name, cause.encode(errors="backslashreplace"), for_value)
        raise


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    """Raises another worker's `SerializationError` as one."""
    try:
        yield
    except Error as error:
        if error.code != SerializationError.code or not error.ranks:
            raise
        raise from_status(error.code, str(error), error.ranks, SerializationError) from None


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
    session = _process_state.current()
    with _preparing(session, name):
        seconds = float(_process_state.seconds(timeout))
    session.agent.barrier(name, seconds)


def all_gather(obj: T, timeout: float | None = None, *, name: str | None = None) -> list[T]:
    """Returns every worker's `obj`, in rank order. It waits and fails as `barrier` does.

    If one worker's `obj` cannot be pickled, or is too large, the call raises on every worker.
    """
    session = _process_state.current()
    with _preparing(session, name):
        seconds = float(_process_state.seconds(timeout))
        value = _encode(session, obj)
    with _waiting():
        values = session.agent.all_gather(name, value, seconds)
    return [_decode(session, data, rank) for rank, data in enumerate(values)]


def broadcast(
    obj: Any = None, root: int = 0, timeout: float | None = None, *, name: str | None = None
) -> Any:
    """Returns the `obj` of rank `root`. It waits and fails as `all_gather` does."""
    session = _process_state.current()
    with _preparing(session, name):
        if not hasattr(root, "__index__"):
            raise TypeError(f"the root is {root!r}: give its rank, such as worker(name).rank")
        root = operator.index(root)
        if root.bit_length() > _RANK_BITS:
            raise from_status("INVALID_ARGUMENT", f"the root is {root}: give a worker's rank")
        seconds = float(_process_state.seconds(timeout))
        value = _encode(session, obj) if session.agent.worker()[1] == root else []
    with _waiting():
        (data,) = session.agent.broadcast(name, value, seconds, root)
    return _decode(session, data, root)
