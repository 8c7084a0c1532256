"""The state from `init` to `shutdown`: this process's agent, and what ends with it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from rankwire import _native
from rankwire._errors import Error, from_status

P = TypeVar("P")

# The seconds that `end` waits for handlers that are still running, before it leaves them to finish.
_CLOSE_WAIT = 2.0


@dataclass(frozen=True)
class Session:
    agent: _native.Agent
    allow_pickle: bool
    cuda_device: int | None
    # With their ring ids, and whether those are the whole job's.
    communicators: dict[_native.Comm, tuple[int, bool]] = field(default_factory=dict)
    parts: dict[object, Any] = field(default_factory=dict)
    _parts_lock: threading.Lock = field(default_factory=threading.Lock)

    @functools.cached_property
    def in_group(self) -> _native.Agent | None:
        """The agent as a member of its named group."""
        return self.agent.group()

    def part(self, kind: Callable[[Session], P]) -> P:
        """Returns the session's one `kind`, made on first use. `end` calls its ``close``."""
        if kind not in self.parts:
            with self._parts_lock:
                if kind not in self.parts:
                    self.parts[kind] = kind(self)
        return cast(P, self.parts[kind])

    def close_communicators(self) -> None:
        """Members wait for each other in a close, so all close in the order of the ring ids."""
        with contextlib.ExitStack() as closing:  # Ctrl-C in one does not skip the rest.
            for each, _ in sorted(self.communicators.items(), key=lambda entry: entry[1]):
                closing.callback(each.close)


_lock = threading.Lock()
_current: Session | None = None
_not_running = "Rankwire is not initialized: call rankwire.init() first"


def misuse(message: str) -> Error:
    return from_status("FAILED_PRECONDITION", message)


def seconds(timeout: float | None) -> float:
    """Returns a timeout as the C library takes it, where 0 means the default."""
    if timeout is None:
        return 0.0
    try:
        if timeout >= 0:
            return timeout or 1e-9
    except TypeError:
        raise TypeError(f"the timeout is {timeout!r}: give a number of seconds, or None") from None
    raise ValueError(f"the timeout is {timeout}: give a number of seconds, or None")


def peek() -> Session | None:
    return _current


def current() -> Session:
    session = _current
    if session is None:
        raise misuse(_not_running)
    return session


def begin(create: Callable[[], Session]) -> Session:
    global _current  # noqa: PLW0603
    with _lock:
        if _current is not None:
            raise misuse("Rankwire is initialized already: call rankwire.shutdown() before init()")
        _current = create()
        return _current


def end(session: Session, reason: str) -> None:
    """Frees a session whose agent is not running. Later uses are told `reason`."""
    global _current, _not_running
    with _lock:
        if _current is not session:
            return
        _current, _not_running = None, reason
    try:
        session.close_communicators()
    finally:
        _close(session.agent)
        for part in list(session.parts.values()):
            part.close()


def _close(agent: _native.Agent) -> None:
    closer = threading.Thread(target=agent.close, name="rankwire-close", daemon=True)
    try:
        closer.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return
    closer.join(_CLOSE_WAIT)


def _after_fork() -> None:
    global _current, _not_running, _lock  # noqa: PLW0603
    _lock = threading.Lock()
    if _current is not None:
        _current = None
        _not_running = (
            "this process was forked while an agent was live, so it cannot use Rankwire: fork "
            "before init() or after shutdown(), or spawn the process instead"
        )


def _at_exit() -> None:
    if _current is None:
        return
    _current.close_communicators()  # No watchdog may be calling NCCL while the process unloads it.
    # After an exception, its traceback is the better explanation.
    if not hasattr(sys, "last_value") and _others_are_running(_current.agent):
        _native.warn("exiting without rankwire.shutdown(): to the others, this worker is lost")


def _others_are_running(agent: _native.Agent) -> bool:
    return sum(state in {"RUNNING", "STALLED"} for *_, state, _group in agent.workers()) > 1


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_native.stop_callbacks)
atexit.register(_at_exit)
