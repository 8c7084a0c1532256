"""The place in which a function runs: its context, its children, and the calls that wait for it."""

import asyncio
import concurrent.futures
import contextvars
import decimal
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from scenario import WAIT_LIMIT, await_key, echo, wait_until

import rankwire
from rankwire import rpc_async, rpc_sync

MIB = 1 << 20
# Four times the default `queue_bytes`.
OPEN_MIB = 128

mark = contextvars.ContextVar("mark", default=None)


def set_mark():
    found = mark.get(), decimal.getcontext().prec
    mark.set("an earlier call's")
    decimal.getcontext().prec = 3
    return found


async def set_mark_in_coroutine():
    return set_mark()


def register_set_mark():
    rankwire.function(set_mark)


@pytest.mark.parametrize("function", [set_mark, set_mark_in_coroutine, "set_mark"])
def test_no_context_variable_passes_from_one_call_to_the_next(function):
    rpc_sync(1, register_set_mark)
    assert {tuple(rpc_sync(1, function)) for _ in range(50)} == {(None, 28)}


def send_a_lock():
    rpc_sync(2, id, (threading.Lock(),))


def test_a_function_whose_own_call_cannot_be_pickled_gets_that_error():
    with pytest.raises(rankwire.SerializationError, match="cannot pickle"):
        rpc_sync(1, send_a_lock)


def blocked_signals():
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def terminate_children():
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(blocked_signals).result()
    return child.wait(WAIT_LIMIT), blocked_signals() | in_thread


async def terminate_children_in_coroutine():
    return terminate_children()


@pytest.mark.parametrize("function", [terminate_children, terminate_children_in_coroutine])
def test_a_functions_children_and_threads_get_signals(function):
    assert rpc_sync(1, function) == (-signal.SIGTERM, set())


def test_so_do_those_of_a_callback():
    seen = concurrent.futures.Future()
    future = rpc_async(1, await_key, ("callback added",))
    future.add_done_callback(lambda _: seen.set_result(blocked_signals()))
    rankwire.store().set("callback added", "")
    assert seen.result(WAIT_LIMIT) == set()


def leave_a_daemon_process():
    child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    child.start()
    return child.is_alive()


def test_a_daemon_process_does_not_keep_the_job_from_ending():
    """At exit, multiprocessing terminates it and waits for it."""
    assert rpc_sync(2, leave_a_daemon_process)


begun, release = [], concurrent.futures.Future()


async def await_release(_):
    begun.append(None)
    await asyncio.shield(asyncio.wrap_future(release))


def defer_to_release(_):
    begun.append(None)
    return rankwire.Deferred(release)


def count_begun():
    return len(begun)


def release_all():
    """Returns how many calls had begun."""
    count = len(begun)
    release.set_result(None)
    return count


def reset_release():
    begun.clear()
    globals()["release"] = concurrent.futures.Future()


@pytest.mark.parametrize("function", [await_release, defer_to_release])
def test_calls_wait_while_unanswered_ones_hold_much_memory(function):
    rpc_sync(1, reset_release)
    batch = np.zeros(MIB, "u1")
    futures = [rpc_async(1, function, (batch,)) for _ in range(OPEN_MIB + 48)]
    wait_until(lambda: rpc_sync(1, count_begun) >= OPEN_MIB)
    assert rpc_sync(1, release_all) == OPEN_MIB
    assert [each.wait() for each in futures] == [None] * len(futures)


def wait_for_release():
    release.result()


def ask_busy_worker():
    begun.append(None)
    rpc_sync(2, wait_for_release)


def count_threads():
    return len(os.listdir("/proc/self/task"))


def test_calls_wait_while_many_functions_wait_for_a_busy_worker():
    rpc_sync(1, reset_release)
    rpc_sync(2, reset_release)
    opener = rpc_sync(2, start_opener)
    futures = [rpc_async(1, ask_busy_worker) for _ in range(1500)]
    # These two are nested, so they pass the calls that are held back.
    wait_until(lambda: rpc_sync(0, rpc_sync, (1, count_begun)) >= 100)
    assert rpc_sync(0, rpc_sync, (1, count_threads)) < 300
    rankwire.store().set(opener, "")
    assert [each.wait() for each in futures] == [None] * len(futures)


def start_opener():
    """The release comes from a thread, since calls will have taken every slot."""
    threading.Thread(target=lambda: (rankwire.store().get("open"), release_all())).start()
    return "open"


async def echo_in_coroutine(value):
    return value


async def call_back(_):
    return await rpc_async(1, echo_in_coroutine, (7,))


async def fan_out(count):
    """It sends more than the queues hold, to a function that needs this event loop to answer."""
    batch = np.zeros(MIB, "u1")
    return await asyncio.gather(*(rpc_async(2, call_back, (batch,)) for _ in range(count)))


def test_a_coroutine_does_not_stop_its_loop_for_calls_that_need_that_loop():
    assert rpc_sync(1, fan_out, (2 * OPEN_MIB,)) == [7] * 2 * OPEN_MIB


executor = concurrent.futures.ThreadPoolExecutor(1)


def ask_through_executor(wait, batch):
    def work():
        release.result()
        return rpc_async(0, len, (batch,)).wait() if wait else rpc_sync(0, len, (batch,))

    begun.append(None)
    return rankwire.Deferred(executor.submit(work))


@pytest.mark.parametrize("wait", [False, True])
def test_an_executors_calls_pass_those_that_wait_for_it(wait):
    """This worker calls itself, so its executor's calls could join the queue that is full."""
    reset_release()
    batch = np.zeros(MIB, "u1")
    futures = [rpc_async(0, ask_through_executor, (wait, batch)) for _ in range(OPEN_MIB + 8)]
    wait_until(lambda: len(begun) == OPEN_MIB)
    release_all()
    assert [each.wait() for each in futures] == [MIB] * len(futures)


def test_functions_that_outlast_the_timeout_of_remote_still_hold_calls_back():
    rpc_sync(1, reset_release)
    batch = np.zeros(MIB, "u1")
    references = [rankwire.remote(1, await_release, (batch,)) for _ in range(OPEN_MIB)]
    wait_until(lambda: rpc_sync(1, count_begun) == OPEN_MIB)
    for each in references:
        each._handle.creation.cancel()  # As its timeout would.
    with pytest.raises(rankwire.Timeout):
        rpc_sync(1, await_release, (batch,), timeout=0.3)
    assert rpc_sync(1, release_all) == OPEN_MIB


def add_one(previous):
    return previous.to_here() + 1


def test_a_long_chain_of_references_that_wait_for_each_other_completes():
    reference = rankwire.remote(2, await_key, ("chain made",)).remote().__len__()
    for _ in range(300):
        reference = rankwire.remote(1, add_one, (reference,))
    rankwire.store().set("chain made", "")
    assert rpc_sync(2, echo, (reference,)).to_here() == 300
