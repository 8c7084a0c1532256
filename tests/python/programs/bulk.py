"""Large payloads between workers that share no memory."""

import contextlib
import os
import signal
import socket
import ssl
import stat
import threading
import time

from scenario import RANK, echo, main, raises, wait_until
from support import command
from support.tap import in_front_of
from tapped import (
    BULK,
    BULK_PORT,
    MARKER,
    MIB,
    Call,
    callee_pid,
    join,
    run_checks,
    runs,
    thread_names,
)

import rankwire
from rankwire import rpc_sync

CORES = len(os.sched_getaffinity(0))


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", BULK_PORT)) == 0


def nothing_is_opened_for_small_payloads(path):
    for size in (10, 100_000, 128 * 1024 - 1000):
        Call(size, size).check()
    assert not is_listening()
    assert "rw-bulk" not in thread_names(os.getpid()) + thread_names(callee_pid())
    assert path.bulk.accepted == 0


def large_payloads_avoid_the_stream(path):
    path.await_bulk()
    assert is_listening()
    for size in (128 * 1024 + 1, MIB, 3 * MIB + 7):
        before = path.bulk.carried
        assert path.avoids_the_stream(size)
        assert path.bulk.carried - before > 2 * size


def a_larger_one_takes_more_connections_and_threads(path):
    call = path.stuck(8 * MIB)
    wait_until(lambda: path.bulk.connections >= 4)
    path.bulk.resume()
    call.check()
    assert path.bulk.connections <= 8
    for pid in (os.getpid(), callee_pid()):
        wait_until(lambda pid=pid: thread_names(pid).count("rw-bulk") >= min(CORES, 4))
        assert thread_names(pid).count("rw-bulk") <= min(CORES, 8)


