"""References to objects on other workers."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NoReturn, Self, TypeVar, cast

from rankwire import (
    _calls,
    _lending,
    _pickling,
    _process_state,
    _rref_counting,
    _rref_sending,
    _serving,
)
from rankwire._errors import SerializationError, from_status
from rankwire._rref_counting import Handle, Hold, Key, Outcome, Owned, Tracker
from rankwire._serving import Deferred
from rankwire._workers import Target, WorkerInfo, worker

T = TypeVar("T")
# A method's name, and its arguments.
Method = tuple[str, tuple[Any, ...], dict[str, Any]]

_TO_HERE = "RRef.to_here"


def current_tracker() -> Tracker:
    if not _process_state.current().allow_pickle:
        raise from_status(
            "PERMISSION_DENIED",
            "remote references need pickles, and this worker has allow_pickle=False: keep the "
            "object behind a @rankwire.function",
        )
    return _rref_counting.current()


class RRef(Generic[T]):
    """A reference to an object that stays on one worker, its owner.

    `remote` gives one, and ``RRef(value)`` makes one for an object of this worker's. It can be sent
    anywhere inside the arguments or the result of a call, even before the object exists. The owner
    lets go of the object when every holder has dropped its reference, or is gone.
    """

    _handle: Handle

    def __init__(self, value: T) -> None:
        owned = current_tracker().new_owned()
        owned.finish(value, None)
        self._handle = owned

    @classmethod
    def _remote(
        cls,
        to: Target,
        fn: Callable[..., T],
        args: Iterable[Any] | None,
        kwargs: Mapping[str, Any] | None,
        timeout: float | None,
        label: object,
        serial_key: int = 0,
    ) -> Self:
        tracker = current_tracker()
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {fn!r}")
        owner = worker(to).name
        handle = tracker.new_owned() if owner == tracker.name else Hold(tracker, owner)
        tracker.handles[handle.key] = handle
        work = (fn, () if args is None else tuple(args), {} if kwargs is None else dict(kwargs))
        call = owner, _create, (tracker.name, handle.key, *work), None, timeout, label
        creation = tracker.session.agent.start_call(*call, True, False, False, serial_key)
        if isinstance(handle, Hold):
            handle.creation = creation
            creation.add_done_callback(handle.created)
        else:
            creation.add_done_callback(functools.partial(_created_here, handle))
        reference = object.__new__(cls)
        reference._handle = handle
        return reference

    @classmethod
    def _failed(cls, to: Target, error: BaseException) -> Self:
        """Returns a reference to an object that was never made, whose every use raises."""
        reference = object.__new__(cls)
        reference._handle = hold = Hold(current_tracker(), worker(to).name)
        hold.fail(error)
        return reference

    def to_here(self, timeout: float | None = None) -> T:
        """Waits for the object, and returns a copy. On its owner, it returns the object itself.

        Args:
            timeout: Seconds; by default, the call timeout, after that of `remote`.

        Raises:
            WorkerLost: The owner is gone.
            Timeout: This time ran out, or that of `remote`.
            Exception: Whatever the function that was to make the object raised.
        """
        handle = self._handle
        _process_state.seconds(timeout)
        if isinstance(handle, Owned):
            if not handle.outcome.done():
                self._await_own_object(timeout)
            value, failure = handle.outcome.result()
        else:
            tracker, began = _tracker_of(handle), time.monotonic()
            handle.await_creation(timeout)
            value, failure = None, handle.failure
            if failure is None:
                left = timeout and max(timeout - (time.monotonic() - began), 0)
                value, failure = _rref_sending.call_with_retries(
                    tracker, handle.owner, _to_here, (self,), left, _TO_HERE
                )
        if failure is not None:
            _pickling.raise_failure(failure)
        return cast(T, value)

    def _await_own_object(self, timeout: float | None) -> None:
        """In a call, a handler gives up its slot, which the object's function may need."""
        handle = self._handle
        _rref_sending.call_with_retries(
            _tracker_of(handle), handle.owner, _await_object, (self,), timeout, _TO_HERE
        )

    def local_value(self) -> T:
        """On the owner: waits for the object, and returns it or raises as `to_here` does."""
        return self._local_value(math.inf)

    def _local_value(self, timeout: float) -> T:
        handle = self._handle
        if isinstance(handle, Hold) and handle.owner != handle.tracker.name:
            raise _process_state.misuse(
                f'the object is on worker "{handle.owner}", not here: use to_here() for a copy'
            )
        return RRef.to_here(self, timeout)

    def owner(self) -> WorkerInfo:
        """Returns the worker that has the object. After a regroup without it, its rank is -1."""
        return _tracker_of(self._handle).worker(self._handle.owner)

    def owner_name(self) -> str:
        """Returns the name of the worker that has the object."""
        return self._handle.owner

    def is_owner(self) -> bool:
        """Returns whether this worker has the object."""
        return isinstance(self._handle, Owned)

    def confirmed_by_owner(self) -> bool:
        """Returns whether the owner is known to count this reference.

        On the worker that called `remote`, that is once the function has ended.
        """
        return self._handle.owner_token is not None

    def rpc_sync(self, timeout: float | None = None) -> Any:
        """Returns a proxy whose methods run the object's, on its owner, and return the result."""
        return _Proxy(self, "rpc_sync", timeout)

    def rpc_async(self, timeout: float | None = None) -> Any:
        """Returns a proxy as `rpc_sync` does, whose methods return a `Future`."""
        return _Proxy(self, "rpc_async", timeout)

    def remote(self, timeout: float | None = None) -> Any:
        """Returns a proxy as `rpc_sync` does, whose methods return an `RRef`."""
        return _Proxy(self, "remote", timeout)

    def _check_owner(self) -> None:
        tracker = _tracker_of(self._handle)
        if tracker.is_gone(self._handle.owner):
            raise tracker.lost(self._handle.owner)

    def _call_method(self, how: str, method: Method, timeout: float | None) -> Any:
        self._check_owner()
        call = self._handle.owner, _run_method, (self, *method), None, timeout, f"RRef.{method[0]}"
        if how == "remote":
            return RRef._remote(*call)
        agent = self._handle.tracker.session.agent
        return (agent.call if how == "rpc_sync" else agent.start_call)(*call, True, False, False)

    def _then(self, work: Callable[[T], Any]) -> Any:
        """In a handler on the owner: waits for the object as long as the caller does."""
        call = _serving.current_call()
        return work(self._local_value(math.inf if call is None else call.time_left()))

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "an RRef can be pickled only in the arguments or the result of a call, where its owner "
            "learns of the new holder: use to_here() for a copy of the object"
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        token, number = self._handle.key
        return f"<{type(self).__name__} {token:x}.{number} on {self._handle.owner!r}>"


