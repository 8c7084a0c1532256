"""An operator's shell on a machine of its own, so that the manual's names and ports can stand.

The machine is a network and a mount namespace. It has only loopback, where all of `HOSTS` lead.
"""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

from support.cluster import Cluster, Process
from support.command import binary, succeed, wait_until, without_wait_logs
from support.network import IP, PRIVATE, require_namespaces

HOSTS = "localhost head node0 coordinator.rankwire.svc"
# These go under the terminal's folder.
_SYSTEM_PATHS = re.compile(r"/etc/rankwire|/var/log|/projects|(?<![\w/])/(certs|config)\b")
# These differ from run to run: a port that the kernel chose, an age, and a date.
_INCIDENTAL = re.compile(r"\b[3-6]\d{4}\b|\b\d+\.\d\d(?=s|,)|\b20\d\d-\d\d-\d\d.[\d:.]+")


def assert_shows(shown, real):
    """In `shown`, `...` stands for any text."""
    shown, real = (_INCIDENTAL.sub("#", text) for text in (shown, real))
    pattern = ".*".join(map(re.escape, shown.split("...")))
    assert re.fullmatch(pattern, real, re.DOTALL), f"the manual has\n{shown}\nbut it is\n{real}"


def dialogue(block):
    """The commands of a `console` block, each with its output."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


class Terminal(Cluster):
    """Whatever it spawns runs on that machine. `./hello` and `./train` are examples/hello.c."""

    def __init__(self, folder):
        require_namespaces()
        super().__init__(folder, secret=True)
        for name in ("hello", "train"):
            (folder / name).symlink_to(binary("examples/hello"))
        (folder / "hosts").write_text(f"127.0.0.1 {HOSTS}\n")
        self.path = [binary("cli"), Path(sys.executable).parent, os.environ["PATH"]]
        self._enter = []
        setup = f"{IP} link set lo up && mount --bind hosts /etc/hosts && echo ready && exec cat"
        holder = self.spawn([*PRIVATE, "--mount", "sh", "-c", setup])
        assert holder.read_line() == "ready"
        self._holder = holder.process.pid
        self._network = f"/proc/{self._holder}/ns/net"
        self._enter = ["nsenter", f"--target={self._holder}", "--user", "--net", "--mount"]
        self._enter += ["--preserve-credentials", f"--wd={folder}"]

    def __exit__(self, *details):
        """Scripts leave processes in the background. They all share the machine's network."""
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "ns/net").samefile(self._network) and int(entry.name) != self._holder:
                    os.kill(int(entry.name), signal.SIGKILL)
        self.coordinator = None
        super().__exit__(*details)

    def spawn(self, command, kind=Process, env=None, **options):
        env = {"PATH": ":".join(map(str, self.path)), "no_proxy": "*", **(env or {})}
        return super().spawn([*self._enter, *command], kind, env=env, cwd=self.folder, **options)

    def command(self, *_, **__):
        raise NotImplementedError("it would run outside the machine: use `enter`")

    def make_authority(self):
        """From now on `certs`, `start` and `job` use it, and not the secret."""
        self.ca = self.folder / "ca"
        succeed("certs", "init", self.ca)

    def place(self, text):
        return _SYSTEM_PATHS.sub(rf"{self.folder}\g<0>", text)

    def begin(self, script, **variables):
        """Both of its outputs go to its `log`."""
        return self.spawn(["bash", "-ec", f"exec >&2\n{self.place(script)}"], env=variables)

    def serve(self, script, ready="coordinator at .*\n", **variables):
        server = self.begin(script, **variables)
        wait_until(lambda: re.search(ready, server.log) or server.process.poll() is not None)
        assert server.process.poll() is None, server.log
        return server

    def enter(self, script, status=0, **variables):
        """Runs it to its end, and returns what it printed."""
        shell = self.begin(script, **variables)
        assert shell.wait() == status, shell.log
        return without_wait_logs(shell.log)

    def replay(self, block, status=0, **variables):
        """Enters each command of a `console` block, and compares its output."""
        assert dialogue(block)
        for line, shown in dialogue(block):
            assert_shows(shown, self.enter(line, status, **variables))
