"""Remote references and deferred results, in a healthy job."""

import asyncio
import concurrent.futures
import copy
import gc
import pickle
import threading

import numpy as np
import pytest
from references import (
    Thing,
    alive,
    drop_kept,
    keep,
    kept_names,
    name_of,
    reference_counts,
    times_kept,
)
from scenario import WAIT_LIMIT, await_key, echo, wait_until

import rankwire
from rankwire import Deferred, RRef, remote, rpc_async, rpc_sync

promises = {}
# Nothing may wait for the collector to free it.
gc.disable()
gc.freeze()


class Special(RRef):
    pass


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


class Stuck:
    """Its unpickling says that it has begun, and waits for a key."""

    def __init__(self, key):
        self.key = key

    def __reduce__(self):
        return await_key, (self.key,)


@pytest.fixture(autouse=True)
def everything_is_freed():
    yield
    gc.collect()  # An exception that a check has caught refers to the check's frame.
    for rank in range(3):
        rpc_sync(rank, drop_kept)
    wait_until(lambda: not any(any(rpc_sync(rank, reference_counts)) for rank in range(3)))


def release(key):
    rankwire.store().set(key, "")


def late_thing(key):
    await_key(key)
    return Thing(key)


def late_reference(key, _):
    await_key(key)
    reference = RRef(Thing(key))
    keep("ran")
    return reference


def promise(key):
    promises[key] = concurrent.futures.Future()
    return Deferred(promises[key])


def fulfil(key, value):
    wait_until(lambda: key in promises)
    promises.pop(key).set_result(value)


def fail(text):
    raise KeyError(text)


@pytest.mark.parametrize("owner", [0, 1])
def test_remote_returns_before_its_function_does(owner):
    key = f"early {owner}"
    reference = remote(owner, late_thing, kwargs={"key": key})
    assert reference.owner() == rankwire.worker(owner)
    assert reference.is_owner() == (owner == 0)
    with pytest.raises(rankwire.Timeout):
        reference.to_here(0.01)
    release(key)
    assert reference.to_here().name == key
    assert reference.confirmed_by_owner()


def test_the_owner_has_the_object_itself_and_others_a_copy():
    value = [1]
    reference = RRef(value)
    assert reference.local_value() is reference.to_here() is value
    assert rpc_sync(1, echo, (reference,)).local_value() is value
    assert rpc_sync(1, lambda it: (it.is_owner(), it.to_here()), (reference,)) == (False, [1])
    with pytest.raises(rankwire.Error, match=r'on worker "worker0".*to_here'):
        rpc_sync(1, RRef.local_value, (reference,))


def test_references_travel_inside_anything_beside_arrays_and_keep_their_type():
    first, second, array = remote(1, Thing, ("a",)), Special(Thing("b")), np.arange(10_000)
    back = rpc_sync(2, echo, ({"in": [first, (array, second, first)], "of": lambda: first},))
    one, (same, two, again) = back["in"]
    assert (same == array).all()
    assert same.flags.writeable
    assert (type(one), type(two)) == (RRef, Special)
    assert [name_of(each) for each in (one, two, again, back["of"]())] == ["a", "b", "a", "a"]


def test_a_reference_can_be_passed_on_before_its_object_exists():
    reference = remote(1, late_thing, ("unborn",))
    rpc_sync(2, keep, (reference,))
    # More wait on the owner than its pool has threads.
    reads = [rpc_async(1, lambda it: it.local_value().name, (reference,)) for _ in range(5)]
    reads.append(rpc_async(2, name_of, (reference,)))
    del reference
    rpc_sync(1, release, ("unborn",))
    assert [each.wait() for each in reads] == ["unborn"] * 6


@pytest.mark.parametrize("receiver", [1, 2])
def test_a_reference_can_overtake_its_creation(receiver):
    key = f"overtaken {receiver}"
    reference = remote(1, lambda _: Thing("slow"), (Stuck(key),))
    rankwire.store().wait(f"{key} begun")
    read = rpc_async(receiver, name_of, (reference,))
    del reference
    with pytest.raises(rankwire.Timeout):
        read.wait(0.05)
    release(key)
    assert read.wait() == "slow"


def test_proxies_run_methods_on_the_owner():
    reference = remote(1, list, ([3, 1],))
    assert reference.rpc_sync().sort(reverse=False) is None
    assert reference.rpc_async(timeout=WAIT_LIMIT).index(3).wait() == 1
    popped = reference.remote().pop()
    assert (popped.owner().rank, popped.to_here(), reference.to_here()) == (1, 3, [1])
    with pytest.raises(AttributeError, match="absent"):
        reference.rpc_sync().absent()


@pytest.mark.parametrize("owner", [0, 1])
def test_every_use_raises_the_exception_of_the_function(owner):
    reference = remote(owner, fail, ("no luck",))
    for use in [
        lambda: rpc_sync(2, name_of, (reference,)),
        reference.to_here,
        reference.rpc_sync().method,
        reference.remote().method().to_here,
    ]:
        with pytest.raises(KeyError, match="no luck") as caught:
            use()
        assert "in fail" in str(caught.value.__cause__)


