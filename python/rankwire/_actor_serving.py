"""The actors that this worker owns. _actors.py has the references to them.

An actor is known by a random key, which is also the serial key of every call to it. So the server
gives those calls their turns, and a call that waits for its turn holds no thread.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import json
import threading
import weakref
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from rankwire import _pickling, _process_state, _serving
from rankwire._errors import Error, from_status
from rankwire._rref import RRef
from rankwire._store import Store, peek

# A class, and its arguments.
Recipe = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

# By key: the thread that is running one of the actor's methods, or that runs its event loop.
threads: dict[int, int] = {}
_instances: weakref.WeakValueDictionary[int, _Instance] = weakref.WeakValueDictionary()


def name_key(name: str) -> str:
    """Its value in the store is a JSON array that starts with the actor's address."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"an actor's name is a str that is not empty, unlike {name!r}")
    return f"rankwire/actors/{name}"


def recipe_key(key: int) -> str:
    return f"rankwire/actor/{key}"


def restarts_key(key: int) -> str:
    """Its value in the store is how many restarts are left."""
    return f"rankwire/actor/{key}/restarts"


def forget(store: Store, key: int, name: str | None, restarts: bool) -> None:
    """Deletes what the store has of an actor."""
    record = None if name is None else peek(store, name_key(name))
    if name is not None and record is not None and json.loads(record)[0][1] == key:
        store.delete(name_key(name))
    if restarts:
        store.delete(recipe_key(key))
        store.delete(restarts_key(key))


def _stopped_error() -> Error:
    me = _process_state.current().agent.worker()[0]
    return _process_state.misuse(f'the actor on worker "{me}" has been stopped')


def _caller() -> str | None:
    call = _serving.current_call()
    return None if call is None else call.worker


class _Instance:
    """An actor's object, which its first turn makes."""

    def __init__(self, key: int, recipe: Recipe) -> None:
        self._key = key
        self._recipe: Recipe | None = recipe
        self._value: Any = None
        self._failure: _pickling.Failure | None = None
        # With a coroutine, a turn ends before the method does. All methods then run on one thread.
        self._loop: _serving.EventLoop | None = None
        # The tasks of the methods that are under way, with the contexts that tell their callers.
        self._tasks: dict[Any, contextvars.Context] = {}
        self._stopped = False
        if inspect.getmembers_static(recipe[0], inspect.iscoroutinefunction):
            self._start_loop()
        _instances[key] = self

    def _start_loop(self) -> None:
        self._loop = _serving.EventLoop()
        weakref.finalize(self, _end_loop, self._key, self._loop)

    def value(self) -> Any:
        if self._recipe is not None:
            (kind, args, kwargs), self._recipe = self._recipe, None
            try:
                self._value = kind(*args, **kwargs)
            except BaseException as error:
                self._failure = _pickling.failure(error, _process_state.current().agent.worker()[0])
        if self._failure is not None:
            _pickling.raise_failure(self._failure)
        return self._value

    def take_turn(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`method` is a name, or a function of the object."""
        if self._loop is None:
            threads[self._key] = threading.get_ident()
            try:
                result = self._call(method, args, kwargs)
            finally:
                del threads[self._key]
            if type(result) is not CoroutineType:
                return result
            self._start_loop()
            later = self._await(result)
        else:
            later = self._call_on_loop(method, args, kwargs)
        _serving.event_loop.set(self._loop)
        return later

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = self.value()
        return getattr(value, method)(*args, **kwargs) if type(method) is str else method(value)

    async def _call_on_loop(self, method: Any, args: Any, kwargs: Any) -> Any:
        # The server has given this call its turn at once, and it may have waited long since.
        call = _serving.running_call()
        if call is not None and call.cancelled():
            raise asyncio.CancelledError
        threads[self._key] = threading.get_ident()
        result = self._call(method, args, kwargs)
        return await self._await(result) if type(result) is CoroutineType else result

    async def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        threads[self._key] = threading.get_ident()
        task = asyncio.current_task()
        self._tasks[task] = contextvars.copy_context()
        try:
            return await coroutine
        except asyncio.CancelledError:
            if self._stopped:
                raise _stopped_error() from None
            raise
        finally:
            del self._tasks[task]

    def stop(self) -> Coroutine[Any, Any, None] | None:
        """Takes the last turn. It frees the object, though references may keep this instance."""
        if self._loop is None:
            self._recipe = self._value = None
            return None
        _serving.event_loop.set(self._loop)
        return self._stop_on_loop(self._loop)

    async def _stop_on_loop(self, loop: _serving.EventLoop) -> None:
        """Waits for the caller's own methods. The end of the loop cancels every other task."""
        caller = _caller()
        earlier = [task for task, context in self._tasks.items() if context.run(_caller) == caller]
        try:
            if earlier:
                await asyncio.wait(earlier)
        finally:
            self._stopped = True
            self._recipe = self._value = None
            _end_loop(self._key, loop)


def _end_loop(key: int, loop: _serving.EventLoop) -> None:
    threads.pop(key, None)
    loop.stop()


class _Kept:
    """The session's actors that live until they are stopped, and the keys of those that were."""

    def __init__(self, _: _process_state.Session) -> None:
        self.instances: dict[int, _Instance] = {}
        self.stopped: set[int] = set()

    def close(self) -> None:
        self.instances.clear()


def _kept() -> _Kept:
    return _process_state.current().part(_Kept)


def _restart(key: int) -> _Instance:
    """Makes an actor of the worker that this one replaces."""
    agent = _process_state.current().agent
    me, rank = agent.worker()[:2]
    if key in _kept().stopped:
        raise _stopped_error()
    store = Store(agent)
    saved = peek(store, recipe_key(key))
    # A recipe that cannot be read uses up no restart, so every call raises that same error.
    recipe = saved and _pickling.loads([saved], "the actor's class or its arguments")
    if not recipe or store.add(restarts_key(key), -1) < 0:
        message = f'worker "{me}" has been replaced, and its actor has no restart left'
        raise from_status("WORKER_LOST", f"{message}: see max_restarts", (rank,) * (rank >= 0))
    instance = _Instance(key, recipe)
    _kept().instances[key] = instance
    return instance


# Other workers call the rest.


def register(key: int, recipe: Recipe, kept: bool) -> RRef[Any] | None:
    """Unless it is `kept`, the actor lives for as long as the result."""
    instance = _Instance(key, recipe)
    if not kept:
        return RRef(instance)
    _kept().instances[key] = instance
    return None


def exists(key: int) -> bool:
    """Returns whether a call would find the actor, or make it again."""
    if key in _kept().stopped:
        return False
    store = Store(_process_state.current().agent)
    return key in _instances or int(peek(store, restarts_key(key)) or 0) > 0


def run(key: int, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (_instances.get(key) or _restart(key)).take_turn(method, args, kwargs)


def stop(key: int, name: str | None, restarts: bool) -> Coroutine[Any, Any, None] | None:
    # First, since nobody can take the name from an actor that exists.
    forget(Store(_process_state.current().agent), key, name, restarts)
    _kept().stopped.add(key)
    instance = _instances.pop(key, None)
    _kept().instances.pop(key, None)
    return None if instance is None else instance.stop()


def itself(value: object) -> object:
    return value


def nothing(_: object) -> None:
    pass


def made_value(key: int) -> Any:
    """The object of an actor that has had a turn."""
    return _instances[key].value()
