"""A line with a long round trip, from this network namespace to another, and iperf3 on it."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.frameworks import enter_network, ip_program
from bench.processes import TIMEOUT
from bench.python.jobs import Join, Place
from bench.report import Figures
from tools.dev.process import DevError, output

ROUND_TRIP_MS = 20
NEAR, FAR = "192.0.2.1", "192.0.2.2"
_DEVICE = "line"


class UnavailableError(DevError):
    """This machine, or this user, cannot make the line."""


@dataclass(frozen=True)
class Line:
    far_namespace: str

    def far(self, *command: str | Path) -> list[str | Path]:
        return ["nsenter", f"--net={self.far_namespace}", *command]

    def across(self, join: Join) -> Join:
        """Puts rank 0 at the near end, and the others at the far one."""

        @contextmanager
        def joined(place: Place) -> Iterator[Any]:
            if place.rank != 0:
                enter_network(self.far_namespace)
            port = place.address.rpartition(":")[2]
            with join(replace(place, address=f"{NEAR}:{port}")) as interface:
                yield interface

        return joined

    def iperf3(self, program: Path) -> Figures:
        """One stream's steady rate: its first second, with TCP's slow start, is left out."""
        serve = self.far(program, "--server", "--one-off", "--forceflush", "--bind", FAR)
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                if not any("listening" in line for line in server.stdout):
                    raise DevError("iperf3's server did not start")
                send = ("--client", FAR, "--omit", "1", "--time", "2", "--json")
                result = json.loads(output(["timeout", str(TIMEOUT), program, *send]))
            finally:
                server.kill()
        if "error" in result:
            raise DevError(f"iperf3 failed: {result['error']}")
        return {
            "one_way": result["end"]["sum_received"]["bits_per_second"] / 8,
            "round_trip": result["end"]["streams"][0]["sender"]["min_rtt"] / 1e6,
        }


@contextmanager
def delayed_line(program: Path) -> Iterator[Line]:
    """`program` is delay_line.c. Use this only in a private network namespace."""
    pipe = subprocess.PIPE
    command = [str(program), _DEVICE, str(ROUND_TRIP_MS)]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as child:
        assert child.stdout
        if (answer := child.stdout.readline().decode().strip()) != "ready":
            raise UnavailableError(answer)
        line, ip = Line(f"/proc/{child.pid}/ns/net"), ip_program()
        for at, address in (([ip], NEAR), (line.far(ip), FAR)):
            output([*at, "address", "add", f"{address}/24", "dev", _DEVICE])
            output([*at, "link", "set", _DEVICE, "mtu", "9000", "txqueuelen", "10000", "up"])
        output(line.far(ip, "link", "set", "lo", "up"))
        yield line
