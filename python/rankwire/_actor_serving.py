"""The actors that this worker owns. _actors.py has the references to them.

An actor is known by a random key, which is also the serial key of every call to it. So the server
gives those calls their turns, and a call that waits for its turn holds no thread.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from rankwire import _pickling, _process_state, _serving
from rankwire._errors import from_status
from rankwire._rref import RRef
from rankwire._store import Store, peek

# A class, and its arguments.
Recipe = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

# By key: the thread that is running one of the actor's methods, or that runs its event loop.
threads: dict[int, int] = {}
_instances: weakref.WeakValueDictionary[int, _Instance] = weakref.WeakValueDictionary()


def recipe_key(key: int) -> str:
    return f"rankwire/actor/{key}"


def restarts_key(key: int) -> str:
    """Its value in the store is how many restarts are left."""
    return f"rankwire/actor/{key}/restarts"


class _Instance:
    """An actor's object, which its first turn makes."""

    def __init__(self, key: int, recipe: Recipe) -> None:
        self._key = key
        self._recipe: Recipe | None = recipe
        self._value: Any = None
        self._failure: _pickling.Failure | None = None
        # With a coroutine, a turn ends before the method does. All methods then run on one thread.
        self._loop: _serving.EventLoop | None = None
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
            method, args, kwargs = lambda _: result, (), {}
        _serving.event_loop.set(self._loop)
        return self._call_on_loop(method, args, kwargs)

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = self.value()
        return getattr(value, method)(*args, **kwargs) if type(method) is str else method(value)

    async def _call_on_loop(self, method: Any, args: Any, kwargs: Any) -> Any:
        threads[self._key] = threading.get_ident()
        result = self._call(method, args, kwargs)
        return await result if type(result) is CoroutineType else result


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
        raise _process_state.misuse(f'the actor on worker "{me}" has been stopped')
    store = Store(agent)
    recipe = peek(store, recipe_key(key))
    if recipe is None or store.add(restarts_key(key), -1) < 0:
        message = f'worker "{me}" has been replaced, and its actor has no restart left'
        raise from_status("WORKER_LOST", f"{message}: see max_restarts", (rank,) * (rank >= 0))
    instance = _Instance(key, _pickling.loads([recipe], "the actor's class or its arguments"))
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


def stop(key: int) -> None:
    _kept().stopped.add(key)
    _instances.pop(key, None)
    _kept().instances.pop(key, None)


def itself(value: object) -> object:
    return value


def nothing(_: object) -> None:
    pass


def made_value(key: int) -> Any:
    """The object of an actor that has had a turn."""
    return _instances[key].value()
