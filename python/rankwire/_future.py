"""`Future`, the result of `rpc_async`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from rankwire import _native

if TYPE_CHECKING:
    from rankwire._workers import WorkerInfo

T = TypeVar("T")


class _Waiters(list[object]):
    """Those of ``concurrent.futures.wait`` and ``as_completed``, shown as waits for the call."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = weakref.ref(future)
        self._waits: dict[object, _native.Wait] = {}

    def append(self, waiter: object) -> None:
        super().append(waiter)
        if (future := self._future()) is not None:
            self._waits[waiter] = future._waiting()

    def remove(self, waiter: object) -> None:
        super().remove(waiter)
        self._waits.pop(waiter, None)

    def __iter__(self) -> Iterator[object]:
        self._waits.clear()  # The future reads this list only to say that it is done.
        return super().__iter__()


class _LazyCondition:
    """Sets up a future's ``concurrent.futures.Future`` state on first use, to keep `wait` cheap.

    Every method of that base reads ``_condition`` first. From then on the extension publishes the
    call's outcome as soon as there is one.
    """

    def __get__(self, future: Future[Any] | None, kind: object = None) -> Any:
        if future is None:
            return self
        state, fresh = vars(future), vars(concurrent.futures.Future())
        condition: threading.Condition = fresh.pop("_condition")
        fresh["_waiters"] = _Waiters(future)
        for key, value in fresh.items():
            state.setdefault(key, value)
        with condition:  # Other threads see the future only once it is up to date.
            if state.setdefault("_condition", condition) is condition:
                future._watch()
        return state["_condition"]


class Future(_native.Pending, concurrent.futures.Future[T]):
    """The result of `rpc_async`: a ``concurrent.futures.Future`` that can also be awaited.

    Callbacks usually run on one of Rankwire's threads.

    Attributes:
        worker: The one that was called, if this is from `Group.rpc_async`.
    """

    worker: WorkerInfo

    _condition = _LazyCondition()
    _cancelling = False

    if TYPE_CHECKING:

        def wait(self, timeout: float | None = None) -> T: ...

    def _fail(self, error: BaseException) -> None:
        if self._cancelling and getattr(error, "code", None) == "CANCELLED":
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_exception(error.with_traceback(None))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Returns the call's exception, or None if it succeeded."""
        self._complete(timeout)
        if not self.done():  # Another thread is still reading the reply.
            _native.run_blocking(super().exception)
        return super().exception()

    def cancel(self) -> bool:
        """Stops waiting for the call, which may be running. Returns False if it has completed."""
        self._cancelling = True
        if self._cancel():
            with contextlib.suppress(concurrent.futures.CancelledError):
                self.exception()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, T]:
        return self._as_coroutine().__await__()

    async def _as_coroutine(self) -> T:
        # asyncio refuses to carry some exceptions, such as StopIteration, so it only signals.
        signal: concurrent.futures.Future[None] = concurrent.futures.Future()
        signal.set_running_or_notify_cancel()
        self.add_done_callback(lambda _: signal.set_result(None))
        try:
            with self._waiting():
                await asyncio.wrap_future(signal)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()
