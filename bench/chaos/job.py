"""The soak's job, and the things that are done to it."""

from __future__ import annotations

import random
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from bench.chaos import journal
from bench.faults.job import await_ready, place, running
from bench.processes import finish, free_address
from tools.dev.process import DevError, isolated_environment

# By worker. Two that both have "auto" use shared memory, and any other pair gRPC.
TRANSPORTS = ("auto", "auto", "grpc", "auto", "grpc")
# These are never lost, and their lives have the same numbers. The first hosts the coordinator.
STEADY = range(3)
MORTAL = range(len(STEADY), len(TRANSPORTS))
HEARTBEAT_TIMEOUT = 3
LONGEST_SHORT_FREEZE = HEARTBEAT_TIMEOUT / 3

Process = subprocess.Popen[str]


def _tell(processes: Iterable[Process], command: str) -> None:
    """The commands are those of worker.c."""
    for process in processes:
        assert process.stdin
        if process.poll() is not None:
            raise DevError(f"{process.args!r} ended with status {process.returncode}")
        process.stdin.write(command)
        process.stdin.flush()


class Job:
    def __init__(self, program: Path, seed: int, folder: Path, stack: ExitStack) -> None:
        self.journal = folder / "journal"
        self.journal.touch()
        self.losses: list[journal.Loss] = []
        self.workers: dict[int, Process] = {}
        self._command = [str(program), str(self.journal), str(seed)]
        self._env = isolated_environment(folder)
        self._address = free_address()
        self._lives: dict[int, int] = {}
        self._owners: dict[int, ExitStack] = {}
        self._stack = stack
        for worker in range(len(TRANSPORTS)):
            self._start(worker)
        self._await_all()

    def _start(self, worker: int) -> None:
        life = self._lives[worker] = max(self._lives.values(), default=-1) + 1
        env = self._env | place(self._address, worker, len(TRANSPORTS))
        env["RANKWIRE_TRANSPORT"] = TRANSPORTS[worker]
        env["RANKWIRE_HEARTBEAT_TIMEOUT"] = str(HEARTBEAT_TIMEOUT)
        owner = self._owners[worker] = self._stack.enter_context(ExitStack())
        self.workers[worker] = owner.enter_context(running([*self._command, str(life)], env))

    def _await_all(self) -> None:
        for process in self.workers.values():
            await_ready(process)

    def step(self, command: str) -> None:
        _tell(self.workers.values(), command)
        self._await_all()

    def _replace(self, chance: random.Random, blow: signal.Signals) -> None:
        worker = chance.choice(MORTAL)
        wakes_early = chance.random() < 0.5
        victim, life = self.workers.pop(worker), self._lives[worker]
        killed = blow == signal.SIGKILL
        with self._owners[worker]:
            begin = journal.now()
            victim.send_signal(blow)
            self.step("l")
            if wakes_early:
                victim.send_signal(signal.SIGCONT)
            _tell(self.workers.values(), "r")
            self._start(worker)
            self._await_all()
            self.losses.append(journal.Loss(worker, life, begin, journal.now(), killed))
            if not killed:
                victim.send_signal(signal.SIGCONT)
                _tell([victim], "q")
                finish(victim)
            elif victim.wait() != -blow:
                raise DevError(f"life {life} had already ended, with status {victim.returncode}")

    def kill(self, chance: random.Random) -> None:
        self._replace(chance, signal.SIGKILL)

    def freeze_until_lost(self, chance: random.Random) -> None:
        """The victim wakes before or after its replacement has joined, and goes on calling."""
        self._replace(chance, signal.SIGSTOP)

    def freeze_briefly(self, chance: random.Random) -> None:
        victim = self.workers[chance.randrange(len(TRANSPORTS))]
        victim.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(0, LONGEST_SHORT_FREEZE))
        victim.send_signal(signal.SIGCONT)

    def shut_down(self) -> None:
        """After a pause."""
        _tell(self.workers.values(), "s")
        for process in self.workers.values():
            finish(process)
