"""A call that has been started."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from rankwire import _native
from rankwire._errors import from_status

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """The result of `rpc_async`: a ``concurrent.futures.Future`` that can also be awaited.

    Callbacks usually run on one of Rankwire's threads.
    """

    def __init__(
        self,
        start: Callable[[Callable[[_native.Pending], None]], _native.Pending],
        conclude: Callable[[Callable[[], list[_native.Memory]]], T],
    ) -> None:
        super().__init__()
        # Whichever thread first sees the call complete takes this, and sets the outcome.
        self._unclaimed = [conclude]
        self._cancelling = False
        self._pending = start(self._settle)

    def _settle(self, pending: _native.Pending) -> None:
        try:
            conclude = self._unclaimed.pop()
        except IndexError:
            return
        try:
            result = conclude(pending.result)
        except BaseException as error:
            if self._cancelling and getattr(error, "code", None) == "CANCELLED":
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)

    def _await_call(self, timeout: float | None) -> None:
        """Waits in the C library, where a handler gives up its slot meanwhile."""
        if self.done():
            return
        if not self._pending.wait(math.inf if timeout is None else timeout):
            raise from_status("DEADLINE_EXCEEDED", f"the call has not completed after {timeout} s")
        self._settle(self._pending)

    def result(self, timeout: float | None = None) -> T:
        """Returns the result, or raises the exception. The call outlasts this `timeout`."""
        self._await_call(timeout)
        try:
            return super().result()
        finally:
            del self  # Or the exception and this frame would keep each other alive.

    wait = result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Returns the call's exception, or None if it succeeded."""
        self._await_call(timeout)
        return super().exception()

    def cancel(self) -> bool:
        """Stops waiting for the call, which may be running. Returns False if it has completed."""
        self._cancelling = True
        if self._pending.cancel():
            self._settle(self._pending)
            with contextlib.suppress(concurrent.futures.CancelledError):
                super().exception()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, T]:
        return self._as_coroutine().__await__()

    async def _as_coroutine(self) -> T:
        # asyncio refuses to carry some exceptions, such as StopIteration, so it only signals.
        signal: concurrent.futures.Future[None] = concurrent.futures.Future()
        signal.set_running_or_notify_cancel()
        self.add_done_callback(lambda _: signal.set_result(None))
        try:
            await asyncio.wrap_future(signal)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()
