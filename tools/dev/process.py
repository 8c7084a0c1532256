"""Running other programs, and saying what went wrong."""

from __future__ import annotations

import os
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


def checkout_files(paths: Command = ()) -> list[str]:
    """Returns the files under these paths, committed or not, that Git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    return sorted({name for name in output(command).split("\0") if (ROOT / name).is_file()})


# The variables by which a user or a launcher places a process in a job.
_JOB_PREFIXES = (
    "RANKWIRE_",
    "PADDLE_",
    "SLURM_",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "TORCHELASTIC_",
    "FLAGS_",
)
_JOB_NAMES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def isolated_environment(config_home: Path) -> dict[str, str]:
    """Returns our environment without any job, gRPC tuning or secret of the user's."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith((*_JOB_PREFIXES, "GRPC_")) and name not in _JOB_NAMES
    }
    return {**env, "XDG_CONFIG_HOME": str(config_home)}
