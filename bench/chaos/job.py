"""The soak's job, and the things that are done to it."""

from __future__ import annotations

import random
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench.chaos import journal
from bench.chaos.network import Connection, Host, Network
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
# The longest that a job is promised to outlast.
LONGEST_CUT = HEARTBEAT_TIMEOUT - 1
MOST_RESETS_IN_A_ROW = 4
LONGEST_BEFORE_RESET = 0.1

# On a network, these ports tell what a connection is for. Each life listens on one of its own.
COORDINATOR_PORT = 9999
WORKER_PORTS = range(10_000, 30_000)
CONTROL, CALLS, BULK = "control streams", "calls' streams", "bulk connections"

# Of a worker's output, for a failure's message. A sanitizer's report is long.
SHOWN_IF_FAILED, SHOWN_IF_RUNNING = 20_000, 1_500

Process = subprocess.Popen[str]


def _tell(processes: Iterable[Process], command: str) -> None:
    """The commands are those of worker.c."""
    for process in processes:
        assert process.stdin
        if process.poll() is not None:
            raise DevError(f"{process.args!r} ended with status {process.returncode}")
        process.stdin.write(command)
        process.stdin.flush()


def _purpose(connection: Connection) -> str:
    if COORDINATOR_PORT in connection.ports():
        return CONTROL
    return CALLS if any(port in WORKER_PORTS for port in connection.ports()) else BULK


class Job:
    """On loopback if it has no `network`. `pace` scales the length of cuts and short freezes."""

    def __init__(
        self, program: Path, seed: int, folder: Path, network: Network | None, pace: float
    ) -> None:
        self.journal = folder / "journal"
        self.journal.touch()
        self.losses: list[journal.Loss] = []
        self.network_faults: list[journal.NetworkFault] = []
        self.resets: Counter[str] = Counter()
        self.workers: dict[int, Process] = {}
        self._command = [str(program), str(self.journal), str(seed)]
        self._folder, self._network, self._pace = folder, network, pace
        self._hosts = network.hosts if network else []
        self._env = isolated_environment(folder)
        self._address = (
            f"{self._hosts[0].address}:{COORDINATOR_PORT}" if network else free_address()
        )
        self._lives: dict[int, int] = {}
        self._owners: dict[int, ExitStack] = {}
        # By life: those that have not yet ended as they were meant to.
        self._processes: dict[int, Process] = {}
        self._stack = ExitStack()

    @contextmanager
    def started(self) -> Iterator[None]:
        """A failure inside gets the workers' own output added to its message."""
        with self._stack:
            try:
                for worker in range(len(TRANSPORTS)):
                    self._start(worker)
                self._await_all()
                yield
            except (DevError, BrokenPipeError) as error:
                raise DevError("\n".join([str(error), *self._last_words()])) from error

    def _log(self, life: int) -> Path:
        return self._folder / f"life{life}.log"

    def _last_words(self) -> Iterator[str]:
        for life, process in self._processes.items():
            # Its pipes close a moment before it has a status.
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            status = process.returncode
            state = "still runs" if status is None else f"ended with status {status}"
            shown = SHOWN_IF_FAILED if status else SHOWN_IF_RUNNING
            yield f"--- life {life} {state}; the end of its output:"
            yield self._log(life).read_text(errors="replace")[-shown:].rstrip()

    def error_messages(self) -> dict[str, str]:
        """By "call N of life M", for each call with an error that its plan does not explain."""
        logs = "".join(log.read_text(errors="replace") for log in self._folder.glob("life*.log"))
        return dict(re.findall(r"^(call \d+ of life \d+): (.*)", logs, re.MULTILINE))

    def _start(self, worker: int) -> None:
        life = self._lives[worker] = max(self._lives.values(), default=-1) + 1
        command = [*self._command, str(life)]
        env = self._env | place(self._address, worker, len(TRANSPORTS))
        env["RANKWIRE_TRANSPORT"] = TRANSPORTS[worker]
        env["RANKWIRE_HEARTBEAT_TIMEOUT"] = str(HEARTBEAT_TIMEOUT)
        env["RANKWIRE_LOG"] = "info"
        if self._network:
            host = self._hosts[worker]
            command = [*host.enter, *command]
            env["RANKWIRE_LISTEN"] = f"{host.address}:{WORKER_PORTS[life % len(WORKER_PORTS)]}"
        owner = self._owners[worker] = self._stack.enter_context(ExitStack())
        with self._log(life).open("wb") as log:
            process = owner.enter_context(running(command, env, log))
        self.workers[worker] = self._processes[life] = process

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
        del self._processes[life]

    def kill(self, chance: random.Random) -> None:
        self._replace(chance, signal.SIGKILL)

    def freeze_until_lost(self, chance: random.Random) -> None:
        """The victim wakes before or after its replacement has joined, and goes on calling."""
        self._replace(chance, signal.SIGSTOP)

    def freeze_briefly(self, chance: random.Random) -> None:
        victim = self.workers[chance.randrange(len(TRANSPORTS))]
        victim.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(0, LONGEST_SHORT_FREEZE) * self._pace)
        victim.send_signal(signal.SIGCONT)

    @contextmanager
    def _network_fault(self, name: str) -> Iterator[None]:
        begin = journal.now()
        yield
        self.network_faults.append(journal.NetworkFault(name, begin, journal.now()))

    def _reset(self, host: Host, chance: random.Random) -> None:
        """One of its connections, about half, or all."""
        # The number of connections varies, and must not change what the seed draws next.
        own = random.Random(chance.random())
        found = host.connections()
        count = min(own.choice([1, (len(found) + 1) // 2, len(found)]), len(found))
        with self._network_fault(f"a reset on {host.address}"):
            self.resets.update(map(_purpose, host.reset(own.sample(found, count))))

    def reset_connections(self, chance: random.Random) -> None:
        """In quick succession, so that a reset also meets the recovery from the last."""
        self.step("b")
        for _ in range(chance.randint(1, MOST_RESETS_IN_A_ROW)):
            time.sleep(chance.uniform(0, LONGEST_BEFORE_RESET))
            self._reset(chance.choice(self._hosts), chance)

    def cut_links(self, chance: random.Random, *, reset: bool = False) -> None:
        assert self._network
        hosts = chance.sample(self._hosts, chance.choice([1, 1, 2, len(self._hosts)]))
        length = chance.uniform(0, LONGEST_CUT) * self._pace
        # Before and after, or this silence and that of another fault could add up to a true loss.
        self.step("w")
        self.step("b")
        end = time.monotonic() + length
        name = f"a cut of {', '.join(host.address for host in hosts)}"
        with self._network_fault(name), self._network.cut(hosts):
            if reset:
                self._reset(hosts[0], chance)
            time.sleep(max(0, end - time.monotonic()))
        self.step("w")

    def reset_during_cut(self, chance: random.Random) -> None:
        """The resets are lost, so the other ends believe that they are still connected."""
        self.cut_links(chance, reset=True)

    def shut_down(self) -> None:
        """After a pause."""
        _tell(self.workers.values(), "s")
        for process in self.workers.values():
            finish(process)
