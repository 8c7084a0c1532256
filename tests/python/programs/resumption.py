"""Calls whose connection breaks. The heartbeat timeout outlasts the test unless one says otherwise,
so whatever happens here has not waited for an expiry."""

import math
import os
import signal

from scenario import RANK, WAIT_LIMIT, await_cancellation, echo, main, raises, wait_until
from tapped import MIB, SHARED, Call, callee_pid, join, run_checks, runs

import rankwire
from rankwire import rpc_async, rpc_sync, store


def the_request_is_in_the_gap(path):
    Call().check()
    path.stream.pause()
    calls = [Call() for _ in range(20)]
    path.stream.cut()
    path.stream.resume()
    for call in calls:
        call.check()


def the_handler_runs_through_several_breaks(path):
    call = Call(held=True).begun()
    for _ in range(3):
        path.interrupt()
        path.stream.resume()
        Call().check()
    call.release().check()


def the_reply_is_lost_on_its_way(path):
    call = Call(held=True).begun()
    path.stream.pause(requests=False)
    call.release()
    Call().begun()
    path.stream.cut()
    path.stream.resume()
    call.check()


def the_reply_is_made_during_the_break(path):
    calls = [Call(size, size, held=True).begun() for size in (10, 100_000, MIB)]
    path.interrupt()
    calls += [Call(size, size) for size in (10, MIB)]
    for call in calls:
        call.release()
    path.stream.resume()
    for call in calls:
        call.check()


def the_port_refuses_more_often_than_connect_retries(path):
    call = Call(held=True).begun()
    path.stream.refuse()
    path.stream.cut()
    # The third attempt comes after 0.15 s.
    with raises(rankwire.Timeout, "worker1"):
        rpc_sync(1, await_cancellation, ("refused",), timeout=0.5)
    assert not call.future.done()
    path.stream.resume()
    call.release().check()


def a_cancellation_reaches_the_handler_afterwards(path):
    other = Call(held=True).begun()
    future = rpc_async(1, await_cancellation, ("dropped",))
    store().wait("dropped begun")
    path.interrupt()
    unsent = Call()
    assert future.cancel()
    assert unsent.future.cancel()
    path.stream.resume()
    store().wait("dropped cancelled")
    other.release().check()
    assert runs(unsent.key) == 0


def time_out_during_a_break(path, key):
    future = rpc_async(1, await_cancellation, (key,), timeout=0.5)
    wait_until(lambda: store().check(f"{key} begun") or future.done())
    path.stream.refuse()
    path.stream.cut()
    with raises(rankwire.Timeout, "worker1"):
        future.wait()
    path.stream.resume()
    wait_until(lambda: store().check(f"{key} cancelled") or not store().check(f"{key} begun"))


def a_timeout_reaches_the_handler_afterwards(path):
    other = Call(held=True).begun()
    time_out_during_a_break(path, "late")
    other.release().check()


def so_they_do_when_no_other_call_is_left(path):
    time_out_during_a_break(path, "alone")
    future = rpc_async(1, await_cancellation, ("only",))
    store().wait("only begun")
    path.stream.pause()
    assert future.cancel()
    path.interrupt()
    path.stream.resume()
    store().wait("only cancelled", timeout=WAIT_LIMIT)


class Tally:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return self.count

    def __del__(self):
        store().set("tally freed", str(self.count))


def references_count_each_message_once(path):
    path.stream.pause()
    tally = rankwire.remote(1, Tally)
    for count in range(1, 4):
        futures = [tally.rpc_async().add(), rpc_async(1, echo, (tally,))]
        path.stream.cut()
        path.stream.resume()
        assert futures[0].wait() == count
        assert futures[1].wait().owner().rank == 1
        path.stream.pause()
    assert not store().check("tally freed")
    path.stream.resume()
    path.stream.cut()
    del tally, futures
    assert store().get("tally freed") == b"3"