def test_a_creation_that_cannot_be_unpickled_fails_every_holder():
    reference = remote(1, echo, (Unreadable(),))
    for use in [lambda: rpc_sync(2, name_of, (reference,)), reference.to_here]:
        with pytest.raises(rankwire.SerializationError, match="no number"):
            use()


def test_a_creation_that_runs_after_its_timeout_leaves_nothing():
    reference = remote(
        1, lambda _: keep("ran") or Thing("late"), (Stuck("timed out"),), timeout=0.3
    )
    with pytest.raises(rankwire.Timeout):
        reference.to_here()
    del reference
    gc.collect()
    # An object that is dropped later is freed no sooner, so the first drop has come by then.
    assert name_of(remote(1, Thing, ("marker",))) == "marker"
    wait_until(lambda: not any(reference_counts()) and not any(rpc_sync(1, reference_counts)))
    release("timed out")
    if rankwire.store().check("timed out begun"):
        wait_until(lambda: rpc_sync(1, times_kept))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(rankwire.Error, match="nobody"):
        remote("nobody", int)
    with pytest.raises(TypeError, match="must be a function"):
        remote(1, 7)
    with pytest.raises(rankwire.SerializationError):
        remote(1, echo, (threading.Lock(),))
    with pytest.raises(TypeError, match="Future"):
        Deferred(7)


def test_only_a_call_can_pickle_a_reference():
    reference = RRef(1)
    assert copy.deepcopy([reference])[0] is copy.copy(reference) is reference
    for use in [pickle.dumps, rankwire.all_gather, rankwire.broadcast]:
        with pytest.raises(rankwire.SerializationError, match="only in the arguments or the res"):
            use(reference)


def test_the_last_holder_frees_the_object():
    reference = remote(1, Thing, ("shared",))
    rpc_async(2, keep, (reference,))
    del reference
    wait_until(lambda: not any(reference_counts()))
    assert rpc_sync(2, kept_names) == ["shared"]
    rpc_sync(2, drop_kept)
    wait_until(lambda: "shared" not in rpc_sync(1, alive))


def test_a_result_that_is_read_late_is_still_good():
    future = rpc_async(2, remote, (1, Thing, ("patient",)))
    wait_until(lambda: future.done() and not any(rpc_sync(2, reference_counts)))
    assert name_of(future.wait()) == "patient"


@pytest.mark.parametrize("how", ["dropped", "cancelled", "timed out"])
def test_a_call_that_nobody_waits_for_leaves_nothing(how):
    key = f"abandoned and {how}"
    timeout = 0.3 if how == "timed out" else None
    future = rpc_async(2, late_reference, (key, remote(1, Thing, ("sent",))), timeout=timeout)
    wait_until(lambda f=future: rankwire.store().check(f"{key} begun") or f.done())
    if how == "dropped":
        del future
    elif how == "cancelled":
        assert future.cancel()
    else:
        wait_until(future.done)
    release(key)
    if rankwire.store().check(f"{key} begun"):
        wait_until(lambda: rpc_sync(2, times_kept))
    wait_until(lambda: not any(any(rpc_sync(rank, reference_counts)) for rank in range(3)))


def test_a_message_that_cannot_be_unpickled_leaves_nothing():
    with pytest.raises(rankwire.SerializationError, match="no number"):
        rpc_sync(2, echo, ([Unreadable(), remote(1, Thing, ("request",))],))
    with pytest.raises(rankwire.SerializationError, match="no number"):
        rpc_sync(2, lambda: [Unreadable(), RRef(Thing("reply"))])


def test_deferred_calls_outnumber_the_threads():
    futures = [rpc_async(1, promise, (number,)) for number in range(50)]
    reference = remote(1, promise, ("object",))
    assert rpc_sync(1, threading.active_count) < 25
    for number in range(50):
        rpc_sync(1, fulfil, (number, -number))
    rpc_sync(1, fulfil, ("object", "made"))
    assert [each.wait() for each in futures] == [-number for number in range(50)]
    assert reference.to_here() == "made"


@rankwire.function
def forward(text):
    return Deferred(rpc_async(2, str.upper, (text,)))


async def forward_later(text):
    await asyncio.sleep(0)
    return forward(text)


def test_every_kind_of_function_can_defer():
    for function in [forward, "forward", forward_later]:
        assert rpc_sync(1, function, ("a",)) == "A"
    assert remote(1, forward_later, ("b",)).to_here() == "B"
    with pytest.raises(TypeError, match="upper"):
        rpc_sync(1, forward, (7,))
    with pytest.raises(TypeError, match="upper"):
        remote(1, forward, (7,)).to_here()


def test_a_deferred_call_that_is_given_up_does_not_hold_up_the_shutdown():
    future = rpc_async(1, promise, ("never",))
    wait_until(lambda: rpc_sync(1, is_promised, ("never",)))
    assert future.cancel()


def is_promised(key):
    return key in promises
