"""Running other programs, and saying what went wrong."""

from __future__ import annotations

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

Command = Sequence["str | Path"]


class DevError(Exception):
    """A failure that is reported as one message, with no traceback."""


def say(message: str) -> None:
    """Prints progress, keeping standard output for results."""
    print(f"dev: {message}", file=sys.stderr, flush=True)


def run(command: Command, env: Mapping[str, str] | None = None) -> int:
    """Runs a command at the top of the checkout and returns its exit status."""
    sys.stdout.flush()
    status = subprocess.run(command, cwd=ROOT, env=env, check=False).returncode
    return status if status >= 0 else 128 - status


def output(command: Command, env: Mapping[str, str] | None = None) -> str:
    """Returns what a command prints; its messages are shown only if it fails."""
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise DevError(f"{shlex.join(map(str, command))} failed:\n{done.stderr.rstrip()}")
    return done.stdout
