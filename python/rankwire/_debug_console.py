"""`breakpoint()` in a job: the console that joins pdb to `rankwire debug`, or to standard input.

A request of the command (cli/debug.c) is a letter, an id of 16 bytes that it chose, and a line:

    A  attach, in place of any other command      L  here is a line of input
    P  send more output                           E  the input has ended

The reply is a letter for the worker's state, and output:

    >  it waits for a line     r  it runs, and pdb may stop it again     d  the command is to go
    .  it runs what was typed  c  it runs, and pdb has no breakpoints
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rankwire import _native, _process_state

# gRPC's status codes.
_OK, _PERMISSION_DENIED, _FAILED_PRECONDITION, _ABORTED = 0, 7, 9, 10
_OFF = "this worker has allow_pickle=False, which turns `rankwire debug` off"
# In seconds: how long a request waits for news; the silence after which a command counts as gone;
# and how long other stopped threads leave the prompt to one that is stepping.
_POLL, _SILENCE, _STEP = 0.5, 2.0, 5.0
# In characters: the output in one reply, and the backlog past which it is dropped.
_REPLY, _BACKLOG = 8 * 1024, 16 * 1024 * 1024


class Console:
    """The input and output of a worker's pdb. Threads that have stopped take turns at it."""

    def __init__(
        self, session: _process_state.Session, debugger_on: Callable[[Console], Callable[..., Any]]
    ) -> None:
        self._session, self._debugger_on = session, debugger_on
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self.closed = False
        self.owner: int | None = None  # The thread whose turn it is.
        self._stepper, self._stepper_until = 0, 0.0
        self._stopped: set[int] = set()
        self._traced: set[int] = set()  # They run, and pdb may stop them again.
        self._where: Callable[[], str] = str
        self._reading = False
        self._prompt = ""  # The last line of output.
        self._line: str | None = None
        self._command: bytes | None = None  # The id of the one that is attached.
        self._heard = 0.0
        self._output = ""
        self._told = self._knows = b""  # The state in the last reply; in the last confirmed one.
        self._stdin: Any = None  # None where nobody can type.
        self._stdout = sys.stdout
        self._hook = functools.partial(session.agent.call_chosen, self._choose_debugger)
        session.agent.serve_debugger(self._serve)
        if sys.breakpointhook is sys.__breakpointhook__:
            sys.breakpointhook = self._hook

    def close(self) -> None:
        if sys.breakpointhook is self._hook:
            sys.breakpointhook = sys.__breakpointhook__
        self.closed = True

    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has no thread that serves the command."""
        return os.getpid() != self._pid

    def _choose_debugger(self) -> Callable[..., Any]:
        chosen = "" if sys.flags.ignore_environment else os.environ.get("PYTHONBREAKPOINT", "")
        in_job = _process_state.peek() is self._session and self._session.agent.debug_flags()
        if not in_job or chosen not in {"", "pdb.set_trace"}:
            return sys.__breakpointhook__
        if not self._session.allow_pickle:
            _native.warn(f"breakpoint() reads standard input: {_OFF}")
            return sys.__breakpointhook__
        if self.owner == threading.get_ident():  # In code that was called from the prompt.
            return lambda **_: None
        return self._debugger_on(self)

    def _wait(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Needs the lock. A handler or callback gives up its slot meanwhile."""
        if not condition():
            self._changed.release()
            try:
                _native.run_blocking(functools.partial(self._wait_unlocked, condition, timeout))
            finally:
                self._changed.acquire()

    def _wait_unlocked(self, condition: Callable[[], object], timeout: float | None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout)

    def _is_attached(self) -> bool:
        return self._command is not None and time.monotonic() < self._heard + _SILENCE

    def _announce(self, place: str) -> None:
        with contextlib.suppress(Exception):  # The agent may be closing.
            name = self._session.agent.worker()[0]
            words = ["rankwire", "debug"]
            for flag, value in (self._session.agent.debug_flags() or {}).items():
                if value:
                    words += [flag] if flag == "--insecure" else [flag, value]
            words += ["--", name] if name.startswith("-") else [name]
            text = f"rankwire: {name} has stopped at {place}; attach with: {shlex.join(words)}"
            # Not through the log, whose level could hide why the job waits.
            os.write(2, "".join(c if c.isprintable() else "?" for c in text).encode() + b"\n")

    @contextlib.contextmanager
    def turn(self, place: str, where: Callable[[], str], first: bool) -> Iterator[None]:
        """Holds the job, and gives the console to this thread. `first` is for a `breakpoint()`."""
        me = threading.get_ident()

        def is_free() -> bool:
            yielded = self._stepper in {0, me} or time.monotonic() > self._stepper_until
            return self.owner is None and yielded

        self._session.agent.set_breakpoint(True)
        try:
            with self._changed:
                self._stopped.add(me)
                if first or not (self._is_attached() or self._stdin):
                    self._announce(place)
                while not is_free():
                    self._wait(is_free, _POLL)
                self.owner, self._where = me, where
                self._stdin, self._stdout = _usable_stdin(), sys.stdout
            yield
        finally:
            self._session.agent.set_breakpoint(False)
            self.let_go(traced=sys.gettrace() is not None)

    def let_go(self, traced: bool) -> None:
        """This thread runs on. It waits until the command knows, since the process may exit."""
        me = threading.get_ident()
        with self._changed:
            self._stopped.discard(me)
            (self._traced.add if traced else self._traced.discard)(me)
            if self.owner == me or self._stepper == me:
                self._stepper, self._stepper_until = me * traced, time.monotonic() + _STEP
            if self.owner == me:
                self.owner, self._knows = None, b""
            self._changed.notify_all()
            if self._is_attached() and not self.closed:
                self._wait(lambda: self._knows in {b"r", b"c"} or self.owner, _SILENCE)

    def write(self, text: str) -> None:
        with self._changed:
            self._prompt = (self._prompt + text).rpartition("\n")[2][-_REPLY:]
            if self._command is not None and len(self._output) < _BACKLOG:
                self._output += text
            local = self._stdin is not None and (self.closed or not self._is_attached())
        if local and self._stdout is not None:
            self._stdout.write(text)
            self._stdout.flush()

    def readline(self) -> str:
        """Waits for a line from the command or from standard input, whichever has one first."""
        typed = "" if self._stdin is None else _read_buffered(self._stdin)
        with self._changed:
            self._reading = True
            self._changed.notify_all()
        try:
            while not typed.endswith("\n"):
                with self._changed:
                    self._wait(lambda: self._line is not None, 0.02 if self._stdin else _POLL)
                    if self._line is not None:
                        return self._line
                if self._stdin is None and self.closed:
                    return ""
                if self._stdin is not None and select.select([self._stdin], [], [], 0)[0]:
                    typed += self._stdin.readline()
                    if typed or self._stdin.isatty():
                        break
                    self._stdin = None
            self._command = None
            return typed
        except KeyboardInterrupt:
            if self._stdin is None:  # It is for the job, and pdb would swallow it.
                raise SystemExit(130) from None
            raise
        finally:
            with self._changed:
                self._reading, self._line, self._prompt = False, None, ""

    def detach(self) -> bool:
        """Sends the command away. Returns False if there is none."""
        with self._changed:
            attached, self._command = self._command is not None, None
            if attached:
                self._told = b"d"
                self._changed.notify_all()
            return attached

    def _state(self) -> bytes:
        if self.owner is not None:
            return b">" if self._reading and self._line is None else b"."
        return b"r" if self._traced or self._stopped else b"c"

    def _serve(self, request: bytes) -> tuple[int, bytes]:
        kind, command, line = request[:1], request[1:17], request[17:].decode(errors="replace")
        if not self._session.allow_pickle:
            return _PERMISSION_DENIED, _OFF.encode()
        with self._changed:
            if kind == b"A":
                if self._state() == b"c":
                    return _FAILED_PRECONDITION, b"this worker does not wait in breakpoint()"
                self._command, self._told = command, b""
                self._output = "" if self.owner is None else self._where() + self._prompt
            if command == self._command:
                self._heard, self._knows = time.monotonic(), self._told
                if kind in {b"L", b"E"} and self._state() == b">":
                    self._line = line
                self._changed.notify_all()
                self._wait(lambda: command != self._command or self._has_news(), _POLL)
            if command != self._command:
                if self._command is None and self._told == b"d":
                    return _OK, b"d\n"
                return _ABORTED, b"another `rankwire debug`, or standard input, has taken over"
            output, self._output = self._output[:_REPLY], self._output[_REPLY:]
            self._heard, self._told = time.monotonic(), b"." if self._output else self._state()
            return _OK, self._told + output.encode(errors="backslashreplace")

    def _has_news(self) -> bool:
        state = self._state()
        return len(self._output) >= _REPLY or state == b">" or state not in {b".", self._told}


def _usable_stdin() -> Any:
    """Standard input, unless it is closed, or is /dev/null as the launcher's other ranks have."""
    try:
        is_null = os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull))
    except (AttributeError, OSError, ValueError):
        return None
    return None if is_null else sys.stdin


def _read_buffered(stdin: Any) -> str:
    """A line, or its start, that Python has read ahead and that `select` therefore cannot see."""
    # For a moment the descriptor is /dev/null. O_NONBLOCK would affect the launcher's terminal too.
    number = stdin.fileno()
    inheritable, saved = os.get_inheritable(number), os.dup(number)
    try:
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), number)
        return str(stdin.readline())
    finally:
        os.dup2(saved, number, inheritable)
        os.close(saved)
