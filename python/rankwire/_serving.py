"""Serving calls: pickled ones, registered functions, coroutines and deferred results."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import json
import os
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from types import CoroutineType
from typing import Any, TypeVar, final, overload

from rankwire import _lending, _native, _pickling, _process_state

# gRPC's status codes.
_UNKNOWN, _INVALID_ARGUMENT, _PERMISSION_DENIED = 2, 3, 7
# How soon a coroutine is cancelled once nobody waits for it.
_CANCEL_CHECK = 0.1

F = TypeVar("F", bound=Callable[..., Any])
# Sends a result, or else an exception.
_Answer = Callable[[Any, BaseException | None], None]


@dataclass(frozen=True)
class Call:
    """The request that a function is running for.

    Attributes:
        worker: The name of the worker that called, or None for a caller outside the job.
        role: The role in the caller's certificate, such as ``"worker"`` or ``"client"``.
        tenant: The tenant in it.
        job: The job in it; empty if it holds for every job of the tenant.
    """

    worker: str | None
    role: str
    tenant: str
    job: str
    _call: _native.Call = field(repr=False)

    def time_left(self) -> float:
        """Returns the seconds until the caller's deadline, which may be infinite."""
        return self._call.time_left()

    def cancelled(self) -> bool:
        """Returns whether nobody waits for the result any more."""
        return self._call.cancelled()


@final
class Deferred:
    """What a served function returns to have its call answered later, holding no thread meanwhile.

    The answer is the result or the exception of `future`, a ``concurrent.futures.Future`` such as
    that of `rpc_async`. The thread that completes the future sends it.
    """

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        if not isinstance(future, concurrent.futures.Future):
            raise TypeError(f"Deferred takes a concurrent.futures.Future, not {future!r}")
        self.future = future
        self._ends_with_call = True


# The types of result that are not yet the answer.
_LATER = (CoroutineType, Deferred)

_running: contextvars.ContextVar[_native.Call | None] = contextvars.ContextVar("call", default=None)
running_call = _running.get


def current_call() -> Call | None:
    """Returns the request that this function is running for, or None outside of one."""
    call = _running.get()
    # A task that a handler started inherits the variable, and may outlive the call.
    try:
        return None if call is None else Call(*call.caller(), call)
    except RuntimeError:
        return None


