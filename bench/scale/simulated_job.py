"""A job of simulated workers, in a few processes of simulated_workers.c."""

from __future__ import annotations

import json
import select
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.dev.process import DevError

STEP_TIMEOUT = 180


class StepError(DevError):
    """A member's request failed, or its session ended."""


@dataclass(frozen=True)
class Step:
    """What each process said of one step."""

    start: float
    answers: Sequence[Mapping[str, Any]]

    def most(self, key: str) -> float:
        return float(max(answer[key] for answer in self.answers))

    def total(self, key: str) -> float:
        return float(sum(answer[key] for answer in self.answers))

    def until(self, milestone: str) -> float:
        """Seconds from the start until the last member got there."""
        return self.most(f"last_{milestone}") - self.start


class _Process:
    def __init__(self, child: subprocess.Popen[bytes], ranks: range) -> None:
        self.child, self.ranks = child, ranks
        self._unread = b""

    def tell(self, command: str) -> None:
        assert self.child.stdin
        self.child.stdin.write(f"{command}\n".encode())

    def read_line(self) -> bytes:
        assert self.child.stdout
        while b"\n" not in self._unread:
            if not select.select([self.child.stdout], [], [], STEP_TIMEOUT)[0]:
                raise DevError(f"the members of {self.ranks} did not answer in {STEP_TIMEOUT} s")
            if not (more := self.child.stdout.read(1 << 16)):
                raise DevError(f"the members of {self.ranks} failed; see the messages above")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return line


class Members:
    """One process for each of `shares`, which lie end to end from rank 0. `stack` ends them."""

    def __init__(
        self,
        stack: ExitStack,
        program: Path,
        coordinators: Sequence[str],
        shares: Sequence[range],
        env: Mapping[str, str],
    ) -> None:
        self.size = shares[-1].stop
        self._processes = []
        self._lost: set[int] = set()
        for ranks in shares:
            place = (program, ",".join(coordinators), self.size, ranks.start, len(ranks))
            pipe = subprocess.PIPE
            child = subprocess.Popen(list(map(str, place)), 0, stdin=pipe, stdout=pipe, env=env)
            stack.enter_context(child)
            stack.callback(child.kill)
            self._processes.append(_Process(child, ranks))
        self._await_ready()

    @property
    def false_losses(self) -> int:
        """The ranks that any member has heard to be lost, though they were not killed."""
        return sum(rank < self.size for rank in self._lost)

    def _await_ready(self) -> None:
        for process in self._processes:
            if process.read_line() != b"ready":
                raise DevError(f"the members of {process.ranks} did not get ready")

    def _tell(self, command: str) -> None:
        for process in self._processes:
            process.tell(command)

    def _collect(self, what: str, start: float) -> Step:
        step = Step(start, [json.loads(process.read_line()) for process in self._processes])
        self._lost.update(*(answer["lost"] for answer in step.answers))
        if failures := step.total("failures"):
            raise StepError(f"{what} failed for {failures:,.0f} of {self.size:,} members")
        return step

    def _take(self, command: str) -> Step:
        start = time.monotonic()
        self._tell(command)
        return self._collect(command, start)

    def form(self) -> Step:
        return self._take(f"form {self.size}")

    def barrier(self) -> Step:
        step = self._take("barrier")
        if min(answer["first_done"] for answer in step.answers) < step.most("last_asked"):
            raise DevError("a member left a barrier before another had arrived")
        return step

    def kill(self, processes: int) -> Step:
        """Kills the last processes, and waits until every survivor has heard of all their ranks."""
        self._processes, victims = self._processes[:-processes], self._processes[-processes:]
        first = victims[0].ranks.start
        self._tell(f"listen {first} {self.size - first}")
        self._await_ready()
        self.size = first
        start = time.monotonic()
        for victim in victims:
            victim.child.kill()
        return self._collect("hearing of the loss", start)

    def set_quiet(self, quiet: bool) -> None:
        self._tell(f"quiet {quiet:d}")
        self._await_ready()

    def leave(self) -> Step:
        return self._take("leave")


def split(size: int, parts: int) -> list[range]:
    return [range(size * part // parts, size * (part + 1) // parts) for part in range(parts)]
