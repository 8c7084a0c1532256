"""Calling functions on workers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankwire import _native, _pickling, _serving, _session
from rankwire._errors import Error, SerializationError, from_status
from rankwire._future import Future
from rankwire._workers import Target, locate

if TYPE_CHECKING:
    from typing_extensions import Buffer

Function = Callable[..., Any] | str


class Request(NamedTuple):
    function: str
    segments: list[Buffer]
    copy: bool
    decode: Callable[[list[_native.Memory]], Any]
    label: str | None = None  # What errors should call it, if not `function`.

    def _arguments(
        self, to: Target, timeout: float | None
    ) -> tuple[str | None, int, str, list[Buffer], bool, float]:
        return *locate(to), self.function, self.segments, self.copy, _session.seconds(timeout)

    def _conclude(self, fetch: Callable[[], list[_native.Memory]]) -> Any:
        try:
            segments = fetch()
        except Error as error:
            error.args = (str(error).replace(self.function, self.label or self.function, 1),)
            raise
        return self.decode(segments)

    def send(self, to: Target, timeout: float | None) -> Any:
        agent, arguments = _session.current().agent, self._arguments(to, timeout)
        return self._conclude(lambda: agent.call(*arguments))

    def start(self, to: Target, timeout: float | None) -> Future[Any]:
        agent, arguments = _session.current().agent, self._arguments(to, timeout)
        # Without the segments, which would keep the arguments alive until the future is settled.
        conclude = self._replace(segments=[])._conclude
        return Future(lambda done: agent.start_call(*arguments, done), conclude)


def _decode_json(segments: list[_native.Memory]) -> Any:
    try:
        return json.loads(b"".join(segments))
    except ValueError as error:
        raise SerializationError(
            f"the reply is not JSON ({error}): call it with raw=True"
        ) from None


def _by_name(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], raw: bool) -> Request:
    if raw:
        if len(args) != 1 or kwargs:
            raise TypeError(f'a raw call of "{name}" takes one argument, which is bytes')
        return Request(name, [args[0]], False, b"".join)
    if args and kwargs:
        raise TypeError(f'JSON carries "{name}" either args or kwargs, not both')
    try:
        return Request(name, [json.dumps(kwargs or args).encode()], False, _decode_json)
    except (TypeError, ValueError) as error:
        raise SerializationError(f'cannot send "{name}" its arguments as JSON: {error}') from None


def prepare(
    fn: Function,
    args: Iterable[Any] | None,
    kwargs: Mapping[str, Any] | None,
    *,
    raw: bool = False,
    copy: bool = False,
) -> Request:
    """With `copy`, arrays are copied as the call is made and as the function returns."""
    allow_pickle = _session.current().allow_pickle
    positional = () if args is None else tuple(args)
    keywords = {} if kwargs is None else dict(kwargs)
    if isinstance(fn, str):
        return _by_name(fn, positional, keywords, raw)
    if not callable(fn):
        raise TypeError(f"fn must be a function, or the name of a registered one, not {fn!r}")
    if allow_pickle:
        segments = _pickling.dumps(
            (fn, positional, keywords, copy), "the function or its arguments"
        )
        label = str(getattr(fn, "__qualname__", type(fn).__qualname__))
        return Request(_serving.PICKLE_FUNCTION, segments, copy, _pickling.load_outcome, label)
    for entry in _serving.registry.values():
        if entry.target is fn:
            return _by_name(entry.name, positional, keywords, entry.raw)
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
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        timeout: Seconds; by default, the call timeout. ``math.inf`` means none.
        raw: With a name: send the one argument's bytes, and return the reply's.

    Raises:
        WorkerLost: That worker is gone.
        Timeout: The time ran out. The function may still run.
        SerializationError: Something could not be pickled or unpickled.
        Exception: Whatever `fn` raised, with the remote traceback as its cause.
    """
    return prepare(fn, args, kwargs, raw=raw).send(to, timeout)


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

    Arrays and tensors are sent from where they lie, so do not change them until it completes. This
    blocks only while the queue to that worker is full.
    """
    return prepare(fn, args, kwargs, raw=raw).start(to, timeout)
