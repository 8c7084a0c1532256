"""A contender's job of two workers, which this process watches and disturbs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from tools.dev.process import DevError

T = TypeVar("T")

OURS, TORCHRUN, TORCHFT = "rankwire", "torchrun", "torchft"
WORKERS = 2

_TIMEOUT = 180
_MODULE = sys.executable, "-m"
_LAUNCHERS = {
    OURS: (*_MODULE, *f"rankwire run -n {WORKERS} --elastic --max-restarts 100".split()),
    TORCHRUN: (
        *(*_MODULE, "torch.distributed.run", f"--nproc-per-node={WORKERS}", "--max-restarts=100"),
        *("--master-addr=127.0.0.1", "--no-python"),
    ),
    TORCHFT: (),
}


class Event(NamedTuple):
    kind: str
    step: int
    pid: int
    time: float


class Job:
    def __init__(self, launcher: subprocess.Popen[bytes], folder: Path) -> None:
        self._launcher, self._folder = launcher, folder

    def events(self, kind: str | None = None, after: float = 0) -> list[Event]:
        lines = (self._folder / "events").read_text().split("\n")[:-1]
        found = (Event(a, int(b), int(c), float(d)) for a, b, c, d in map(str.split, lines))
        return [each for each in found if kind in (None, each.kind) and each.time > after]

    def wait_for(self, find: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _TIMEOUT
        while not (found := find()):
            if self._launcher.poll() is not None or time.monotonic() > deadline:
                raise DevError(f"the job is stuck:\n{(self._folder / 'log').read_text()[-4000:]}")
            time.sleep(0.05)
        return found

    def await_steps(self, count: int) -> list[Event]:
        """Returns each worker's events for that many more steps."""
        start = time.monotonic()
        self.wait_for(lambda: len(self.events("step", start)) >= count * WORKERS)
        return self.events("step", start)

    def kill_worker(self, which: int) -> float:
        """Returns when. `which` counts the live workers by their age."""
        live = dict.fromkeys(each.pid for each in reversed(self.events("step")))
        os.kill(sorted(list(live)[:WORKERS])[which], signal.SIGKILL)
        return time.monotonic()


@contextlib.contextmanager
def started(contender: str, state_size: int, *, spare: bool) -> Iterator[Job]:
    """It has done its first steps, and its spare is ready."""
    spares = ("--spares", "1") if spare and contender == OURS else ()
    command = [*_LAUNCHERS[contender], *spares, *_MODULE, f"bench.recovery.with_{contender}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "events").touch()
        variables = {"EVENTS": str(folder / "events"), "STATE_SIZE": str(state_size)}
        with (folder / "log").open("wb") as log:
            launcher = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        job = Job(launcher, folder)
        try:
            job.wait_for(lambda: len(job.events("ready")) >= WORKERS + spare)
            job.await_steps(4)
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
            # torchrun's workers have sessions of their own.
            for each in job.events("ready")[-WORKERS:] if contender == TORCHRUN else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(each.pid, signal.SIGKILL)
