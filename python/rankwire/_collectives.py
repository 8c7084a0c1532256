"""Operations that every worker calls."""

from __future__ import annotations

import json
import operator
from typing import TYPE_CHECKING, Any, TypeVar

from rankwire import _native, _pickling, _session
from rankwire._errors import SerializationError, from_status

if TYPE_CHECKING:
    from typing_extensions import Buffer

T = TypeVar("T")

# Every pickle starts with this byte, and no JSON does.
_PICKLE = b"\x80"


def _encode(session: _session.Session, value: object) -> list[Buffer]:
    if session.allow_pickle:
        return _pickling.dumps(value, "the value", most_segments=1)
    try:
        return [json.dumps(value).encode()]
    except (TypeError, ValueError) as error:
        raise SerializationError(
            f"with allow_pickle=False a value must suit JSON: {error}"
        ) from None


def _decode(session: _session.Session, data: _native.Memory, rank: int) -> Any:
    if memoryview(data)[:1] != _PICKLE:
        try:
            return json.loads(bytes(data))
        except ValueError:
            raise SerializationError(f"rank {rank} sent neither a pickle nor JSON") from None
    if not session.allow_pickle:
        message = f"rank {rank} sent a pickle, and this worker has allow_pickle=False"
        raise from_status("PERMISSION_DENIED", message, (rank,))
    return _pickling.loads([data], f"the value of rank {rank}")


def barrier(timeout: float | None = None, *, name: str | None = None) -> None:
    """Waits until every worker has called it.

    Args:
        timeout: Seconds; by default, the join timeout.
        name: Calls of the same name meet, so threads that wait at once each need their own.

    Raises:
        WorkerLost: At once, and until `regroup`.
        Timeout: Its ``ranks`` had not arrived. The call is withdrawn, as if never made.
    """
    _session.current().agent.barrier(name, _session.seconds(timeout))


def all_gather(obj: T, timeout: float | None = None, *, name: str | None = None) -> list[T]:
    """Returns every worker's `obj`, in rank order. It waits and fails as `barrier` does."""
    session = _session.current()
    values = session.agent.all_gather(name, _encode(session, obj), _session.seconds(timeout))
    return [_decode(session, data, rank) for rank, data in enumerate(values)]


def broadcast(
    obj: Any = None, root: int = 0, timeout: float | None = None, *, name: str | None = None
) -> Any:
    """Returns the `obj` of rank `root`. It waits and fails as `barrier` does."""
    session = _session.current()
    if not hasattr(root, "__index__"):
        raise TypeError(f"the root is {root!r}: give its rank, such as worker(name).rank")
    root = operator.index(root)
    value = _encode(session, obj) if session.agent.worker()[1] == root else []
    (data,) = session.agent.broadcast(name, value, _session.seconds(timeout), root)
    return _decode(session, data, root)
