"""What `rankwire stack` needs from Python. The rest is in native/stacks.c."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from types import FrameType

from rankwire import _native


def _describe(frames: dict[int, FrameType]) -> bytes:
    """Returns the stacks as faulthandler writes them, but whole, and with the threads' names."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident, innermost in frames.items():
        name = names.get(ident, "")
        # `threading` invents such a name for a thread that it did not start.
        label = f" [{name}]" if name and not name.startswith("Dummy-") else ""
        lines.append(f"Thread {ident:#x}{label} (most recent call first):")
        frame: FrameType | None = innermost
        while frame is not None:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
            frame = frame.f_back
    text = "\n".join(line.replace("\n", "\\x0a").replace("\0", "\\x00") for line in lines)
    return text.encode(errors="backslashreplace")


def _register_dump() -> int:
    """Gives faulthandler a real-time signal that nothing uses, and returns it; or else 0.

    The signal is never sent. Registering it is the only way to get the address of a function that
    writes the stacks without the GIL.
    """
    # Programs take theirs from either end of the range.
    for number in range(signal.SIGRTMAX - 8, signal.SIGRTMIN + 8, -1):
        if _native.signal_is_unused(number):
            faulthandler.register(number, file=2, all_threads=True)
            return number
    return 0


def install() -> None:
    main = threading.main_thread().ident or 0
    folders = os.path.dirname(threading.__file__), os.path.dirname(__file__)
    _native.serve_stacks(_describe, _register_dump, main, *map(os.fsencode, folders))
