"""Calls in a healthy job: targets, functions, arguments, nesting and cancellation."""

import asyncio
import concurrent.futures
import enum
import functools
import math
import operator
import os
import time

import pytest
from scenario import await_cancellation, echo

import rankwire
from rankwire import rpc_async, rpc_sync


class Role(enum.IntEnum):
    TRAINER = 2


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor

    def inverse(self, value):
        return value / self.factor


def describe_call():
    call = rankwire.current_call()
    return call.worker, call.role, call.tenant, call.time_left(), call.cancelled()


def bounce(depth):
    return depth and 1 + rpc_sync((rankwire.me().rank + 1) % 3, bounce, (depth - 1,))


def bounce_on_futures(depth):
    return depth and 1 + rpc_async(depth % 3, bounce_on_futures, (depth - 1,)).wait()


async def bounce_awaiting(depth):
    return depth and 1 + await rpc_async(depth % 3, bounce_awaiting, (depth - 1,))


@functools.cache
def barrier_of(size):
    return asyncio.Barrier(size)


async def meet(size):
    await barrier_of(size).wait()
    return rankwire.current_call().worker


async def sleep_until_cancelled(key):
    rankwire.store().set(f"{key} begun", "")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        rankwire.store().set(f"{key} cancelled", "")
        raise


released = set()


def hold(how):
    """It never waits in Rankwire, which would hand its work to another thread."""
    while how not in released:
        if how == "sleeping":
            time.sleep(0.001)


def release(how):
    released.add(how)


def version():
    return "old"


def redefine():
    globals()["version"] = lambda: "new"


def register():
    rankwire.function(name="sum")(lambda a, b=0: a + b)
    rankwire.function(name="upper", raw=True)(bytes.upper)


def test_a_worker_is_given_by_name_rank_or_info():
    for target in ["worker2", 2, rankwire.workers()[2], Role.TRAINER]:
        assert rpc_sync(target, rankwire.me) == rankwire.worker(target)
        assert rankwire.worker(target)[:2] == ("worker2", 2)
    assert rpc_sync(0, os.getpid) == os.getpid() != rpc_sync(1, os.getpid)


def test_the_table_lists_every_worker_in_rank_order():
    table = rankwire.workers()
    assert [(each.name, each.rank, each.ip, each.state) for each in table] == [
        (f"worker{rank}", rank, "127.0.0.1", "RUNNING") for rank in range(3)
    ]
    assert len({each.port for each in table}) == 3
    assert rankwire.me() == table[0]
    assert rankwire.generation() == 1


def test_any_importable_callable_runs():
    assert rpc_sync(1, operator.add, (2, 3)) == 5
    assert rpc_sync(1, int, ["ff"], {"base": 16}) == 255
    assert rpc_sync(1, Scaler(3), (2,)) == 6
    assert rpc_sync(1, Scaler(4).inverse, (2,)) == 0.5
    assert rpc_sync(1, functools.partial(pow, 2), (5,)) == 32
    assert rpc_sync(1, Scaler, (7,)).factor == 7
    assert rpc_sync(1, echo, (None,)) is None


def test_a_function_that_the_callee_redefines_is_seen():
    assert rpc_sync(1, version) == "old"
    rpc_sync(1, redefine)
    assert rpc_sync(1, version) == "new"


def test_plain_data_keeps_its_types_and_its_cycles():
    data = [None, True, 1 << 70, 0.5, "\ud800", b"", (1,), {"role": Role.TRAINER}]
    assert repr(rpc_sync(1, echo, (data[:-1],))) == repr(data[:-1])
    assert repr(rpc_sync(1, echo, (data,))) == repr(data)
    cycle = []
    cycle.append(cycle)
    arrived = rpc_sync(1, echo, (cycle,))
    assert arrived[0] is arrived


@pytest.mark.parametrize("how", ["sleeping", "spinning"])
def test_a_slow_function_does_not_hold_up_the_calls_behind_it(how):
    before = [rpc_async(1, echo, (number,)) for number in range(50)]
    slow = rpc_async(1, hold, (how,))
    behind = [rpc_async(1, echo, (number,)) for number in range(50)]
    assert [each.wait() for each in before + behind] == [*range(50)] * 2
    assert not slow.done()
    rpc_sync(1, release, (how,))
    slow.wait()


def test_lambdas_and_closures_travel_both_ways():
    offset = 10

    def make_adder(amount):
        return lambda value: value + amount + offset

    assert rpc_sync(1, lambda: (rankwire.me().rank, offset)) == (1, 10)
    assert rpc_sync(1, make_adder, (5,))(1) == 16


@pytest.mark.parametrize("size", [0, 5 << 20])
def test_bytes_arrive_whole(size):
    data = os.urandom(size)
    assert rpc_sync(1, echo, (data,)) == data


def test_a_registered_function_is_called_by_name():
    rpc_sync(1, register)
    assert rpc_sync(1, "sum", (1, 2)) == 3
    assert rpc_async(1, "sum", kwargs={"a": 4}).wait() == 4
    assert rpc_sync(1, "upper", (b"abc\xff",), raw=True) == b"ABC\xff"
    assert rpc_sync(1, "upper", (b"",), raw=True) == b""
    with pytest.raises(rankwire.SerializationError, match="raw=True"):
        rpc_sync(1, "upper", (None,))
    with pytest.raises(rankwire.SerializationError, match="JSON"):
        rpc_sync(1, "sum", ({1},))
    with pytest.raises(TypeError, match="not both"):
        rpc_sync(1, "sum", (1,), {"b": 2})


def test_a_function_knows_its_call():
    *caller, time_left, cancelled = rpc_sync(1, describe_call, timeout=100)
    assert (caller, cancelled) == (["worker0", "worker", "default"], False)
    assert 0 < time_left <= 100.1
    assert rpc_sync(1, describe_call, timeout=math.inf)[3] == math.inf
    assert rankwire.current_call() is None


@pytest.mark.parametrize("function", [bounce, bounce_on_futures, bounce_awaiting])
def test_calls_nest_deeper_than_the_pool(function):
    assert rpc_sync(1, function, (40,)) == 40


def test_many_threads_call_at_once():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda number: rpc_sync(number % 3, echo, (number,)), range(400))
    assert list(results) == list(range(400))


def test_more_coroutines_than_threads_run_at_once():
    futures = [rpc_async(1, meet, (50,)) for _ in range(50)]
    assert [each.wait() for each in futures] == ["worker0"] * 50


@pytest.mark.parametrize("function", [sleep_until_cancelled, await_cancellation])
def test_a_cancellation_reaches_the_function(function):
    key = function.__name__
    future = rpc_async(1, function, (key,))
    rankwire.store().wait(f"{key} begun")
    assert future.cancel()
    assert rankwire.store().get(f"{key} cancelled") == b""


def test_a_timeout_is_a_timeout_error():
    with pytest.raises(rankwire.Timeout, match="worker1") as caught:
        rpc_sync(1, sleep_until_cancelled, ("timeout",), timeout=0.05)
    assert isinstance(caught.value, TimeoutError)
    assert str(caught.value).startswith('calling "') and "rankwire.python" not in str(caught.value)
    assert caught.value.code == "DEADLINE_EXCEEDED"
