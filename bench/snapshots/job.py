"""A job of forked ranks that run what this process tells them, so that it can disturb any."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any

from bench.chaos.network import Host, Network
from bench.frameworks import enter_network
from bench.processes import free_address
from bench.python.jobs import fork
from tools.dev.process import DevError

_TIMEOUT = 120


def _serve(parent: Connection, host: Host | None) -> None:
    if host is not None:
        enter_network(f"/proc/{host.pid}/ns/net")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    while True:
        function, args = parent.recv()
        parent.send(function(*args))


class Job:
    """With no `hosts`, every rank is in this process's own network namespace."""

    def __init__(self, size: int, stack: ExitStack, hosts: Sequence[Host] = ()) -> None:
        # Or each rank's first full collection would copy every page of the frameworks' objects.
        gc.freeze()
        sys.stdout.flush()
        self.ranks, self.hosts = range(size), hosts
        self.master = f"{hosts[0].address}:29500" if hosts else free_address()
        self._pipes: list[Connection] = []
        self._pids: list[int] = []
        for rank in self.ranks:
            ours, theirs = fork.Pipe()
            child = fork.Process(target=_serve, args=(theirs, hosts[rank] if hosts else None))
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            theirs.close()
            assert child.pid
            self._pipes.append(stack.enter_context(ours))
            self._pids.append(child.pid)

    def start(self, ranks: Iterable[int], function: Callable[..., object], *args: object) -> None:
        for rank in ranks:
            self._pipes[rank].send((function, args))

    def result(self, rank: int) -> Any:
        if not self._pipes[rank].poll(_TIMEOUT):
            raise DevError(f"rank {rank} did not answer in {_TIMEOUT} s")
        try:
            return self._pipes[rank].recv()
        except EOFError:
            raise DevError(f"rank {rank} failed") from None

    def run(
        self, ranks: Sequence[int], function: Callable[..., object], *args: object
    ) -> dict[int, Any]:
        self.start(ranks, function, *args)
        return {rank: self.result(rank) for rank in ranks}

    def join(self, function: Callable[[int, int, str], None]) -> None:
        """`function` takes the rank, the job's size and the address of rank 0."""
        for rank in self.ranks:
            self.start([rank], function, rank, len(self.ranks), self.master)
        for rank in self.ranks:
            self.result(rank)

    def signal(self, rank: int, number: int) -> None:
        os.kill(self._pids[rank], number)


@contextmanager
def on_this_host(size: int) -> Iterator[Job]:
    with ExitStack() as stack:
        yield Job(size, stack)


@contextmanager
def on_hosts(size: int, megabits: float | None) -> Iterator[tuple[Job, Network]]:
    """A host for each rank. With no rate, the links are as quick as the cores."""
    with ExitStack() as stack:
        network = Network(size, stack)
        if megabits is not None:
            for host in network.hosts:
                network.shape(host, megabits)
        yield Job(size, stack, network.hosts), network