class _Proxy:
    """With ``__getattr__``, each use would first raise an AttributeError, which is slow."""

    __slots__ = ("__target",)

    def __init__(self, reference: RRef[Any], how: str, timeout: float | None) -> None:
        self.__target = reference, how, timeout

    def __getattribute__(self, name: str) -> Any:
        if name in _PROXY_ATTRIBUTES:
            return object.__getattribute__(self, name)
        reference, how, timeout = object.__getattribute__(self, "_Proxy__target")

        def method(*args: Any, **kwargs: Any) -> Any:
            return reference._call_method(how, (name, args, kwargs), timeout)

        return method


_PROXY_ATTRIBUTES = frozenset(dir(_Proxy))


def remote(
    to: Target,
    fn: Callable[..., T],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> RRef[T]:
    """Starts ``fn(*args, **kwargs)`` on a worker, which keeps the result, and returns its `RRef`.

    The arguments are those of `rpc_async`. The function's exception, or the timeout, is raised by
    each use of the reference.
    """
    return RRef._remote(to, fn, *_calls.arguments(args, kwargs), timeout, fn)


def _tracker_of(handle: Handle) -> Tracker:
    if handle.tracker.session is not _process_state.current():
        raise _process_state.misuse(
            "this reference is from before the last shutdown(): make a new one"
        )
    return handle.tracker


def _after(owned: Owned, result: object) -> Deferred:
    future: concurrent.futures.Future[object] = concurrent.futures.Future()
    owned.outcome.add_done_callback(lambda _: future.set_result(result))
    return Deferred(future)


def _create(
    creator: str, key: Key, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> int | Deferred:
    """Runs on the owner. The call stays open until the object is made, to delay a shutdown."""
    tracker = _rref_counting.current()
    found = tracker.handles.get(key)
    owned = found if isinstance(found, Owned) else tracker.new_owned(key)
    if key[0] != tracker.token:
        tracker.grant(creator, *key, owned)
    _lending.result_stays.set(True)
    _serving.run_to_end(functools.partial(fn, *args, **kwargs), owned.finish)
    if owned.outcome.done():
        return tracker.token
    later = _after(owned, tracker.token)
    # The function runs on after a timeout, so its call goes on counting against its caller.
    later._ends_with_call = False
    return later


def _created_here(owned: Owned, creation: concurrent.futures.Future[int]) -> None:
    error = creation.exception()
    if error is not None:
        owned.finish(None, error)


def _await_object(reference: RRef[Any]) -> Deferred:
    return _after(cast(Owned, reference._handle), None)


def _to_here(reference: RRef[Any]) -> Outcome | Deferred:
    handle = reference._handle
    return Deferred(handle.outcome) if isinstance(handle, Owned) else (None, handle.failure)


def _run_method(
    reference: RRef[Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return reference._then(lambda value: getattr(value, name)(*args, **kwargs))
