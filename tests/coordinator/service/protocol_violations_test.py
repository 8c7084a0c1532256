"""Peers that do not keep to the protocol cost no running job anything."""

import contextlib
import json
import select
import socket
import ssl
import threading

import pytest
from support.cluster import Cluster, together
from support.command import WAIT_LIMIT, rankwire, wait_until
from support.standard_client import COORDINATOR_NAME, connect, outcome, start, stream

ATTEND, GET_STATUS = (f"/rankwire.v1.Coordinator/{name}" for name in ("Attend", "GetStatus"))


@pytest.fixture
def then_silence():
    """Makes the requests of a call that stays open after them."""
    over = threading.Event()

    def requests(*messages):
        yield from messages
        over.wait(WAIT_LIMIT)

    yield requests
    over.set()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as made:
        made.settimeout(WAIT_LIMIT)
        yield made


def channel_of(cluster, tenant):
    return connect(cluster.address, COORDINATOR_NAME, cluster.ca, cluster.certs("worker", tenant))


def hello(listener, ip="127.0.0.1"):
    worker = {"name": "unruly", "ip": ip, "port": listener.getsockname()[1], "incarnation": 7}
    return {"hello": {"job": "train", "worker": worker, "world_size": 1, "heartbeat_timeout": 600}}


def test_a_job_that_reads_no_answers_is_removed_and_another_tenants_goes_on(
    cluster, listener, then_silence
):
    start(cluster, config="[tenant deaf]\nbytes_in_flight = 32 KiB")
    others = cluster.job("vision", "train", 2)
    check = {"operation": "CHECK", "keys": [b"key"]}
    requests = [{"request": {"id": number, "store": check}} for number in range(1, 400)]
    with channel_of(cluster, "deaf") as channel:
        # It sends no Beat, which is what tells the coordinator that an answer has been read.
        answers = stream(channel, ATTEND, then_silence(hello(listener), *requests))
        removal = next(each.removal for each in answers if each.HasField("removal"))
    assert "its workers do not read their answers" in removal.message
    assert 'bytes_in_flight of tenant "deaf"' in removal.message
    together(others, "barrier")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}


@pytest.mark.slow
def test_a_call_without_a_whole_first_message_is_ended(cluster, then_silence):
    start(cluster)
    (worker,) = cluster.job("vision", "train")
    first_part_of_two_bytes = bytes([14 << 3, 2, 15 << 3 | 2, 1, 0])
    with channel_of(cluster, "slow") as channel:
        calls = [
            stream(channel, ATTEND, then_silence()),
            stream(channel, ATTEND, then_silence(first_part_of_two_bytes)),
            stream(channel, GET_STATUS, then_silence()),
        ]
        for call in calls:
            assert "first message did not come within 10 s" in call.details()
    assert worker.do("add steps 1") == "1"


def test_a_join_is_audited_with_its_origin_whatever_it_claims(cluster, listener, tmp_path):
    log = tmp_path / "audit.jsonl"
    start(cluster, "--audit-log", log)
    with channel_of(cluster, "vision") as channel:
        outcome(channel, ATTEND, hello(listener, "127.0.0.9"))
    lines = wait_until(lambda: [each for each in log.read_text().splitlines() if "joined" in each])
    joined = json.loads(lines[0])
    assert joined["address"].startswith("127.0.0.9:")
    assert joined["origin"] == "127.0.0.1"


def drop_after_handshake(listener, certs, authority):
    """Takes one connection. Returns whether the caller has shown its certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(authority / "ca.crt")
    context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
    context.set_alpn_protocols(["h2"])
    # A server that rejects sends none, and gRPC misses a reset that arrives together with data.
    context.num_tickets = 0
    with listener.accept()[0] as connection, contextlib.suppress(ssl.SSLError, ConnectionError):
        connection.settimeout(WAIT_LIMIT)
        context.wrap_socket(connection, server_side=True).close()
        return True
    return False


def test_a_probe_neither_believes_a_stranger_nor_shows_it_our_certificate(
    cluster, listener, tmp_path
):
    (tmp_path / "other").mkdir()
    with Cluster(tmp_path / "other") as other:
        servers = [cluster.certs("coordinator"), other.certs("coordinator")]
    shown = []
    server = threading.Thread(
        target=lambda: shown.extend(
            drop_after_handshake(listener, each, cluster.ca) for each in servers
        )
    )
    server.start()
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    done = rankwire("status", "--coordinator", address, *cluster.flags("admin"))
    server.join()
    assert shown == [True, False]
    assert "no coordinator answers" in done.stderr


def test_a_worker_that_has_joined_takes_no_hang_up_for_a_rejection(cluster, listener):
    certs = cluster.certs("coordinator")
    cluster.start()
    coordinator = ("127.0.0.1", int(cluster.address.rpartition(":")[2]))
    cluster.address = f"127.0.0.1:{listener.getsockname()[1]}"
    worker = cluster.worker("vision", "train", env={"RANKWIRE_HEARTBEAT_TIMEOUT": "60"})

    def relay_until_answer(command):
        """The worker's probes of the port say nothing, and are relayed like the rest."""
        worker.tell(command)
        with contextlib.ExitStack() as stack:
            ends = {}
            while True:
                ready = select.select([worker.process.stdout, listener, *ends], [], [], WAIT_LIMIT)[
                    0
                ]
                if not ready or ready[0] is worker.process.stdout:
                    return worker.result()
                if ready[0] is listener:
                    near = stack.enter_context(listener.accept()[0])
                    far = stack.enter_context(socket.create_connection(coordinator, WAIT_LIMIT))
                    ends |= {near: far, far: near}
                    continue
                data = b""
                with contextlib.suppress(ConnectionError):
                    data = ready[0].recv(65536)
                    ends[ready[0]].sendall(data)
                if not data:
                    del ends[ends.pop(ready[0])]

    relay_until_answer("start")
    for _ in range(3):
        wait_until(lambda: drop_after_handshake(listener, certs, cluster.ca))
    assert relay_until_answer("add steps 1") == "1"
