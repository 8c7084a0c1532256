"""Whoever holds too many of a port's connections is limited and named, and others are served."""

import contextlib
import json
import re
import resource
import select
import signal
import socket
import ssl
import struct
import urllib.request

import grpc
import pytest
from support import standard_client
from support.cluster import Worker
from support.command import WAIT_LIMIT, free_addresses, wait_until, worker

# A port of 32 holds 24 idle connections of one source, and 30 busy ones of one tenant.
SMALL = "connections = 32\n"


class Port:
    """A coordinator, and connections to it that last as long as the test."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack = cluster, stack
        self.audit = cluster.folder / "audit.log"

    def start(self, config):
        holder = self.stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.metrics = f"127.0.0.1:{holder.getsockname()[1]}"
        flags = ["--metrics", self.metrics, "--audit-log", self.audit]
        standard_client.start(self.cluster, *flags, config=config)

    def dial(self, source="127.0.0.1", address=None):
        host, _, port = (address or self.cluster.address).rpartition(":")
        made = socket.create_connection((host, int(port)), WAIT_LIMIT, (source, 0))
        return self.stack.enter_context(made)

    def is_greeted(self, *identity):
        """Makes a handshake, and no call."""
        certs = self.cluster.certs(*identity)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(certs / "ca.crt")
        context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
        context.set_alpn_protocols(["h2"])
        try:
            return bool(self.stack.enter_context(context.wrap_socket(self.dial())).recv(1))
        except (ConnectionError, ssl.SSLEOFError):
            return False

    def watch(self, tenant):
        """An open call on a connection of its own. Raises grpc.RpcError if it is refused."""
        channel = standard_client.connect(
            self.cluster.address,
            standard_client.COORDINATOR_NAME,
            self.cluster.ca,
            self.cluster.certs("observer", tenant),
            ("grpc.use_local_subchannel_pool", 1),
        )
        self.stack.enter_context(channel)
        call = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=WAIT_LIMIT)
        next(call)
        return call

    def fill(self, tenant):
        """The calls that the tenant gets, and why the next is refused."""
        calls = []
        with pytest.raises(grpc.RpcError) as refusal:
            calls.extend(self.watch(tenant) for _ in range(100))
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        return calls, refusal.value.details()

    def samples(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics", timeout=WAIT_LIMIT) as page:
            found = re.findall(rf"^rankwire_{name}{{(.*)}} (\d+)$", page.read().decode(), re.M)
        return {tuple(re.findall(r'"(.*?)"', labels)): int(number) for labels, number in found}

    def limited(self):
        return self.samples("connections_limited_total")

    def refusals(self):
        lines = map(json.loads, self.audit.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] == "refused"]


@pytest.fixture
def port(cluster):
    with contextlib.ExitStack() as stack:
        yield Port(cluster, stack)


def closed(connections):
    """The indices of those, all silent, that the server has closed."""
    ready = select.select(connections, [], [], 0)[0]
    return [index for index, each in enumerate(connections) if each in ready]


def test_the_oldest_idle_connections_of_the_heaviest_source_are_closed(cluster, port):
    port.start(SMALL)
    (running,) = cluster.job("vision", "train")
    light = [port.dial("127.0.0.3")]
    heavy = [port.dial("127.0.0.2") for _ in range(30)]
    wait_until(lambda: closed(heavy) == list(range(6)))
    assert port.limited() == {("", "127.0.0.2"): 6}
    # Now the port is full: 1 busy, 24 and 7 idle.
    light += [port.dial("127.0.0.3") for _ in range(8)]
    wait_until(lambda: closed(heavy) == list(range(8)))

    cluster.job("vision", "second")
    assert len(cluster.jobs()) == 2
    assert running.do("add steps 1") == "1"
    assert closed(light) == []
    assert cluster.coordinator.log.count("limiting the connections") == 1
    assert "from 127.0.0.2 (1 so far): 127.0.0.2 has 25 connections" in cluster.coordinator.log
    assert [line["origin"] for line in wait_until(port.refusals)] == ["127.0.0.2"]


def test_silent_connections_do_not_push_out_a_handshake_from_their_address(port):
    port.start(SMALL)
    begun = [port.dial()]
    begun[0].sendall(b"\x16")
    silent = [port.dial() for _ in range(50)]
    wait_until(lambda: closed(silent) == list(range(27)))
    assert closed(begun) == []
    for _ in range(30):
        port.dial().sendall(b"\x16")
    wait_until(lambda: closed(begun))


def test_the_last_place_goes_to_a_new_connection_though_it_has_yet_to_speak(port):
    port.start("connections = 1")
    old = port.dial()
    old.sendall(b"\x16")
    new = port.dial()
    assert wait_until(lambda: closed([old, new])) == [0]


def test_a_port_takes_connections_again_after_a_burst_of_useless_ones(cluster, port):
    port.start(SMALL)
    cluster.coordinator.signal(signal.SIGSTOP)
    for _ in range(1100):
        with port.dial() as each:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    cluster.coordinator.signal(signal.SIGCONT)
    assert cluster.jobs() == cluster.jobs() == {}


def test_connections_that_have_closed_count_against_nobody(cluster, port):
    port.start(SMALL)
    oldest = port.dial("127.0.0.2")
    for _ in range(3):
        batch = [port.dial("127.0.0.2") for _ in range(23)]
        for each in batch:
            each.shutdown(socket.SHUT_WR)
        assert all(each.recv(1) == b"" for each in batch)
        cluster.jobs()
    assert closed([oldest]) == []
    assert port.limited() == {}


def test_handshakes_without_a_call_are_limited_for_their_certificate_alone(cluster, port):
    port.start(SMALL)
    greeted = [port.is_greeted("worker", "speech") for _ in range(40)]
    assert all(greeted[:24])
    assert port.limited()["speech", ""] == greeted.count(False) > 0
    assert cluster.coordinator.log.count('limiting the connections of tenant "speech"') == 1
    wait_until(lambda: "speech" in [line.get("tenant") for line in port.refusals()])
    cluster.job("speech", "train")
    cluster.job("vision", "train")
    assert len(cluster.jobs()) == 2
    for _ in range(40):
        port.watch("vision").cancel()


def test_a_tenant_has_a_quota_of_connections(cluster, port):
    port.start("[tenant speech]\nconnections = 2")
    calls, refusal = port.fill("speech")
    assert len(calls) == 2
    assert 'the quota connections of tenant "speech" is 2' in refusal
    assert refusal in cluster.worker("speech", "train").ask("start")
    assert f'"speech" from 127.0.0.1 (1 so far): {refusal}' in cluster.coordinator.log
    assert port.limited() == {("speech", "127.0.0.1"): 2}
    calls[0].cancel()
    wait_until(lambda: port.samples("quota_used")["speech", "connections"] == 1)
    cluster.job("speech", "train")


def test_the_last_connections_are_kept_for_jobs_and_the_admin(cluster, port):
    port.start("connections = 64")
    cluster.job("vision", "train", 2)
    held, refusal = port.fill("speech")
    assert len(held) == 56 - 2
    assert "kept for running jobs and the admin" in refusal
    assert port.samples("quota_limit")["speech", "connections"] == 60
    # Of the 7 that tenants may yet have, each new one gets half.
    small = [port.fill(tenant)[0] for tenant in ("first", "second")]
    assert list(map(len, small)) == [4, 2]
    # It holds more than is left, but its workers may each have two.
    last, _ = port.fill("vision")
    assert len(last) == 1
    assert "kept for running jobs" in cluster.worker("third", "train").ask("start")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}
    assert all(call.is_active() for call in held)


def test_a_caller_of_a_port_that_is_all_busy_is_told_of_it(cluster):
    cluster.start(config="connections = 1").job("vision", "train")
    assert "its limit on connections" in cluster.command("status").stderr
    late = cluster.worker("speech", "train")
    late.do("set join_timeout=1")
    assert "its limit on connections" in late.ask("start")


def test_idle_connections_do_not_keep_a_worker_from_its_job(cluster, port):
    (master,) = free_addresses(1)

    def spawn(rank):
        return cluster.spawn(
            worker(),
            Worker,
            env={"RANKWIRE_RANK": str(rank), "RANKWIRE_WORLD_SIZE": "2", "RANKWIRE_MASTER": master},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        )

    def listens():
        with contextlib.suppress(ConnectionRefusedError):
            return port.dial(address=master)

    first = spawn(0)
    first.tell("start")
    wait_until(listens)
    for _ in range(300):
        port.dial(address=master)
    spawn(1).do("start")
    first.result()
    assert "limiting the connections from 127.0.0.1" in first.log


@pytest.mark.slow
def test_a_silent_connection_is_dropped(port):
    port.start("")
    assert port.dial().recv(1) == b""
    assert port.limited() == {}
