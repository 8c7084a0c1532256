"""What a stock client's calls can make a worker hold."""

import contextlib
import re
import resource
import threading
from pathlib import Path

import grpc
import pytest
from support.command import WAIT_LIMIT, wait_until
from support.standard_client import connect

MIB = 1 << 20
SEND = "/paddle.distributed.RpcBaseService/Send"
SMALL = b"\n\2hi"


def request_of(mebibytes):
    """For 2 to 127 MiB, whose length takes four bytes."""
    size = mebibytes * MIB
    length = bytes(size >> shift & 127 | (shift < 21) << 7 for shift in range(0, 28, 7))
    return b"\n" + length + bytes(size)


def memory(worker, field):
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def is_sanitized(worker):
    return re.search("lib[at]san", Path(f"/proc/{worker.process.pid}/maps").read_text())


@pytest.fixture
def served(cluster):
    return cluster.start().job("vision", "train")[0]


@pytest.fixture
def dial(cluster, served):
    """Each channel is a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    options.append(("grpc.http2.bdp_probe", 0))  # Or a window may grow to take a reply unread.
    with contextlib.ExitStack() as channels:

        def open_channel(role="client"):
            certs = cluster.certs(role, "vision", "train")
            place = (served.do("address"), "train.vision.rankwire", cluster.ca, certs)
            return channels.enter_context(connect(*place, *options))

        yield open_channel


@pytest.fixture
def stall():
    """Opens calls whose requests never come, and returns once the server has seen them."""
    ended = threading.Event()

    def open_calls(channel, count):
        calls = [channel.stream_unary(SEND).future(iter(ended.wait, True)) for _ in range(count)]
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", WAIT_LIMIT, wait_for_ready=True)
        return calls

    yield open_calls
    ended.set()


def send(channel, request=SMALL, timeout=WAIT_LIMIT):
    return channel.unary_unary(SEND).future(request, timeout)


def test_a_request_is_read_only_when_its_connection_and_its_identity_have_room(dial, stall):
    """By default a connection has room for two requests, and an identity for eight."""
    first = dial()
    stalled = stall(first, 2)
    waiting = send(first)
    assert send(first, timeout=0.2).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert send(dial()).result() == SMALL

    stalled += [call for _ in range(3) for call in stall(dial(), 2)]
    assert send(dial(), timeout=0.2).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert send(dial("worker")).result() == SMALL
    assert not waiting.done()
    stalled[0].cancel()
    assert waiting.result() == SMALL


def test_a_burst_of_small_calls_waits_and_only_a_larger_one_is_refused(dial, stall):
    channels = [dial(), dial()]
    stalled = [call for each in channels for call in stall(each, 2)]
    calls = [send(each) for each in channels for _ in range(513)]
    wait_until(lambda: sum(each.done() for each in calls) == 2)
    for each in stalled:
        each.cancel()
    refused = [each for each in calls if each.code() != grpc.StatusCode.OK]
    assert [each.code() for each in refused] == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 2
    assert "already wait to be read" in refused[0].details()


def test_many_large_requests_are_not_buffered_together(served, dial):
    count, mebibytes = 40, 8
    before = memory(served, "VmHWM")
    invoke = dial().unary_unary("/paddle.distributed.RpcBaseService/InvokeRpc")
    request = request_of(mebibytes)
    calls = [invoke.future(request, WAIT_LIMIT) for _ in range(count)]
    assert {each.code() for each in calls} == {grpc.StatusCode.NOT_FOUND}
    if not is_sanitized(served):  # A sanitizer keeps freed memory.
        assert memory(served, "VmHWM") - before < count * mebibytes * MIB / 2


def test_replies_that_are_not_read_use_up_the_room_of_their_connection(dial):
    channel, request = dial(), request_of(48)
    unread = []
    for _ in range(3):
        unread.append(channel.unary_stream(SEND)(request, WAIT_LIMIT))
        unread[-1].initial_metadata()  # It leaves with the first bytes of the reply.
    assert send(channel, timeout=0.2).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert len(next(unread[0])) == len(request)
    assert send(channel).result() == SMALL


def test_a_request_that_finds_no_memory_fails_alone(served, dial):
    if is_sanitized(served):
        pytest.skip("a sanitizer's own allocator fails under a limit on memory")
    channel = dial()
    assert send(channel).result() == SMALL
    # Enough for gRPC to receive it, and not for a copy.
    most = memory(served, "VmData") + 90 * MIB
    resource.prlimit(served.process.pid, resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
    refused = send(channel, request_of(60))
    assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "no memory" in refused.details()
    assert send(channel).result() == SMALL
