"""A host for each worker, as network namespaces on one bridge, and the faults of that network.

The namespaces have no names and no way out, and end with the processes that hold them.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.faults.job import await_ready, running
from bench.frameworks import ip_program, private
from tools.dev.process import DevError, output

# `ss --kill` succeeds without effect where the kernel lacks CONFIG_INET_DIAG_DESTROY.
_TRY_RESET = """
import socket, subprocess, sys
listener = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(listener.getsockname())
subprocess.run([sys.argv[1], "--kill", "--tcp", "state", "established"], check=True)
if not near.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
    sys.exit("this kernel cannot reset a connection with `ss --kill`")
"""


class Connection(NamedTuple):
    """Its ends, as "host:port"."""

    local: str
    peer: str

    def ports(self) -> list[int]:
        return [int(end.rpartition(":")[2]) for end in self]


def _iproute2(program: str) -> str:
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or program


def why_unavailable() -> str | None:
    try:
        output([*private(), sys.executable, "-c", _TRY_RESET, _iproute2("ss")])
        links = '"$0" link add type bridge && "$0" link add type veth'
        output([*private(), "nsenter", "sh", "-c", links, ip_program()])
    except DevError as error:
        return str(error).splitlines()[-1]
    return None


class _Namespace:
    def __init__(self, unshare: Sequence[str], stack: ExitStack) -> None:
        holder = stack.enter_context(running([*unshare, "sh", "-c", "echo ready; cat"], os.environ))
        # Once it answers it has left our namespace, and `enter` cannot lead to the real network.
        await_ready(holder)
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net"]
        self.enter.append("--preserve-credentials")

    def ip(self, *commands: str) -> None:
        batch = ("sh", "-c", 'printf "%s\\n" "$@" | "$0" -batch -', ip_program())
        output([*self.enter, *batch, *commands])


class Host(_Namespace):
    def __init__(self, bridge: _Namespace, number: int, stack: ExitStack) -> None:
        super().__init__([*bridge.enter, "unshare", "--net"], stack)
        self.address, self.port = f"192.0.2.{number}", f"port{number}"
        bridge.ip(
            f"link add {self.port} type veth peer name eth0 netns {self.pid}",
            f"link set {self.port} master switch up",
        )
        self.ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def bytes_sent(self) -> int:
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2]
        return int(counters.split()[8])

    def _established(self, *words: str) -> list[Connection]:
        # With a state, `ss` prints the two queues and the two ends.
        listed = output([*self.enter, _iproute2("ss"), "-Htn", "state", "established", *words])
        return sorted(Connection(*line.split()[2:4]) for line in listed.splitlines())

    def connections(self) -> list[Connection]:
        return self._established()

    def reset(self, connections: Iterable[Connection]) -> list[Connection]:
        """Aborts this host's end of each, which sends the other a reset. Returns those it found."""
        wanted = " or ".join(f"( src {each.local} and dst {each.peer} )" for each in connections)
        return self._established("--kill", wanted) if wanted else []


class Network:
    def __init__(self, hosts: int, stack: ExitStack) -> None:
        self._bridge = _Namespace(private(), stack)
        self._bridge.ip("link add switch type bridge", "link set switch up")
        self.hosts = [Host(self._bridge, number, stack) for number in range(1, hosts + 1)]

    def shape(self, host: Host, megabits: float) -> None:
        """Limits the host's link to that rate in each direction, with a queue of 20 ms."""
        # A burst below the 64 KiB of an offloaded segment would have the kernel split each.
        tbf = ("root", "tbf", "rate", f"{megabits}mbit", "burst", "128kb", "latency", "20ms")
        for end, device in ((host, "eth0"), (self._bridge, host.port)):
            output([*end.enter, _iproute2("tc"), "qdisc", "replace", "dev", device, *tbf])

    @contextmanager
    def cut(self, hosts: Sequence[Host]) -> Iterator[None]:
        """Cuts one host off from all, or several from each other. Packets vanish with no error."""
        cut, mend = "nomaster", "master switch"
        if len(hosts) > 1:
            cut, mend = (f"type bridge_slave isolated {state}" for state in ("on", "off"))
        self._bridge.ip(*(f"link set {host.port} {cut}" for host in hosts))
        yield
        self._bridge.ip(*(f"link set {host.port} {mend}" for host in hosts))
