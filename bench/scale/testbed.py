"""Makes certificates, and starts the coordinators and simulated workers of a trial."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.processes import TIMEOUT
from bench.scale.simulated_job import Members
from tools.dev.process import DevError, isolated_environment, output


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise DevError(f"waited {TIMEOUT} s for {what}")
        time.sleep(0.01)


@dataclass(frozen=True)
class Coordinator:
    process: subprocess.Popen[bytes]
    address: str
    log_file: Path

    def has_said(self, words: str) -> bool:
        log = self.log_file.read_text()
        if self.process.poll() is not None:
            raise DevError(f"the coordinator has ended:\n{log}")
        return words in log

    def memory(self, key: str) -> int:
        """In bytes. `key` is VmRSS, or VmHWM for the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        if (found := re.search(rf"{key}:\s+(\d+) kB", status)) is None:
            raise DevError(f"the coordinator has ended:\n{self.log_file.read_text()}")
        return int(found[1]) * 1024

    def cpu_time(self) -> float:
        # What clock_getcpuclockid gives, which Python lacks. /proc counts only whole ticks.
        return time.clock_gettime((~self.process.pid << 3) | 2)


class Testbed:
    def __init__(self, binaries: Path, folder: Path) -> None:
        self.folder = folder
        self.env = isolated_environment(folder)
        self._command = str(binaries / "cli/rankwire")
        self._workers = binaries / "bench/scale/simulated_workers"
        output([self._command, "certs", "init", folder / "ca"], self.env)
        for name, identity in {
            "coordinator": ["--role", "coordinator", "--host", "127.0.0.1"],
            "worker": ["--role", "worker", "--tenant", "bench", "--job", "train"],
        }.items():
            issue = [self._command, "certs", "issue", "--ca", str(folder / "ca"), *identity]
            output([*issue, "--out", folder / name], self.env)

    def spawn(self, stack: ExitStack, command: Sequence[str], log: Path) -> subprocess.Popen[bytes]:
        with log.open("wb") as file:
            child = subprocess.Popen(command, env=self.env, stdout=file, stderr=file)
        stack.enter_context(child)
        stack.callback(child.kill)
        return child

    def coordinator(self, stack: ExitStack, ranks: int, address: str, *flags: str) -> Coordinator:
        config, log = self.folder / "quotas.ini", self.folder / f"{address}.log"
        config.write_text(quotas(ranks))
        command = [self._command, "coordinator", "--listen", address, "--config", str(config)]
        command += ["--certs", str(self.folder / "coordinator"), *flags]
        started = Coordinator(self.spawn(stack, command, log), address, log)
        wait_until(lambda: started.has_said(f"coordinator at {address}"), "the coordinator")
        return started

    def members(
        self, stack: ExitStack, coordinators: Sequence[Coordinator], shares: Sequence[range]
    ) -> Members:
        env = self.env | {"RANKWIRE_CERTS": str(self.folder / "worker"), "RANKWIRE_LOG": "error"}
        return Members(stack, self._workers, [each.address for each in coordinators], shares, env)


def quotas(ranks: int) -> str:
    limits = {"workers": ranks, "open_calls": 2 * ranks, "waiting_requests": 2 * ranks}
    return "[tenant bench]\n" + "".join(f"{name} = {limit}\n" for name, limit in limits.items())