def a_payload_on_the_stream_is_cut_again_and_again(path):
    path.bulk.refuse()
    path.bulk.cut()
    path.stream.pause_after(MIB // 2)
    call, cuts = Call(3 * MIB, 3 * MIB), 0
    while not call.future.done():
        wait_until(lambda: path.stream.paused or call.future.done())
        cuts += path.stream.paused
        path.stream.cut()
        path.stream.pause_after(MIB)
        path.stream.resume()
    path.stream.pause_after(math.inf)
    path.stream.resume()
    path.bulk.resume()
    call.check()
    assert cuts >= 3


def bulk_transfers_are_cut_on_their_way(path):
    for taps in [[path.bulk], [path.stream], [path.bulk, path.stream]] * 2:
        for sizes in [(4 * MIB + 1, 10), (10, 4 * MIB - 1)]:
            call = path.stuck(*sizes)
            for tap in taps:
                tap.cut()
            path.bulk.resume()
            call.check()


def the_job_ends_right_after_a_cut(path):
    Call().check()
    path.stream.refuse()
    path.stream.cut()


def breaks():
    on_the_network = [
        bulk_transfers_are_cut_on_their_way,
        a_payload_on_the_stream_is_cut_again_and_again,
    ]
    run_checks(
        the_request_is_in_the_gap,
        the_handler_runs_through_several_breaks,
        the_reply_is_lost_on_its_way,
        the_reply_is_made_during_the_break,
        the_port_refuses_more_often_than_connect_retries,
        a_cancellation_reaches_the_handler_afterwards,
        a_timeout_reaches_the_handler_afterwards,
        so_they_do_when_no_other_call_is_left,
        references_count_each_message_once,
        *([] if SHARED else on_the_network),
        the_job_ends_right_after_a_cut,
        connect_retries=1,
    )


def held_on_each(path, connections):
    """Calls take the connections in turn."""
    wait_until(lambda: Call().check() or path.stream.connections == connections)
    return [Call(size, size, held=True).begun() for size in (10, MIB) for _ in range(connections)]


def each_connection_resumes(path):
    for cut in (path.stream.cut_oldest, path.stream.cut, path.stream.cut):
        calls = held_on_each(path, 3)
        cut()
        calls += [Call(MIB, MIB) for _ in range(3)]
        for call in calls:
            call.release()
        for call in calls:
            call.check()


def several_connections():
    run_checks(each_connection_resumes, connections=3)


def shutdown_with_a_call_in_the_gap():
    path = join()
    if RANK == 0:
        Call().check()
        path.stream.pause()
        future = rpc_async(1, echo, (bytes(MIB),))
        path.stream.cut()
        path.stream.resume()
    rankwire.shutdown(timeout=WAIT_LIMIT)
    assert RANK != 0 or future.wait() == bytes(MIB)


def killed_during_the_break():
    """First the caller, rank 2, and then the callee."""
    path = join()
    if RANK == 2:
        store().set("pid", str(os.getpid()))
        rpc_sync(1, await_cancellation, ("orphan",))
    if RANK == 1:
        signal.pause()
    pid, call = callee_pid(), Call(held=True).begun()
    store().wait("orphan begun")
    path.interrupt()
    os.kill(int(store().get("pid")), signal.SIGKILL)
    store().wait("orphan cancelled", timeout=WAIT_LIMIT)
    unsent = Call(MIB)
    os.kill(pid, signal.SIGKILL)
    for each in (call, unsent):
        with raises(rankwire.WorkerLost, "worker1"):
            each.future.wait()


def count_until_cancelled(key):
    store().add(f"runs of {key}", 1)
    wait_until(lambda: rankwire.current_call().cancelled() or store().check("enough"))
    if rankwire.current_call().cancelled():
        store().set("expired", key)


def assert_expired(future, key, message):
    with raises(rankwire.Error, message) as caught:
        future.wait()
    assert "UNAVAILABLE" in repr(caught.exception.code), caught.exception.code
    assert store().get("expired", timeout=WAIT_LIMIT) == key.encode()


def both_ends_give_up(path):
    future = rpc_async(1, count_until_cancelled, ("cut off",))
    wait_until(lambda: runs("cut off"))
    path.stream.refuse()
    path.stream.cut()
    assert_expired(future, "cut off", 'cannot reach worker "worker1"')
    path.stream.resume()
    Call().check()
    assert runs("cut off") == 1


def an_unanswered_redial_is_replaced(path):
    call = Call(held=True).begun()
    path.stream.ignore_next(1)
    path.stream.cut()
    call.release().check()
    assert path.stream.ignored == 1


def unanswered_redial():
    run_checks(an_unanswered_redial_is_replaced)


def a_silent_stream_is_replaced(path):
    call = Call(held=True).begun()
    path.stream.swallow()
    call.release().check()


def silent_stream():
    run_checks(a_silent_stream_is_replaced, heartbeat_timeout=2)


def expiry():
    run_checks(both_ends_give_up, heartbeat_timeout=2)


def the_callee_gives_up_first(path):
    """The caller still hears the callee on its other connection, so it goes on trying."""
    for call in held_on_each(path, 2):
        call.release().check()
    futures = {}
    for key in ("first", "second"):
        futures[key] = rpc_async(1, count_until_cancelled, (key,))
        wait_until(lambda key=key: runs(key))
    path.stream.refuse()
    path.stream.cut_oldest()
    key = store().get("expired", timeout=WAIT_LIMIT).decode()
    path.stream.resume()
    assert_expired(futures.pop(key), key, "may have run, and was not sent again")
    store().set("enough", "")
    futures.popitem()[1].wait()
    assert runs("first") == runs("second") == 1


def expiry_at_the_callee():
    run_checks(the_callee_gives_up_first, heartbeat_timeout=2, connections=2)


if __name__ == "__main__":
    main()
