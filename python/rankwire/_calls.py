"""Calling functions on workers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rankwire import _lending, _native, _process_state, _serving
from rankwire._errors import SerializationError, from_status
from rankwire._future import Future
from rankwire._workers import Target

if TYPE_CHECKING:
    from typing_extensions import Buffer

Function = Callable[..., Any] | str
# A function's name, its request, and what reads its reply.
_Named = tuple[str, list["Buffer"], Callable[[list[_native.Memory]], Any]]


def arguments(
    args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any] | None]:
    """Catches ``args=(x)``, which lacks its comma: text or an array would be taken apart."""
    if args is not None and (
        isinstance(args, str | bytes | bytearray | Mapping)
        or hasattr(type(args), "shape")
        or not isinstance(args, Iterable)
    ):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}: write args=(value,)"
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return () if args is None else tuple(args), None if kwargs is None else dict(kwargs)


def _decode_json(segments: list[_native.Memory]) -> Any:
    try:
        return json.loads(b"".join(segments))
    except ValueError as error:
        raise SerializationError(
            f"the reply is not JSON ({error}): call it with raw=True"
        ) from None


def _encode(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], raw: bool) -> _Named:
    if raw:
        if len(args) != 1 or kwargs or isinstance(args[0], str):
            raise TypeError(f'a raw call of "{name}" takes one argument, which is bytes')
        return name, [_lending.unwrapped(args[0])], b"".join
    if args and kwargs:
        raise TypeError(f'JSON carries "{name}" either args or kwargs, not both')
    try:
        return name, [json.dumps(kwargs or args).encode()], _decode_json
    except (TypeError, ValueError) as error:
        raise SerializationError(f'cannot send "{name}" its arguments as JSON: {error}') from None


def by_name(
    fn: Function, args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None, raw: bool
) -> _Named:
    """Encodes a call that is not pickled. The extension calls this."""
    positional = () if args is None else tuple(args)
    keywords = {} if kwargs is None else dict(kwargs)
    if isinstance(fn, str):
        return _encode(fn, positional, keywords, raw)
    if raw:
        raise TypeError(f"raw=True takes the name of a registered function, not {fn!r}")
    if not callable(fn):
        raise TypeError(f"fn must be a function, or the name of a registered one, not {fn!r}")
    for entry in _serving.registry.values():
        if entry.target is fn:
            return _encode(entry.name, positional, keywords, entry.raw)
    raise from_status(
        "PERMISSION_DENIED",
        f"cannot send {fn!r} with allow_pickle=False: make it a @rankwire.function",
    )


def rpc_sync(
    to: Target,
    fn: Function,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    *,
    raw: bool = False,
) -> Any:
    """Runs ``fn(*args, **kwargs)`` on a worker, at most once, and returns its result.

    Args:
        to: A name, a rank or a `WorkerInfo`.
        fn: Any callable, which is pickled; or the name of a registered function, in Python or C,
            which is sent JSON.
        args: Its positional arguments, as a tuple or a list.
        kwargs: Its keyword arguments.
        timeout: Seconds; by default, the call timeout. ``math.inf`` means none.
        raw: With a name: send the one argument's bytes, and return the reply's.

    Raises:
        WorkerLost: That worker is gone.
        Timeout: The time ran out. The function may still run.
        SerializationError: Something could not be pickled or unpickled.
        Exception: Whatever `fn` raised, with the remote traceback as its cause.
    """
    session = _process_state.current()
    if kwargs is not None or (args is not None and type(args) is not tuple):
        args, kwargs = arguments(args, kwargs)
    return session.agent.call(to, fn, args, kwargs, timeout, fn, session.allow_pickle, raw, False)


def rpc_async(
    to: Target,
    fn: Function,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    *,
    raw: bool = False,
) -> Future[Any]:
    """Starts a call as `rpc_sync` does, and returns its `Future`.

    The arguments are sent as they are now, and may be changed as soon as this returns; `lend` saves
    that copy. This blocks only while the queue to that worker is full.
    """
    session = _process_state.current()
    if kwargs is not None or (args is not None and type(args) is not tuple):
        args, kwargs = arguments(args, kwargs)
    return session.agent.start_call(  # type: ignore[no-any-return]
        to, fn, args, kwargs, timeout, fn, session.allow_pickle, raw, False
    )
