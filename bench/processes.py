"""Child processes that report figures, for every suite."""

from __future__ import annotations

import socket
import subprocess

from bench.report import Figures, parse_figures
from tools.dev.process import DevError

TIMEOUT = 60


def finish(child: subprocess.Popen[str]) -> Figures:
    """Closes the child's input, waits for it, and returns the figures that it printed."""
    try:
        text, _ = child.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired as error:
        raise DevError(f"{child.args!r} did not finish in {TIMEOUT} s") from error
    if child.returncode != 0:
        raise DevError(f"{child.args!r} failed with status {child.returncode}")
    return parse_figures(text)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