class EventLoop:
    """A thread with an event loop, for `async def` functions. It starts with the first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def soon(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._start().call_soon_threadsafe(callback)

    def submit(self, coroutine: Coroutine[Any, Any, None]) -> None:
        with self._lock:
            asyncio.run_coroutine_threadsafe(coroutine, self._start())

    def _start(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(
                target=self._run, args=(loop,), name="rankwire-async", daemon=True
            ).start()
            self._loop = loop
        return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        _native.become_event_loop()
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            while True:
                # A task that raises one of these keeps it as its outcome, but also ends the run.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    runner.get_loop().run_forever()
                if self._loop is not loop:
                    break

    def stop(self) -> None:
        with self._lock:
            loop, self._loop = self._loop, None
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)


coroutines = EventLoop()
os.register_at_fork(after_in_child=coroutines.reset)
# Where the coroutine of the running call goes, if not to `coroutines`.
event_loop: contextvars.ContextVar[EventLoop | None] = contextvars.ContextVar("loop", default=None)


async def _finish(
    call: _native.Call | None, coroutine: Coroutine[Any, Any, Any], answer: _Answer
) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if task is not None and call is not None and call.cancelled():
            task.cancel()
        else:
            timer = loop.call_later(_CANCEL_CHECK, check)

    timer = loop.call_later(_CANCEL_CHECK, check)
    try:
        result = await coroutine
    except BaseException as error:
        answer(None, error)
    else:
        _deliver(call, result, answer)
    finally:
        timer.cancel()


def _defer(
    call: _native.Call | None, future: concurrent.futures.Future[Any], answer: _Answer
) -> None:
    unanswered = [answer]

    def take() -> _Answer:
        try:
            return unanswered.pop()
        except IndexError:
            return lambda *_: None

    def completed(done: concurrent.futures.Future[Any]) -> None:
        error = concurrent.futures.CancelledError() if done.cancelled() else done.exception()
        take()(done.result() if error is None else None, error)

    # A call that nobody waits for is ended, or it would hold up the shutdown. The future may be
    # that of other calls too, so it is left as it is.
    def check() -> None:
        if call is not None and call.cancelled():
            take()(None, concurrent.futures.CancelledError())
        elif unanswered:
            asyncio.get_running_loop().call_later(_CANCEL_CHECK, check)

    future.add_done_callback(completed)
    if unanswered and call is not None:
        coroutines.soon(check)


def _deliver(call: _native.Call | None, result: Any, answer: _Answer) -> None:
    """Answers with what a function returned, once that is ready. It gives up when `call` does."""
    if type(result) is CoroutineType:
        loop = event_loop.get() or coroutines
        loop.submit(_finish(call, result, answer))  # It inherits `_running`.
    elif type(result) is Deferred:
        _defer(call if result._ends_with_call else None, result.future, answer)
    else:
        answer(result, None)


def run_to_end(work: Callable[[], Any], answer: _Answer, call: _native.Call | None = None) -> None:
    try:
        result = work()
    except BaseException as error:
        answer(None, error)
    else:
        _deliver(call, result, answer)


def _fail(call: _native.Call, code: int, message: str) -> None:
    call.fail(code, message.encode(errors="backslashreplace"))


def _answer_pickle(
    session: _process_state.Session, call: _native.Call, result: Any, error: BaseException | None
) -> None:
    if error is None:
        try:
            call.succeed(result)
        except Exception as failure:
            _answer_pickle(session, call, None, failure)
    elif call.cancelled():
        _fail(call, _UNKNOWN, "cancelled")
    else:
        outcome = False, _pickling.failure(error, session.agent.worker()[0])
        call.reply(_pickling.dumps(outcome, "the exception"))


def _serve_pickle(session: _process_state.Session, call: _native.Call, member: bool) -> None:
    # The server admits only the worker role here. Such a caller may still not have joined.
    if not member:
        _fail(call, _PERMISSION_DENIED, "only the job's own workers may send pickles")
        return
    if not session.allow_pickle:
        _fail(
            call,
            _PERMISSION_DENIED,
            "this worker has allow_pickle=False: call one of its @rankwire.function by name",
        )
        return
    _running.set(call)
    try:
        later = call.run(_LATER)
        if later is not None:
            _deliver(call, later, functools.partial(_answer_pickle, session, call))
    except BaseException as error:
        _answer_pickle(session, call, None, error)


@dataclass(frozen=True)
class Registration:
    name: str
    target: Callable[..., Any]
    raw: bool
    workers_only: bool

    def bind(self, payload: bytes) -> Callable[[], Any]:
        """Raises ValueError or TypeError for a payload that does not suit the function."""
        if self.raw:
            return functools.partial(self.target, payload)
        try:
            given = json.loads(payload) if payload.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f'it is not JSON, such as ["text", 2]: {error}') from None
        if not isinstance(given, list | dict):
            raise TypeError("it is neither a JSON array of arguments nor an object of keywords")
        args, kwargs = (given, {}) if isinstance(given, list) else ([], given)
        if self._signature is not None:
            self._signature.bind(*args, **kwargs)
        return functools.partial(self.target, *args, **kwargs)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.target)
        except ValueError:  # Some built-in functions have none.
            return None

    def encode(self, result: Any) -> bytes:
        if self.raw:
            return b"" if result is None else bytes(memoryview(_lending.unwrapped(result)))
        return json.dumps(result, allow_nan=False).encode()


registry: dict[str, Registration] = {}


def _serve_named(name: str, call: _native.Call, _: bool) -> None:
    entry = registry[name]
    try:
        work = entry.bind(b"".join(call.segments()))
    except (ValueError, TypeError, RecursionError) as error:
        _fail(call, _INVALID_ARGUMENT, f'the request does not suit "{name}": {error}')
        return

    def answer(result: Any, error: BaseException | None) -> None:
        if error is not None:
            _fail(call, _UNKNOWN, _pickling.describe(error))
            return
        try:
            call.reply([entry.encode(result)])
        except Exception as failure:
            form = "bytes" if entry.raw else "what JSON can hold"
            _fail(call, _UNKNOWN, f'"{name}" must return {form}: {failure}')

    _running.set(call)
    run_to_end(work, answer, call)


def _register(session: _process_state.Session, name: str) -> None:
    session.agent.register(name, functools.partial(_serve_named, name), registry[name].workers_only)


def serve(session: _process_state.Session) -> None:
    session.agent.register(_native.PICKLE_FUNCTION, functools.partial(_serve_pickle, session), True)
    for name in list(registry):
        _register(session, name)


@overload
def function(target: F, /) -> F: ...
@overload
def function(
    *, name: str | None = None, raw: bool = False, workers_only: bool = False
) -> Callable[[F], F]: ...
def function(
    target: F | None = None,
    /,
    *,
    name: str | None = None,
    raw: bool = False,
    workers_only: bool = False,
) -> F | Callable[[F], F]:
    """Makes a function callable by name, from ``rankwire call`` and any gRPC client.

    Its request is JSON: an array of positional arguments, or an object of keywords. Its reply is
    the result as JSON. Decorate before `init`, so that it is there for the first caller. A later
    function of the same name takes the place of the earlier.

    Args:
        target: The function, which may be ``async def``. It is returned as it is.
        name: The name to serve it under; by default, its own.
        raw: It takes the request's bytes, and returns the reply's.
        workers_only: Refuse callers whose certificate has any role but ``worker``. After `init`,
            a later function of the same name cannot change this.
    """

    def decorate(decorated: F) -> F:
        if not callable(decorated):
            raise TypeError(f"{decorated!r} is not a function: give a name as function(name=...)")
        key = getattr(decorated, "__name__", "") if name is None else name
        printable = isinstance(key, str) and key.isprintable()
        if not (printable and 0 < len(key.encode()) < 256) or key.startswith("rankwire."):
            raise ValueError(
                f"cannot serve a function as {key!r}: give it a name of 1 to 255 printable bytes "
                'that does not start with "rankwire."'
            )
        earlier, session = registry.get(key), _process_state.peek()
        if session is not None and earlier is not None and earlier.workers_only != workers_only:
            raise ValueError(
                f'"{key}" is being served with workers_only={earlier.workers_only}: keep that, '
                "or choose another name"
            )
        registry[key] = Registration(key, decorated, raw, workers_only)
        if session is not None and earlier is None:
            _register(session, key)
        return decorated

    return decorate if target is None else decorate(target)
