"""A job of real processes with default settings, for the suites that disturb one."""

from __future__ import annotations

import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bench.processes import TIMEOUT, free_address
from tools.dev.process import DevError, isolated_environment

WORKERS = 4
# The library's default, in seconds.
HEARTBEAT_TIMEOUT = 5


@dataclass(frozen=True)
class Job:
    address: str
    env: dict[str, str]
    workers: list[subprocess.Popen[str]]


def place(master: str, rank: int, workers: int) -> dict[str, str]:
    return {
        "RANKWIRE_MASTER": master,
        "RANKWIRE_RANK": str(rank),
        "RANKWIRE_WORLD_SIZE": str(workers),
        "RANKWIRE_LOG": "error",
    }


@contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=env, stdin=pipe, stdout=pipe, stderr=log, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def await_ready(worker: subprocess.Popen[str]) -> None:
    assert worker.stdout
    ready = b"ready\n"
    # Unbuffered, so that what follows is left for `finish`.
    pipe = worker.stdout.fileno()
    if not select.select([pipe], [], [], TIMEOUT)[0] or os.read(pipe, len(ready)) != ready:
        raise DevError(f"{worker.args!r} did not get ready")


@contextmanager
def ready_job(*command: str) -> Iterator[Job]:
    """Rank 0 hosts the coordinator: there is no launcher to report an exit."""
    with tempfile.TemporaryDirectory(prefix="rankwire-bench-") as folder, ExitStack() as stack:
        job = Job(free_address(), isolated_environment(Path(folder)), [])
        for rank in range(WORKERS):
            env = job.env | place(job.address, rank, WORKERS)
            job.workers.append(stack.enter_context(running(command, env)))
        for worker in job.workers:
            await_ready(worker)
        yield job
