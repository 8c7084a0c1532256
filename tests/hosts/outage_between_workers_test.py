"""Two workers that cannot reach each other, while the coordinator hears both."""

import socket
import sys
from pathlib import Path

import pytest
from support.command import wait_until
from support.network import ask_all, start_job

pytestmark = pytest.mark.slow

ESTABLISHED, SYN_SENT = "01", "02"
MIB = 1 << 20


def separate(one, other):
    """Each sends to a hardware address that nobody has, so packets vanish without an error."""
    for here, there in ((one, other), (other, one)):
        here.ip(f"neighbour replace {there.address} lladdr 02:00:00:00:00:99 dev eth0")


def reunite(one, other):
    for here, there in ((one, other), (other, one)):
        here.ip(f"neighbour delete {there.address} dev eth0")


def states(host, address):
    """Those of the host's connections to "ip:port". gRPC's sockets are IPv6 ones."""
    ip, port = address.split(":")
    remote = f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{int(port):04X}"
    tables = [Path(f"/proc/{host.pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for each in tables if each.exists() for line in each.open()]
    return {row[3] for row in rows if row[2].endswith(remote)}


def finish(workers):
    assert ask_all(workers, "states") == ["OK RUNNING RUNNING RUNNING"] * 3
    assert ask_all(workers, "shutdown") == ["OK"] * 3
    assert [each.finish() for each in workers] == [0] * 3


def test_a_stream_is_dialled_anew_during_the_outage_and_its_calls_run_once(hosts):
    _, caller, callee = workers = start_job(hosts, "")
    address = callee.ask("address").removeprefix("OK ")
    assert caller.ask("begin 2 hold") == "OK"
    wait_until(lambda: callee.ask("holding") == "OK 1")
    assert states(hosts[1], address) == {ESTABLISHED}

    separate(*hosts[1:])
    assert callee.ask("release") == "OK"
    assert caller.ask("begin 2 count_runs") == "OK"
    assert callee.ask("begin 1 count_runs") == "OK"  # Its first call to that worker.
    # TCP alone would keep the connection for a quarter of an hour.
    wait_until(lambda: states(hosts[1], address) == {SYN_SENT})
    reunite(*hosts[1:])

    assert [caller.ask("result"), caller.ask("result")] == ["OK 1", "OK released"]
    assert callee.ask("result") == "OK 1"
    assert caller.ask("call 2 count_runs") == callee.ask("call 1 count_runs") == "OK 2"
    finish(workers)


def test_a_large_transfer_goes_on_after_the_outage(hosts):
    hosts[1].limit("80mbit")
    _, caller, callee = workers = start_job(hosts, "")
    address = callee.ask("address").removeprefix("OK ")

    caller.tell(f"send 2 {32 * MIB}")
    wait_until(lambda: hosts[2].received() > 8 * MIB)
    separate(*hosts[1:])
    wait_until(lambda: states(hosts[1], address) == {SYN_SENT})
    assert not caller.unread()
    reunite(*hosts[1:])

    assert caller.read() == f"OK {32 * MIB}"
    finish(workers)
