"""`rankwire.Future`: waiting, callbacks, cancellation and asyncio."""

import asyncio
import concurrent.futures
import gc
import operator
import queue
import threading
import weakref

import pytest
from scenario import await_cancellation, await_key, echo, wait_until

import rankwire
from rankwire import rpc_async, rpc_sync


class Witness:
    """Arrives as the id of the thread that unpickled it."""

    def __reduce__(self):
        return threading.get_ident, ()


def test_a_reply_is_read_by_the_thread_that_asks_for_it():
    future = rpc_async(1, Witness)
    wait_until(future.done)
    assert future.wait() == threading.get_ident()


@pytest.mark.parametrize("read", [False, True])
def test_a_future_that_is_done_is_done_for_the_standard_library(read):
    future, seen = rpc_async(1, echo, (1,)), []
    wait_until(future.wait if read else future.done)
    assert concurrent.futures.wait([future], timeout=0).done == {future}
    future.add_done_callback(seen.append)
    assert (seen, future.wait()) == ([future], 1)


def test_threads_that_wait_in_different_ways_share_one_result():
    def watch(future):
        return next(concurrent.futures.as_completed([future])).result()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            future = rpc_async(1, list)
            waits = [pool.submit(way, future) for way in [rankwire.Future.wait, watch] * 2]
            assert all(each.result() is future.wait() for each in waits)


def test_a_future_in_a_cycle_with_its_result_is_collected():
    future = rpc_async(1, list)
    future.wait().append(future)
    reference = weakref.ref(future)
    del future
    gc.collect()
    assert reference() is None


def test_a_future_gives_its_result_again_and_again():
    future = rpc_async(1, list, ("ab",))
    assert future.wait() == ["a", "b"]
    assert future.result() is future.wait()
    assert (future.done(), future.exception(), future.cancel()) == (True, None, False)


def test_a_future_holds_its_exception():
    future = rpc_async(1, operator.truediv, (1, 0))
    assert isinstance(future.exception(), ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        future.wait()


def test_a_call_outlasts_a_wait_that_times_out():
    future = rpc_async(1, await_key, ("outlast",))
    for timeout in [0, 0.01, -1]:
        with pytest.raises(concurrent.futures.TimeoutError):
            future.result(timeout)
    assert not future.done()
    rankwire.store().set("outlast", "late")
    assert future.wait() == b"late"


def test_a_calls_own_timeout_completes_its_future():
    future = rpc_async(1, await_cancellation, ("deadline",), timeout=0.05)
    assert isinstance(future.exception(), rankwire.Timeout)


def test_a_cancelled_future_is_done_for_everyone():
    future, seen = rpc_async(1, await_cancellation, ("cancel",)), queue.Queue()
    future.add_done_callback(seen.put)
    assert (future.cancel(), future.cancel(), future.cancelled()) == (True, True, True)
    assert seen.get() is future
    assert concurrent.futures.wait([future]).done == {future}
    with pytest.raises(concurrent.futures.CancelledError):
        future.wait()


def test_a_cancel_that_races_the_reply_has_one_outcome():
    for number in range(300):
        future = rpc_async(1, echo, (number,))
        if number % 2:
            rpc_sync(2, int)
        assert future.cancelled() if future.cancel() else future.wait() == number


def test_callbacks_run_unprompted_and_may_call():
    future, seen = rpc_async(1, await_key, ("callback",)), queue.Queue()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: seen.put(rpc_sync(2, len, (done.result(),))))
    rankwire.store().set("callback", "four")
    assert seen.get() == 4
    future.add_done_callback(seen.put)
    assert seen.get_nowait() is future


def test_a_dropped_future_does_not_cancel_its_call():
    rpc_async(1, lambda: rankwire.store().set("dropped", "ran"))
    assert rankwire.store().get("dropped") == b"ran"


def test_concurrent_futures_waits_for_them():
    slow, quick = rpc_async(1, await_key, ("slow",)), rpc_async(2, echo, (1,))
    first = concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED")
    assert first == ({quick}, {slow})
    order = concurrent.futures.as_completed([slow, quick])
    assert next(order) is quick
    rankwire.store().set("slow", "")
    assert list(order) == [slow]


def test_futures_are_awaited():
    async def main():
        assert await asyncio.gather(*(rpc_async(n % 3, echo, (n,)) for n in range(9))) == [
            *range(9)
        ]
        assert await asyncio.wrap_future(rpc_async(1, echo, (1,))) == 1
        with pytest.raises(KeyError):
            await rpc_async(1, operator.getitem, ({}, 1))
        with pytest.raises(RuntimeError, match="StopIteration"):
            await rpc_async(1, next, (iter([]),))

    asyncio.run(main())


def test_cancelling_the_awaiting_task_cancels_the_call():
    future = rpc_async(1, await_cancellation, ("task",))
    rankwire.store().wait("task begun")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.01))
    assert future.cancelled()
    rankwire.store().wait("task cancelled")
