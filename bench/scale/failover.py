"""Two coordinators on one real etcd, whose leader is killed, and whose next leader is frozen."""

from __future__ import annotations

import signal
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.processes import free_address
from bench.report import Figures
from bench.scale.simulated_job import Members, split
from bench.scale.testbed import Coordinator, Testbed, wait_until
from bench.scale.trials import PROCESSES, barrier_times, counting_losses
from tools.dev import toolchain

# More members than this, all hanging up at once, leave a coordinator on their cores too little.
MOST_FROZEN = 1_000


def _start_etcd(testbed: Testbed, stack: ExitStack) -> str:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=testbed.folder)))
    clients, peers = f"http://{free_address()}", f"http://{free_address()}"
    settings = {
        "data-dir": folder / "data",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    testbed.spawn(stack, [str(toolchain.etcd() / "bin/etcd"), *flags], folder / "log")
    return clients


def _outage(members: Members, leader: Coordinator, how: signal.Signals) -> float:
    """From the signal until a barrier of all members, begun right after it, has ended."""
    leader.process.send_signal(how)
    seconds = members.barrier().until("done")
    leader.process.kill()
    leader.process.wait()
    return seconds


def trial(testbed: Testbed, ranks: int) -> Figures:
    with ExitStack() as stack:
        etcd = _start_etcd(testbed, stack)

        def start(address: str, role: str) -> Coordinator:
            started = testbed.coordinator(stack, ranks, address, "--etcd", etcd)
            wait_until(lambda: started.has_said(f"rankwire: {role}"), f"a coordinator {role}")
            return started

        first = start(free_address(), "leading")
        second = start(free_address(), "standing by")
        members = testbed.members(stack, [first, second], split(ranks, PROCESSES))
        figures: Figures = {}
        with counting_losses(members, figures):
            figures["etcd_join"] = members.form().until("done")
            figures["etcd_barrier"] = statistics.median(barrier_times(members))
            figures["killed"] = _outage(members, first, signal.SIGKILL)
            if ranks <= MOST_FROZEN:
                start(first.address, "standing by")
                members.barrier()
                figures["frozen"] = _outage(members, second, signal.SIGSTOP)
            members.barrier()
    return figures
