"""Python's debugger, on the console of `_debug_console`."""

from __future__ import annotations

import contextlib
import io
import linecache
import pdb
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankwire._debug_console import Console


class _Stream:
    """A standard stream that is the console for the thread at the prompt, and for no other."""

    def __init__(self, console: Console, original: Any) -> None:
        self._console, self._original = console, original
        self._prompt = _ConsoleStream(console)

    def __getattr__(self, name: str) -> Any:
        at_prompt = self._console.owner == threading.get_ident()
        return getattr(self._prompt if at_prompt else self._original, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")


class _ConsoleStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, console: Console) -> None:
        self._console = console

    def write(self, text: str) -> int:
        self._console.write(text)
        return len(text)

    def readline(self, _size: int = -1, /) -> str:  # type: ignore[override]
        return self._console.readline()

    def close(self) -> None:
        """`exit()` closes standard input."""


class Debugger(pdb.Pdb):
    def __init__(self, console: Console) -> None:
        super().__init__(stdout=sys.stderr, nosigint=True, skip=["rankwire._debug*", __name__])
        self.use_rawinput = False
        self._console = console
        self._first = True
        self._header: str | None = None

    def break_in(self, *, header: str | None = None, **options: Any) -> None:
        self._header = header
        self.set_trace(sys._getframe().f_back, **options)

    def _where(self) -> str:
        frame = self.curframe
        if frame is None:
            return ""
        path, number = frame.f_code.co_filename, frame.f_lineno
        source = linecache.getline(path, number).strip()
        return f"> {path}({number}){frame.f_code.co_name}()\n" + (source and f"-> {source}\n")

    @contextlib.contextmanager
    def _stop(self, frame: FrameType) -> Iterator[None]:
        console, thread = self._console, threading.current_thread()
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if thread is not threading.main_thread():
            place += f" in {thread.name}"
            self.prompt = f"(Pdb {thread.name}) "
        first, self._first = self._first, False
        with console.turn(place, self._where, first):
            saved = sys.stdin, sys.stdout, sys.stderr
            streams: list[Any] = [_Stream(console, each) for each in saved]
            sys.stdin, sys.stdout, sys.stderr = streams
            self.stdin, self.stdout = streams[:2]
            try:
                if first and self._header is not None:
                    self.message(self._header)
                yield
            finally:
                sys.stdin, sys.stdout, sys.stderr = saved

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if self.stop_here(frame):
            with self._stop(frame):
                super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        with self._stop(frame):
            super().user_line(frame)

    user_opcode = user_line

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        with self._stop(frame):
            super().user_return(frame, return_value)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        with self._stop(frame):
            super().user_exception(frame, exc_info)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._console.is_inherited():
            sys.settrace(None)
            return None
        try:
            result = super().trace_dispatch(frame, event, arg)
        except BaseException:  # Python stops tracing.
            self._console.let_go(traced=False)
            raise
        # A pool's thread goes on to other work, such as serving this debugger.
        if event == "return" and frame.f_back is None:
            sys.settrace(None)
            self._console.let_go(traced=False)
        return result

    def onecmd(self, line: str) -> bool:
        if line == "EOF" and self._console.closed:
            self.clear_all_breaks()
            self.commands_defining = False
            line = "continue"
        elif line == "EOF" and self._console.detach():
            return False
        return super().onecmd(line)

    def do_interact(self, arg: str) -> None:
        with contextlib.suppress(SystemExit):  # Before Python 3.13, `exit()` ended the program.
            super().do_interact(arg)
