"""References to actors: objects on some worker whose methods run one at a time, and in order."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from rankwire import _actor_serving, _calls, _native, _pickling, _process_state, _rref
from rankwire._actor_serving import name_key
from rankwire._errors import Error, Timeout, WorkerLost, from_status
from rankwire._future import Future
from rankwire._rref import RRef
from rankwire._rref_counting import Owned
from rankwire._store import store
from rankwire._workers import Target, WorkerInfo, worker

T = TypeVar("T")

# The seconds between two looks for a lost owner's replacement.
_POLL = 0.02
_ENDLESS = 1 << 62


class _Address(NamedTuple):
    owner: str
    key: int
    name: str | None
    restarts: bool


def _refuse_own_wait(key: int) -> None:
    if _actor_serving.threads.get(key) == threading.get_ident():
        raise _process_state.misuse(
            "a method waits for a call to its own actor, which cannot run until the method has "
            "ended: call self's method, or do not wait, or await the call in an async def"
        )


class _OwnCall(Future[T]):
    """A call that a method has made to its own actor."""

    _key: int

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            _refuse_own_wait(self._key)
        return super().result(timeout)

    wait = result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            _refuse_own_wait(self._key)
        return super().exception(timeout)


class _OwnResult(RRef[T]):
    """The same, made through the proxy `remote`."""

    _key = 0

    def _await_own_object(self, timeout: float | None) -> None:
        _refuse_own_wait(self._key)
        super()._await_own_object(timeout)

    def _call_method(self, how: str, method: _rref.Method, timeout: float | None) -> Any:
        handle = self._handle
        if how == "rpc_sync" and isinstance(handle, Owned) and not handle.outcome.done():
            _refuse_own_wait(self._key)
        return super()._call_method(how, method, timeout)


class Actor(RRef[T]):
    """A reference to an actor, with the proxies of an `RRef`. `actor` and `find_actor` give one.

    One method runs at a time, and each worker's calls run in the order in which it made them.
    ``async def`` methods start in that order, and overlap where they await.
    """

    _address: _Address
    # What keeps the actor alive; or None, if it lives until `stop`.
    _counted: RRef[Any] | None = None
    _may_have_calls = False

    def __init__(self) -> None:
        raise TypeError("rankwire.actor() makes an actor")

    def to_here(self, timeout: float | None = None) -> T:
        """Returns a copy of the object, as it is between two of its methods."""
        return cast(T, self._send("rpc_sync", (_actor_serving.itself, (), {}), timeout, "to_here"))

    def _local_value(self, timeout: float) -> T:
        owner, key = self._address[:2]
        if not self.is_owner():
            raise _process_state.misuse(
                f'the actor is on worker "{owner}", not here: use to_here() for a copy'
            )
        if _actor_serving.threads.get(key) != threading.get_ident():
            self._send("rpc_sync", (_actor_serving.nothing, (), {}), timeout, "local_value")
        return cast(T, _actor_serving.made_value(key))

    def stop(self, timeout: float | None = None) -> None:
        """Ends the actor after this worker's earlier calls, and frees its object and its name.

        It then cancels the actor's tasks, and other workers' ``async def`` methods. This worker's
        own are cancelled if they outlast `timeout`.
        """
        owner, key, name, restarts = self._address
        _refuse_own_wait(key)
        tracker = _rref.current_tracker()
        call = owner, _actor_serving.stop, (key, name, restarts), None, timeout, "Actor.stop"
        try:
            tracker.session.agent.call(*call, True, False, False, key)
        except Error as error:
            if not isinstance(error, WorkerLost) and not tracker.has_departed(owner, error):
                raise
            _actor_serving.forget(store(), key, name, restarts)

    def owner(self) -> WorkerInfo:
        """Returns the worker that has the actor."""
        return _rref.current_tracker().worker(self._address.owner)

    def owner_name(self) -> str:
        """Returns the name of the worker that has the actor."""
        return self._address.owner

    def is_owner(self) -> bool:
        """Returns whether this worker has the actor."""
        return self._address.owner == _rref.current_tracker().name

    def confirmed_by_owner(self) -> bool:
        """Returns True, since `actor` waits for that."""
        return True

    def _call_method(self, how: str, method: _rref.Method, timeout: float | None) -> Any:
        return self._send(how, method, timeout, method[0])

    def _send(self, how: str, method: tuple[Any, ...], timeout: float | None, label: str) -> Any:
        owner, key, _, restarts = self._address
        session = _process_state.current()
        if restarts:
            timeout = _await_replacement(owner, timeout)
        call = owner, _actor_serving.run, (key, *method), None, timeout, f"Actor.{label}"
        is_own = _actor_serving.threads.get(key) == threading.get_ident()
        try:
            if how == "rpc_sync" and not is_own:
                return session.agent.call(*call, session.allow_pickle, False, False, key)
            if how == "rpc_sync":
                _refuse_own_wait(key)
            self._may_have_calls = True
            started: Any
            if how == "remote":
                started = (_OwnResult if is_own else RRef)._remote(*call, key)
            else:
                started = session.agent.start_call(*call, session.allow_pickle, False, False, key)
        except Error as error:
            if _rref.current_tracker().has_departed(owner, error):
                raise _rref.current_tracker().lost(owner, "which had the actor, is gone") from None
            raise
        if is_own:
            started.__class__ = _OwnResult if how == "remote" else _OwnCall
            started._key = key
        return started

    def __del__(self) -> None:
        """Has the actor kept until this worker's calls have had their turns."""
        if self._may_have_calls and self._counted is not None:
            owner, key = self._address[:2]
            self._counted._handle.tracker.updates.put((owner, _outlast_calls, (key, self._counted)))

    def __reduce__(self) -> tuple[Any, ...]:  # type: ignore[override]
        """One that has a name or restarts can be pickled anywhere, and any other only in a call."""
        return _reference, (tuple(self._address), self._counted)

    def __repr__(self) -> str:
        """Names the actor and its owner."""
        owner, key, name, _ = self._address
        return f"<Actor {f'{key:x}' if name is None else repr(name)} on {owner!r}>"


