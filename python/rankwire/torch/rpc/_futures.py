"""Converts between Rankwire's futures and PyTorch's.

A PyTorch future holds its exception where the garbage collector cannot look. If the exception's
traceback led back to the future, neither would be freed, nor the references in those frames. So
what is raised from here is a copy.
"""

from __future__ import annotations

import concurrent.futures
import copy
from collections.abc import Callable
from typing import Any

import torch

import rankwire
from rankwire import _native, _pickling


class MissingMethodError(AttributeError):
    """PyTorch looks a proxy's method up on the caller, so this error is not made a RuntimeError."""


def as_pytorch_raises(error: BaseException) -> BaseException:
    """Programs catch a call's failure as RuntimeError, unless it is a ValueError or a TypeError."""
    if isinstance(error, RuntimeError | ValueError | TypeError | MissingMethodError):
        return error
    wrapped = RuntimeError(_pickling.describe(error))
    wrapped.__cause__ = error
    return wrapped


def _copied(error: BaseException) -> BaseException:
    duplicate: Any = copy.copy(
        error if isinstance(error, rankwire.Error) else _pickling._AsBuiltin(error)
    )
    duplicate.__cause__ = error.__cause__
    return duplicate  # type: ignore[no-any-return]


def _relay(source: Any, target: Any) -> None:
    """Gives `target` the outcome of `source`, a PyTorch future that has completed."""
    try:
        result = torch.Future.value(source)
    except Exception as error:
        # Without this frame, which holds both futures.
        target.set_exception(
            error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        )
    else:
        target.set_result(result)


class Future(torch.futures.Future):
    """Waits for its call inside Rankwire, where a handler gives up its slot and Ctrl-C is heard."""

    def __init__(self, call: rankwire.Future[Any] | None) -> None:
        super().__init__()
        self._call = call

    def wait(self) -> Any:
        call = self._call
        if call is not None:
            call.exception()
        if self.done():
            return self.value()
        return _native.run_blocking(lambda: self._outcome(torch.Future.wait))

    def value(self) -> Any:
        return self._outcome(torch.Future.value)

    def _outcome(self, read: Callable[[Any], Any]) -> Any:
        try:
            return read(self)
        except Exception as kept:
            raise _copied(kept.with_traceback(None)) from kept.__cause__

    def then(self, callback: Callable[[Any], Any]) -> Future:
        chained = Future(self._call)
        super().then(callback).add_done_callback(chained._follow)
        return chained

    def _follow(self, source: Any) -> None:
        self._call = None
        _relay(source, self)

    def _complete(self, call: concurrent.futures.Future[Any]) -> None:
        self._call = None  # The call keeps its callbacks, and so this future.
        error = call.exception()
        if error is None:
            self.set_result(call.result())
        else:
            self.set_exception(as_pytorch_raises(error))


def following(call: rankwire.Future[Any]) -> Future:
    future = Future(call)
    call.add_done_callback(future._complete)
    return future


def failed(error: Exception) -> Future:
    future = Future(None)
    future.set_exception(_copied(error))
    return future


def defer(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an `async_execution` function on its worker."""
    promised = func(*args, **kwargs)
    if not isinstance(promised, torch.Future):
        raise RuntimeError(
            f"an async_execution function must return a torch.futures.Future, but {func!r} "
            f"returned a value of type {type(promised).__name__}"
        )
    reply: concurrent.futures.Future[Any] = concurrent.futures.Future()
    promised.add_done_callback(lambda done: _relay(done, reply))
    return rankwire.Deferred(reply)