def send_the_marker(path):
    path.await_bulk()
    data, before = MARKER * (MIB // len(MARKER)), path.bulk.carried
    assert rpc_sync(1, echo, (data,)) == data
    assert path.bulk.carried - before > 2 * MIB


def the_path_cannot_read_them(path):
    send_the_marker(path)
    assert not path.bulk.saw_marker
    assert not path.stream.saw_marker


def sockets():
    """The local and the remote port of each TCP socket of this process."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.stat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    if copy.family != socket.AF_UNIX:
                        found.append(copy.getsockname()[1])
                        found.append(copy.getpeername()[1])
    return found


def a_forked_child_has_no_bulk_socket():
    """Only a child of a process that has some can tell."""
    assert BULK_PORT in sockets()
    child = os.fork()
    if child == 0:
        os._exit(BULK_PORT in sockets())
    assert os.waitpid(child, 0)[1] == 0


def small_calls_pass_a_stuck_payload(path):
    call = path.stuck()
    Call().check()
    assert runs(call.key) == 0
    path.bulk.resume()
    call.check()


def cancelled_transfers_never_run_and_return_their_credit(path):
    """Together they are several times `queue_bytes`."""
    calls = []
    for sizes in [(4 * MIB, 10), (10, 4 * MIB)] * 3:
        calls.append(path.stuck(*sizes))
        assert calls[-1].future.cancel()
        Call().check()
        path.bulk.resume()
    path.await_bulk()
    assert [runs(call.key) for call in calls] == [0, 1] * 3


def a_stuck_transfer_times_out(path):
    path.await_bulk()
    path.bulk.pause()
    for sizes in [(MIB, 10), (10, MIB)]:
        with raises(rankwire.Timeout, "worker1"):
            Call(*sizes, timeout=0.1).future.wait()
    path.bulk.resume()
    path.await_bulk()


def max_payload_holds_both_ways(path):
    """The callee's is the lower one, so it refuses a request that is already on its way."""
    request, reply = Call(request=9 * MIB), Call(reply=9 * MIB)
    for call in (request, reply):
        with raises(rankwire.Error, "max_payload"):
            call.future.wait()
    assert runs(request.key) == 0
    assert path.avoids_the_stream()


def more_than_the_credit_is_under_way(path):
    before = path.stream.carried
    for call in [Call(MIB, MIB) for _ in range(16)]:
        call.check()
    assert path.stream.carried - before < MIB


def by_default():
    run_checks(
        nothing_is_opened_for_small_payloads,
        large_payloads_avoid_the_stream,
        a_larger_one_takes_more_connections_and_threads,
        the_path_cannot_read_them,
        small_calls_pass_a_stuck_payload,
        cancelled_transfers_never_run_and_return_their_credit,
        a_stuck_transfer_times_out,
        max_payload_holds_both_ways,
        more_than_the_credit_is_under_way,
        max_payload=(16 if RANK == 0 else 8) * MIB + 4096,
        queue_bytes=4 * MIB,
    )
    assert RANK != 1 or not is_listening()


def the_path_reads_them(path):
    send_the_marker(path)
    assert path.bulk.saw_marker
    call = path.stuck()
    path.bulk.cut()
    path.bulk.resume()
    call.check()


def insecure():
    run_checks(the_path_reads_them, insecure=True)


def none_is_made(path):
    Call(4 * MIB, 4 * MIB).check()
    assert not is_listening()
    assert path.bulk.carried + path.stream.carried < MIB


def in_shared_memory():
    run_checks(none_is_made)


def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def lives(host):
    """A job of one calls itself, so one process has both ends. The local rank is 3."""
    before = resources()
    for _ in range(2):
        rankwire.init(listen=host, local_rank=3, heartbeat_timeout=3600)
        data = os.urandom(4 * MIB)
        wait_until(lambda data=data: rpc_sync(0, echo, (data,)) == data and is_connected())
        assert rpc_sync(0, echo, (data,)) == data
        a_forked_child_has_no_bulk_socket()
        assert rpc_sync(0, echo, (data,)) == data
        rankwire.shutdown()
        assert BULK_PORT not in sockets()
        wait_until(lambda: resources() == before)


def is_connected():
    """The listener has the port once, and each connection twice."""
    return sockets().count(BULK_PORT) >= 3


def bad_ports():
    for port in (-1, 65536):
        with raises(rankwire.ConfigError, "bulk_port"):
            rankwire.init(bulk_port=port)
    with raises(rankwire.ConfigError, "bulk_port plus the local rank is 65536"):
        rankwire.init(bulk_port=65535, local_rank=1)


def on_the_stream(path):
    before = path.stream.carried
    Call(MIB, MIB).check()
    assert path.stream.carried - before > 2 * MIB


@contextlib.contextmanager
def impostor(path, answer):
    """Something else has the bulk port for a while. Gives the list of what `answer` returned."""
    path.bulk.refuse()
    path.bulk.cut()
    listener = socket.create_server((in_front_of(BULK).split(":")[0], BULK_PORT))
    results = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    results.append(answer(connection))

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield results
    listener.shutdown(socket.SHUT_RDWR)
    thread.join()
    listener.close()
    path.bulk.resume()


def doctor():
    return command.rankwire("doctor").stdout


def await_doctor(path, cause):
    """A worker tries again only while it has a large payload."""
    warning = "large payloads are slower, since 1 of 2 workers lack bulk connections "
    wait_until(
        lambda: on_the_stream(path) or f"{warning}{cause}: set RANKWIRE_BULK_PORT" in doctor()
    )


def the_port_is_taken(path):
    with socket.create_server(("127.0.0.1", BULK_PORT)):
        on_the_stream(path)
        assert path.bulk.accepted == 0
        await_doctor(path, f'("worker1": cannot listen at {BULK}: Address already in use)')
    path.await_bulk(MIB // 4)


def the_port_refuses(path):
    path.bulk.refuse()
    path.bulk.cut()
    await_doctor(path, f'("worker0": cannot connect to {in_front_of(BULK)}: Connection refused)')
    path.bulk.resume()
    path.await_bulk(MIB // 4)
    wait_until(lambda: "bulk connections" not in doctor())


def the_port_does_not_answer(path):
    accepted = path.bulk.accepted
    path.bulk.pause()
    path.bulk.cut()
    wait_until(lambda: on_the_stream(path) or path.bulk.accepted > accepted)
    on_the_stream(path)
    path.bulk.resume()
    path.await_bulk(MIB // 4)


def another_protocol_answers(path):
    def answer(connection):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with impostor(path, answer) as answered:
        wait_until(lambda: on_the_stream(path) or answered)
    path.await_bulk(MIB // 4)


def a_server_with_a_certificate_answers(path):
    """Even the job's own certificate does not stand in for the key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    folder = os.environ["RANKWIRE_CERTS"]
    context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key")

    def answer(connection):
        try:
            context.wrap_socket(connection, server_side=True).close()
        except ssl.SSLError as error:
            return error.reason
        return "the handshake succeeded"

    with impostor(path, answer) as answered:
        wait_until(lambda: on_the_stream(path) or answered)
    assert set(answered) == {"TLSV1_ALERT_UNKNOWN_CA"}, answered
    path.await_bulk(MIB // 4)


def forget_failures(path):
    """A new stream starts the backoff afresh, which keeps the test short."""
    path.stream.cut()
    path.await_bulk(MIB // 4)


def obstacles():
    checks = [
        the_port_is_taken,
        the_port_refuses,
        the_port_does_not_answer,
        another_protocol_answers,
        a_server_with_a_certificate_answers,
    ]
    run_checks(*(each for check in checks for each in (check, forget_failures)))


def a_request_stalls(path):
    path.stuck().check()
    path.bulk.resume()
    path.await_bulk(MIB // 4)


def a_reply_stalls(path):
    path.stuck(10, 4 * MIB).check()
    path.bulk.resume()
    path.await_bulk(MIB // 4)


def one_connection_stalls_beside_others_that_work(path):
    call = path.stuck(8 * MIB)
    wait_until(lambda: path.bulk.connections >= 4)
    path.bulk.resume()
    call.check()
    path.bulk.swallow(1)
    # Whichever connection a payload takes, calls go on being answered until one is stuck.
    calls, before = [], path.stream.carried
    while path.stream.carried - before < MIB // 4 + 1000 * len(calls):
        assert len(calls) < 200, "what the connection swallowed was never sent again"
        calls.append(Call(8 * MIB if not calls else MIB // 4))
        time.sleep(0.1)  # The pace of the calls.
    for call in calls:
        call.check()


def calls_give_up_sooner_than_a_stall_is_noticed(path):
    path.await_bulk()
    path.bulk.swallow()
    for _ in range(20):
        with contextlib.suppress(rankwire.Timeout):
            Call(MIB // 4, timeout=1).future.wait()
            return
        time.sleep(0.1)  # Between two calls nothing is under way.
    raise AssertionError("every call was given to the stalled connections")


def stall(check):
    run_checks(globals()[check])


def loss(how):
    """The callee is killed or frozen while a request and a reply are on their way."""
    frozen = how == "frozen"
    path = join(heartbeat_timeout=2 if frozen else 3600)
    if RANK == 1:
        signal.pause()
    pid = callee_pid()
    calls = [path.stuck(10, 4 * MIB), Call(4 * MIB)]
    os.kill(pid, signal.SIGSTOP if frozen else signal.SIGKILL)
    for call in calls:
        with raises(rankwire.WorkerLost, "worker1"):
            call.future.wait()
    path.bulk.resume()
    wait_until(lambda: frozen or path.bulk.connections == 0)
    if frozen:
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