def _reference(address: Iterable[Any], counted: RRef[Any] | None = None) -> Actor[Any]:
    reference: Actor[Any] = object.__new__(Actor)
    reference._address, reference._counted = _Address(*address), counted
    return reference


def _outlast_calls(_: object, dropped: tuple[int, RRef[Any]]) -> None:
    """On the tracker's thread: holds the reference until a call behind all the others has ended."""
    key, counted = dropped
    handle = counted._handle
    call = handle.owner, _actor_serving.nothing, (None,), None, math.inf, "Actor.release"
    with contextlib.suppress(Error):
        last = handle.tracker.session.agent.start_call(*call, True, False, True, key)
        held = [counted]
        last.add_done_callback(lambda _: held.clear())


def _await_replacement(owner: str, timeout: float | None) -> float | None:
    """Returns the time that is left. Only in a named group can a replacement be called at once."""
    tracker = _rref.current_tracker()
    found = tracker.worker(owner)
    if found.state != "LOST" or found.group is None:
        return timeout
    span = _process_state.seconds(timeout) or tracker.session.agent.call_timeout()
    deadline = time.monotonic() + span
    while tracker.worker(owner).state == "LOST":
        if time.monotonic() >= deadline:
            raise tracker.lost(owner, f"which had the actor, was not replaced within {span:g} s")
        _native.run_blocking(lambda: time.sleep(_POLL))
    return max(deadline - time.monotonic(), 0)


def _read(record: bytes) -> tuple[_Address, str, int]:
    """Returns an actor's address, and the name and the token of the worker that asked for it."""
    address, creator, token = json.loads(record)
    return _Address(*address), creator, token


