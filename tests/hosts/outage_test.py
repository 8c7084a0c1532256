"""An outage is no loss, whatever its kind, and a frozen worker is not taken for one."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.command import binary, tool, wait_until, worker
from support.network import ask_all, start_job


@contextlib.contextmanager
def dropped(host, _hub):
    host.cut()
    yield
    host.mend()


@contextlib.contextmanager
def link_down(host, _hub):
    host.ip("link set eth0 down")
    yield
    host.ip("link set eth0 up")


@contextlib.contextmanager
def one_way(sender, receiver):
    """It sends to an Ethernet address that nobody has."""
    sender.ip(f"neighbour replace {receiver.address} lladdr 02:00:00:00:00:01 dev eth0")
    yield
    sender.ip(f"neighbour delete {receiver.address} dev eth0")


def other_way(host, hub):
    return one_way(hub, host)


@contextlib.contextmanager
def no_route(host, hub):
    hub.ip(f"route add unreachable {host.address}")
    host.ip(f"route add unreachable {hub.address}")
    yield
    hub.ip(f"route delete unreachable {host.address}")
    host.ip(f"route delete unreachable {hub.address}")


OUTAGES = (dropped, link_down, one_way, other_way, no_route)


def in_rank_zero(hosts, settings, _folder):
    return start_job(hosts, settings)


def start_each(hosts, *commands):
    workers = [host.start(*worker()) for host in hosts]
    for rank, each in enumerate(workers):
        for command in commands:
            assert each.ask(command.format(rank=rank, size=len(hosts))) == "OK"
    assert ask_all(workers, "start") == ["OK"] * len(workers)
    return workers


def from_a_table(hosts, settings, _folder):
    table = [f"peer worker{rank} {rank} {host.address}:29500" for rank, host in enumerate(hosts)]
    workers = start_each(hosts, f"set rank={{rank}} {settings}", *table)
    assert ask_all(workers, "barrier") == ["OK"] * len(workers)
    return workers


def on_coordinators(hosts, settings, count, *flags):
    addresses = [f"{hosts[0].address}:{29500 + index}" for index in range(count)]
    for address in addresses:
        started = hosts[0].start(binary("cli/rankwire"), "coordinator", "--listen", address, *flags)
        wait_until(lambda started=started: "coordinator at" in started.log)
    place = f"rank={{rank}} world_size={{size}} coordinator={','.join(addresses)}"
    return start_each(hosts, f"set {place} {settings}")


def standalone(hosts, settings, _folder):
    return on_coordinators(hosts, settings, 1)


def with_standbys(hosts, settings, folder):
    url = "http://127.0.0.1:2379"
    flags = ["--listen-client-urls", url, "--advertise-client-urls", url]
    etcd = hosts[0].start(f"{tool('etcd')}/bin/etcd", "--data-dir", folder / "etcd", *flags)
    wait_until(lambda: "ready to serve client requests" in etcd.log)
    return on_coordinators(hosts, settings, 3, "--etcd", url)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("start", "settings", "seconds"),
    [
        pytest.param(in_rank_zero, "heartbeat_timeout=4", 3, marks=pytest.mark.alone),
        *(slow(start, "", 20) for start in (in_rank_zero, from_a_table, standalone, with_standbys)),
        *(slow(start, "heartbeat_timeout=5", 4) for start in (standalone, with_standbys)),
    ],
)
def test_a_job_outlasts_each_kind_of_outage(network, tmp_path, start, settings, seconds):
    hub, *others = hosts = network.hosts(1 + len(OUTAGES))
    workers = start(hosts, settings, tmp_path)
    with contextlib.ExitStack() as outages:
        end = time.monotonic() + seconds
        for outage, host in zip(OUTAGES, others, strict=True):
            outages.enter_context(outage(host, hub))
        for each in workers:
            each.tell("add steps 1")
            each.tell("barrier")
        time.sleep(max(end - time.monotonic(), 0))
        assert not any(each.unread() for each in workers[1:])
    sums = [each.read() for each in workers]
    assert sorted(sums) == [f"OK {count + 1}" for count in range(len(workers))]
    assert [each.read() for each in workers] == ["OK"] * len(workers)
    assert ask_all(workers, "shutdown") == ["OK"] * len(workers)


def test_a_firewall_that_rejects_is_no_proof_of_death(network):
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/net/tun")
    hosts = network.hosts(2)
    workers = start_job(hosts, "")
    firewalls = [
        host.start(sys.executable, Path(__file__).with_name("reject_packets.py")) for host in hosts
    ]
    for host, other, firewall in zip(hosts, reversed(hosts), firewalls, strict=True):
        assert firewall.read() == "ready"
        host.ip("link set reject up", f"route add {other.address} dev reject src {host.address}")
    connect = f"import socket; socket.create_connection(('{hosts[1].address}', 1), 10)"
    attempt = hosts[0].start(sys.executable, "-c", connect)
    assert attempt.finish() == 1
    assert "ConnectionRefusedError" in attempt.log
    time.sleep(3)  # Both ends have probed by then, and the worker has dialled again.
    for firewall in firewalls:
        firewall.popen.kill()
    assert ask_all(workers, "barrier") == ["OK"] * 2


def test_a_connection_that_alone_is_dropped_is_replaced(network):
    hub, host = hosts = network.hosts(2)
    workers = start_job(hosts, "heartbeat_timeout=4")
    table = subprocess.check_output(
        [*host.enter, "cat", "/proc/net/tcp", "/proc/net/tcp6"], text=True
    )
    (port,) = re.findall(rf":(\w{{4}}) \w+:{29500:04X} 01 ", table)
    hub.ip(f"rule add to {host.address} dport {int(port, 16)} blackhole")
    assert ask_all(workers, "barrier") == ["OK"] * 2


def test_a_frozen_worker_is_named_while_another_is_waited_for(network):
    hosts = network.hosts(3)
    first, away, frozen = start_job(hosts, "")
    with dropped(hosts[1], hosts[0]):
        frozen.popen.send_signal(signal.SIGSTOP)
        assert re.match(r"WORKER_LOST \[2\].*silent for 5 s$", first.ask("barrier"))
        assert first.ask("states") == "OK RUNNING RUNNING LOST"
    assert ask_all([first, away], "regroup") == ["OK 2"] * 2


@pytest.mark.slow
def test_a_host_that_never_answers_again_is_given_up_at_both_ends(network):
    hosts = network.hosts(2)
    workers = start_job(hosts, "")
    hosts[1].cut()
    for other, answer in zip((1, 0), ask_all(workers, "barrier"), strict=True):
        assert re.match(rf"WORKER_LOST \[{other}\].*30 s, and its host does not answer", answer)


def test_an_elastic_job_waits_only_for_the_heartbeat_timeout(network):
    hosts = network.hosts(2)
    run = [binary("cli/rankwire"), "run", "-n", 1, "--nnodes", 2, "--elastic"]
    run += ["--max-restarts", 0, "--master", f"{hosts[0].address}:29500"]
    # Rank 0 reads its launcher's input, and rank 1 waits for a key.
    first = hosts[0].start(*run, "--node-rank", 0, "--", *worker("start"))
    hosts[1].start(*run, "--node-rank", 1, "--", *worker("start", "get absent"))
    assert first.read() == "[0] OK"
    hosts[1].cut()
    assert re.search(r"WORKER_LOST \[1\].*silent for 5 s", first.ask("barrier"))


def test_the_restart_of_a_job_whose_hosts_have_died_gets_in(network):
    hub, old, new = network.hosts(3)
    address = f"{hub.address}:29500"
    coordinator = hub.start(binary("cli/rankwire"), "coordinator", "--listen", address)
    wait_until(lambda: "coordinator at" in coordinator.log)
    place = f"set rank=0 world_size=1 coordinator={address} heartbeat_timeout=1"
    (first,) = start_each([old], place)
    assert first.ask("add steps 1") == "OK 1"
    old.cut()
    assert "is gone" in first.ask("add steps 1")

    def restart():
        """It is refused until the coordinator's probe has gone unanswered too."""
        second = new.start(*worker())
        assert second.ask(place) == "OK"
        answer = second.ask("start")
        assert answer == "OK" or answer.startswith("ALREADY_EXISTS"), answer
        return answer == "OK" and second

    second = wait_until(restart)
    assert second.ask("add steps 1") == "OK 1"
