"""Hosts on one switch, made of network namespaces that have no way out.

Each namespace lives as long as the processes in it, and has no name, so nothing is left behind.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.command import WAIT_LIMIT, assert_no_finding, wait_until, worker

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
TC = shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
PRIVATE = ["unshare", "--user", "--map-root-user", "--net"]


def require_namespaces():
    if not (IP and shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs ip, unshare and nsenter: install iproute2 and util-linux")
    script = f"{IP} link add switch type bridge && {IP} link add type veth"
    probe = subprocess.run(
        [*PRIVATE, "sh", "-c", script], capture_output=True, text=True, check=False
    )
    if probe.returncode != 0:
        pytest.skip(f"cannot make a network namespace with a bridge: {probe.stderr.strip()}")


class Process:
    """A program that takes lines and answers with lines, as the scripted worker does."""

    def __init__(self, command, stem):
        self._output, self._log = stem.with_suffix(".output"), stem.with_suffix(".log")
        self._lines_read = 0
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=log, bufsize=0
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        return self._log.read_text()

    def unread(self):
        return self.output.split("\n")[self._lines_read : -1]

    def tell(self, line):
        self.popen.stdin.write(f"{line}\n".encode())

    def read(self):
        wait_until(lambda: self.popen.poll() is not None or self.unread())
        assert self.unread(), f"it ended without an answer:\n{self.log}"
        line = self.unread()[0]
        self._lines_read += 1
        return line

    def ask(self, line):
        self.tell(line)
        return self.read()

    def finish(self):
        self.popen.stdin.close()
        return self.popen.wait(WAIT_LIMIT)


class Namespace:
    def __init__(self, network, unshare):
        self._network = network
        holder = network.start([*unshare, "cat"])
        # Once it answers it has left our namespace, and `ip` cannot reach the real network.
        assert holder.ask("ready") == "ready"
        self.pid = holder.popen.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net"]
        self.enter.append("--preserve-credentials")

    def ip(self, *commands):
        subprocess.run(
            [*self.enter, IP, "-batch", "-"],
            input="\n".join(commands).encode(),
            timeout=WAIT_LIMIT,
            check=True,
        )

    def shape(self, device, rate):
        """`rate` is as in "80mbit"."""
        command = [*self.enter, TC, "qdisc", "replace", "dev", device, "root", "tbf"]
        command += ["rate", rate, "burst", "128kb", "latency", "50ms"]
        if not TC or subprocess.run(command, check=False).returncode != 0:
            pytest.skip("needs tc, and the kernel's tbf, to make a slow line")

    def start(self, *command):
        return self._network.start([*self.enter, *map(str, command)])


class Host(Namespace):
    def __init__(self, network, switch, number):
        super().__init__(network, [*switch.enter, "unshare", "--net"])
        self._switch, self._port = switch, f"port{number}"
        self.address = f"192.0.2.{number}"
        # As with Docker, the first interface has an address that no other host can reach.
        self.ip(
            "link set lo up",
            "link add docker0 type bridge",
            "address add 172.17.0.1/16 dev docker0",
            "link set docker0 up",
        )
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.pid}",
            f"link set {self._port} master switch up",
        )
        self.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def limit(self, rate):
        """Limits what it sends."""
        self.shape("eth0", rate)

    def limit_incoming(self, rate):
        self._switch.shape(self._port, rate)

    def lift_limit(self):
        subprocess.run([*self.enter, TC, "qdisc", "delete", "dev", "eth0", "root"], check=True)

    def received(self):
        """The bytes that its link has brought."""
        return int(Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2].split()[0])

    def cut(self):
        """Its link stays up, so packets vanish with no error at either end."""
        self._switch.ip(f"link set {self._port} nomaster")

    def mend(self):
        self._switch.ip(f"link set {self._port} master switch")


class Network:
    def __init__(self, folder):
        self._folder = folder
        self._processes = []

    def start(self, command):
        self._processes.append(Process(command, self._folder / str(len(self._processes))))
        return self._processes[-1]

    def hosts(self, count):
        switch = Namespace(self, PRIVATE)
        switch.ip("link add switch type bridge", "link set switch up")
        return [Host(self, switch, number) for number in range(1, count + 1)]

    def close(self):
        for process in self._processes:
            process.popen.kill()
            process.finish()
            print(process.log, end="")
        for process in self._processes:
            assert_no_finding(process.log)


def ask_all(workers, line):
    for each in workers:
        each.tell(line)
    return [each.read() for each in workers]


def start_job(hosts, settings):
    """One scripted worker on each of `hosts`, in rank order. Each knows only the master."""
    job = f"world_size={len(hosts)} master={hosts[0].address}:29500 {settings}"
    workers = [host.start(*worker()) for host in hosts]
    for rank, each in enumerate(workers):
        assert each.ask(f"set rank={rank} {job}") == "OK"
    assert ask_all(workers, "start") == ["OK"] * len(workers)
    return workers