def _exists(address: _Address) -> bool:
    try:
        return bool(_calls.rpc_sync(address.owner, _actor_serving.exists, (address.key,)))
    except Error:
        if not _rref.current_tracker().is_gone(address.owner):
            raise
        return address.restarts and _rref.current_tracker().worker(address.owner).state == "LOST"


def _claim_name(name: str, address: _Address) -> _Address:
    """Returns `address`, or that of the actor which the worker that this one replaces has made."""
    tracker = _rref.current_tracker()
    own = json.dumps([address, tracker.name, tracker.token]).encode()
    found = b""
    while (found := store().compare_set(name_key(name), found, own) or b"") != own:
        if found and _exists(_read(found)[0]):
            earlier, creator, token = _read(found)
            if creator == tracker.name and token != tracker.token:
                return earlier
            raise from_status(
                "ALREADY_EXISTS",
                f'worker "{creator}" has made an actor "{name}" already: use find_actor(), or '
                "stop() that one first",
            )
    return address


def actor(
    to: Target,
    cls: Callable[..., T],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    max_restarts: float = 0,
    timeout: float | None = None,
) -> Actor[T]:
    """Has a worker make ``cls(*args, **kwargs)`` an actor, and returns a reference to it.

    It does not wait for the constructor, whose exception each call raises. An actor with a name or
    restarts lives until `Actor.stop`, and any other for as long as a reference to it does.

    Args:
        to: Its owner: a name, a rank or a `WorkerInfo`.
        cls: A class, or any function that returns the object.
        args: As for `rpc_sync`.
        kwargs: Likewise.
        name: For `find_actor`. A replacement that asks again for an actor which the worker before
            it has made gets that one.
        max_restarts: How often it is made again, from the same arguments, on a replacement of its
            owner. ``math.inf`` or -1 means always.
        timeout: The seconds to wait for the owner; by default, the call timeout.

    Raises:
        Error: With the code ``ALREADY_EXISTS``, if another actor has that name.
    """
    _rref.current_tracker()
    if not callable(cls):
        raise TypeError(f"cls must be a class or a function, not {cls!r}")
    if inspect.iscoroutinefunction(cls):
        raise TypeError(f"cls cannot be an async def, as {cls!r} is: await in a method instead")
    restarts = _ENDLESS if max_restarts in (-1, math.inf) else max_restarts
    if not isinstance(restarts, int) or restarts < 0:
        raise ValueError(f"max_restarts is {max_restarts!r}: give a count, or math.inf")
    if name is not None:
        store().check(name_key(name))  # It refuses what cannot be a key.
    args, kwargs = _calls.arguments(args, kwargs)
    recipe = cls, args, dict(kwargs or {})
    saved = (
        _pickling.dumps(recipe, "the arguments of an actor with restarts", 1) if restarts else []
    )
    address = _Address(worker(to).name, secrets.randbits(63) + 1, name, restarts > 0)
    owner, key = address[:2]
    kept = name is not None or restarts > 0
    counted = _calls.rpc_sync(owner, _actor_serving.register, (key, recipe, kept), None, timeout)
    made = _reference(address, counted)
    with contextlib.ExitStack() as undo:
        undo.callback(made.stop)
        if restarts:
            keys = _actor_serving.recipe_key(key), _actor_serving.restarts_key(key)
            store().multi_set(keys, [bytes(saved[0]), str(min(restarts, _ENDLESS))])
        if name is not None and (found := _claim_name(name, address)) != address:
            return _reference(found)
        undo.pop_all()
    made._send("rpc_async", (_actor_serving.nothing, (), {}), math.inf, "__init__")
    return made


def find_actor(name: str, timeout: float | None = None) -> Actor[Any]:
    """Returns the actor of that name, once there is one.

    Raises:
        Timeout: None was made within `timeout` seconds; by default, the call timeout.
    """
    _rref.current_tracker()
    try:
        return _reference(_read(store().get(name_key(name), timeout))[0])
    except Timeout as error:
        message = f'no actor is named "{name}": {error}'
        raise from_status(error.code, message, error.ranks, type(error)) from None
