"""Who gets what from a worker's bulk port: strangers, and workers that have expired."""

import contextlib
import os
import re
import signal
import socket
import ssl
import time
from pathlib import Path

import pytest
from support.certificates import root
from support.command import WAIT_LIMIT, free_addresses, wait_until, worker
from support.network import Network, ask_all
from support.tap import HOST, Tap

MIB = 1 << 20
ALERT, HANDSHAKE = b"\x15", b"\x16"  # The first byte of a TLS record.
MAX_STRANGERS = 64


class Job:
    """Rank 0 is the callee, behind taps, and rank 1 the caller."""

    def __init__(self, folder, stack):
        self._network = Network(folder)
        stack.callback(self._network.close)
        self.master, listen, bulk = free_addresses(3)
        self.stream, self.bulk = (stack.enter_context(Tap(each)) for each in (listen, bulk))
        host, port = bulk.split(":")
        self.bulk_address = host, int(port)
        self._callee = f"listen={listen} RANKWIRE_ADVERTISE={HOST} RANKWIRE_BULK_PORT={port}"

    def start(self, callee="", caller=""):
        self.callee, self.caller = workers = [self._network.start(worker()) for _ in range(2)]
        both = f"world_size=2 master={self.master} heartbeat_timeout=3600 RANKWIRE_TRANSPORT=grpc"
        assert self.callee.ask(f"set rank=0 {both} {self._callee} {callee}") == "OK"
        assert self.caller.ask(f"set rank=1 {both} {caller}") == "OK"
        assert ask_all(workers, "start") == ["OK", "OK"]

    def sends_in_bulk(self):
        before = self.bulk.carried
        assert self.caller.ask(f"send 0 {MIB}") == f"OK {MIB}"
        return self.bulk.carried - before > MIB

    def client_hello(self):
        """One that the caller has sent, with the identity of its key in the clear."""
        wait_until(self.sends_in_bulk)
        return next(iter(self.bulk.openings.values()))

    def connect(self):
        return socket.create_connection(self.bulk_address, WAIT_LIMIT)

    def answer_to(self, data):
        """All that comes before the worker hangs up."""
        answer = b""
        with self.connect() as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(data)
            with contextlib.suppress(OSError):
                stranger.shutdown(socket.SHUT_WR)
            while more := stranger.recv(1 << 16):
                answer += more
        return answer

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.callee.popen.pid}/fd"))

    def memory(self):
        status = Path(f"/proc/{self.callee.popen.pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])

    def shut_down(self):
        assert ask_all([self.callee, self.caller], "shutdown") == ["OK", "OK"]
        assert [self.callee.finish(), self.caller.finish()] == [0, 0]


@pytest.fixture
def job(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Job(tmp_path, stack)


def is_refusal(answer):
    return answer == b"" or (answer[:1] == ALERT and len(answer) == 7)


def test_a_stranger_gets_at_most_an_alert(job):
    job.start()
    hello = job.client_hello()
    # Its last bytes are the binder, which proves that the sender has the key.
    wrong_key = hello[:-1] + bytes([hello[-1] ^ 1])
    for data in (b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 400, hello[:50], wrong_key):
        assert is_refusal(job.answer_to(data))
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.maximum_version = version
        with job.connect() as stranger, pytest.raises(ssl.SSLError, match="ALERT"):
            context.wrap_socket(stranger, server_hostname="worker")

    # A replay is answered, but cannot finish the handshake, so no chunk ever goes to it.
    with job.connect() as replay:
        replay.sendall(hello)
        assert replay.recv(1) == HANDSHAKE
        assert job.sends_in_bulk()
        replay.shutdown(socket.SHUT_WR)
        assert len(replay.makefile("rb").read()) < 2000
    job.shut_down()
    assert job.callee.log == ""


def test_idle_strangers_cost_little_and_stop_no_transfer(job):
    job.start()
    hello = job.client_hello()
    descriptors, memory = job.descriptors(), job.memory()
    with contextlib.ExitStack() as strangers:
        for number in range(300):
            stranger = strangers.enter_context(job.connect())
            stranger.sendall([b"", hello[:50], hello][number % 3])
        # The port accepts in order, so it has now seen them all.
        assert is_refusal(job.answer_to(b"the last one"))
        assert job.descriptors() <= descriptors + MAX_STRANGERS + 8
        # A sanitizer's allocator holds back what is freed.
        if not re.search(rb"__[at]san_init", Path(worker()[0]).read_bytes()):
            assert job.memory() < memory + 16 * MIB
        assert job.sends_in_bulk()
        job.bulk.cut()
        wait_until(job.sends_in_bulk)
    wait_until(lambda: job.descriptors() <= descriptors)
    job.shut_down()


@pytest.mark.slow
def test_an_idle_stranger_is_dropped(job):
    job.start()
    wait_until(job.sends_in_bulk)
    with job.connect() as stranger:
        assert stranger.recv(1) == b""
    job.shut_down()


def expiring(job, folder, who):
    """Starts the job, with a call in its handler. Returns when the certificate of `who` ends."""
    ca = root(folder)
    lasting = ca.issue().mount(folder / "lasting")
    end = int(time.time()) + 3 + int(os.environ.get("CERT_TEST_SETUP", "2"))
    certs = {"callee": lasting, "caller": lasting, who: ca.issue(end=end).mount(folder / "brief")}
    job.start(**{role: f"certs={path}" for role, path in certs.items()})
    wait_until(job.sends_in_bulk)
    assert job.caller.ask("begin 0 hold") == "OK"
    wait_until(lambda: job.callee.ask("holding") == "OK 1")
    return end


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("who", ["caller", "callee"])
def test_an_expiry_ends_the_bulk_connections_whatever_the_expired_end_does(job, tmp_path, who):
    end = expiring(job, tmp_path, who)
    hello = job.client_hello()
    assert job.answer_to(hello)[:1] == HANDSHAKE
    expired = getattr(job, who).popen
    expired.send_signal(signal.SIGSTOP)
    assert time.time() < end
    assert job.bulk.connections > 0
    wait_until(lambda: job.bulk.connections == 0)
    assert time.time() > end
    if who == "caller":
        assert is_refusal(job.answer_to(hello))
        wait_until(lambda: job.callee.ask("holding") == "OK 0")
    expired.send_signal(signal.SIGCONT)
    assert "expired" in job.caller.ask("result")
    carried = job.bulk.carried
    assert "expired" in job.caller.ask(f"send 0 {MIB}")
    assert job.bulk.carried == carried


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("who", ["caller", "callee"])
def test_a_session_is_not_resumed_with_an_expired_certificate(job, tmp_path, who):
    end = expiring(job, tmp_path, who)
    hello = job.client_hello()
    job.stream.refuse()
    job.stream.cut()
    assert job.callee.ask("release") == "OK"
    wait_until(lambda: time.time() > end + 1)
    job.stream.resume()
    assert "expired" in job.caller.ask("result")
    assert job.bulk.connections == 0
    assert is_refusal(job.answer_to(hello))
