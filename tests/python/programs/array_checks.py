"""Arrays in calls: what arrives, and when it is copied."""

import collections
import contextlib
import functools
import random
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from scenario import echo, wait_until

import rankwire
from rankwire import _native, _pickling, _tensors, lend, rpc_async, rpc_sync

LAYOUTS = {
    "c": lambda base: base,
    "fortran": np.asfortranarray,
    "transposed": lambda base: base.transpose(1, 2, 0),
    "sliced": lambda base: base[1:, ::2, 1:3],
    "reversed": lambda base: base[::-1, :, ::-1],
    "broadcast": lambda base: np.broadcast_to(base[0], (3, *base.shape[1:])),
    "read-only": lambda base: np.frombuffer(base.tobytes(), base.dtype),
    "empty": lambda base: base[:0],
    "0-d": lambda base: base[1, 1, 1, ...],
    "big-endian": lambda base: base.astype(">i2"),
    "bool": lambda base: base % 2 == 0,
    "complex": lambda base: base * 1j,
    "text": lambda base: base.astype("U7"),
    "structured": lambda base: base.astype([("a", "u1"), ("b", "f8"), ("c", "i4", 2)]),
    "field": lambda base: base.astype([("a", "u2"), ("b", "u2")])["b"],
    "datetime": lambda base: base.astype("i8").astype("datetime64[ms]"),
    "object": lambda base: base.astype(object),
}


def layout(array):
    return type(array), array.dtype, array.shape, array.strides


def inspect(array):
    return layout(array), array.flags.writeable, array.flags.aligned, array


def fill(array):
    array[:] = 7
    return array


@pytest.mark.parametrize("rows", [2, 2000])
@pytest.mark.parametrize("name", LAYOUTS)
def test_an_array_arrives_writable_with_its_layout(name, rows):
    sent = LAYOUTS[name](np.arange(rows * 24.0).reshape(rows, 4, 6))
    there, writable, aligned, back = rpc_sync(1, inspect, (sent,))
    assert there == layout(back) == layout(sent)
    assert (writable, aligned, back.flags.writeable, back.flags.aligned) == (True,) * 4
    np.testing.assert_array_equal(back, sent)


@pytest.mark.parametrize("name", ["c", "fortran", "transposed", "reversed", "datetime"])
@pytest.mark.parametrize("function", [echo, lambda array: array])
def test_an_array_is_not_copied_into_the_pickle(name, function):
    array = LAYOUTS[name](np.zeros((2000, 4, 6)))
    pickled, memory, _ = _pickling.dumps((function, array), "the array")
    assert len(pickled) < 2000
    assert np.shares_memory(np.frombuffer(memory, "u1"), array)


def test_a_thin_slice_of_a_large_array_travels_without_the_rest():
    column = np.arange(1e6).reshape(1000, 1000)[:, 3]
    assert sum(map(len, _pickling.dumps(column, "the array"))) < 2 * column.nbytes
    np.testing.assert_array_equal(rpc_sync(1, echo, (column,)), column)


@pytest.mark.parametrize("size", [10, 1 << 20])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_callee_writes_to_its_own_copy(rank, size):
    array = np.zeros(size)
    assert (rpc_sync(rank, fill, (array,)) == 7).all()
    assert not array.any()


def test_arrays_inside_containers_keep_their_identity_and_alignment():
    odd, even = np.ones(1025, "u1"), np.ones(1000)
    back = rpc_sync(1, echo, ({"odd": odd, "pair": [even, even]},))
    assert back["pair"][0] is back["pair"][1]
    assert back["pair"][0].flags.aligned
    assert back["odd"].sum() == 1025


def test_a_subclass_keeps_its_type():
    back = rpc_sync(1, echo, (np.ma.masked_less(np.arange(1000), 10),))
    assert back.count() == 990


def test_a_lent_array_lives_until_it_is_sent_and_no_longer():
    array = np.arange(1 << 21)
    expected, alive = array.sum(), weakref.ref(array)
    future = rpc_async(1, np.sum, (lend(array),))
    del array
    assert future.wait() == expected
    wait_until(lambda: rpc_sync(1, int) == 0 and alive() is None)


def test_a_result_is_not_overwritten_by_later_calls():
    results = [rpc_sync(1, np.full, (1 << 18, number)) for number in range(8)]
    assert [(each.min(), each.max()) for each in results] == [(n, n) for n in range(8)]


def extremes(array):
    return array.min(), array.max()


def bytes_extremes(data):
    return bytes([min(data[0], data[-1]), max(data[0], data[-1])])


def register_bytes_extremes():
    rankwire.function(raw=True)(bytes_extremes)


STARTS = {
    "rpc_async": lambda batch: rpc_async(1, extremes, (batch,)).wait,
    "remote": lambda batch: rankwire.remote(1, extremes, (batch,)).to_here,
    "proxy": lambda batch: rankwire.remote(1, dict).rpc_async().get(0, batch).wait,
    "raw": lambda batch: rpc_async(1, "bytes_extremes", (batch,), raw=True).wait,
    "beside a lent one": lambda batch: rpc_async(1, max, ([lend(CONSTANT), batch],), KEY).wait,
}
CONSTANT, KEY = np.zeros(1 << 17, "u1"), {"key": len}


@pytest.mark.parametrize("size", [200_000, 3 << 20])
@pytest.mark.parametrize("how", STARTS)
def test_an_argument_may_be_changed_once_the_call_has_started(how, size):
    rpc_sync(1, register_bytes_extremes)
    batch, outcomes = np.zeros(size, "u1"), []
    for step in range(12):
        batch[:] = step
        outcomes.append(STARTS[how](batch))
    batch[:] = 99
    seen = [extremes(np.frombuffer(bytes(each()), "u1")) for each in outcomes]
    assert seen == [(step, step) for step in range(12)]


weights, lock = [np.zeros(30_000) for _ in range(40)], threading.Lock()


def read_weights():
    with lock:
        return dict(enumerate(weights))


async def read_weights_in_coroutine():
    return read_weights()


training = []


def train():
    while training:
        with lock:
            for each in weights:
                np.add(each, 1, out=each)
        time.sleep(0)


def start_training():
    # A switch that is forced just before the function returns is not the library's doing.
    sys.setswitchinterval(30)
    training.append(threading.Thread(target=train))
    training[0].start()


def stop_training():
    training.pop().join()
    sys.setswitchinterval(0.005)


@pytest.mark.parametrize("function", [read_weights, read_weights_in_coroutine])
def test_a_result_is_of_one_step_though_a_thread_waits_to_change_it(function):
    rpc_sync(1, start_training)
    try:
        replies = [rpc_sync(1, function) for _ in range(10)]
    finally:
        rpc_sync(1, stop_training)
    assert [len(np.unique(list(each.values()))) for each in replies] == [1] * 10


def test_no_bytecode_runs_while_arrays_are_pickled():
    """Between two bytecodes, a thread that has waited for long enough is given the GIL."""
    names = ["c", "fortran", "sliced", "broadcast", "read-only", "empty", "0-d", "complex"]
    value = collections.OrderedDict((name, LAYOUTS[name](np.zeros((4, 4, 6)))) for name in names)
    value["thin"] = np.zeros((1000, 1000))[:, 1]
    _native.dump(value, "the value")
    ran = []
    sys.setprofile(lambda frame, event, _: event == "call" and ran.append(frame.f_code.co_name))
    _native.dump(value, "the value")
    sys.setprofile(None)
    assert ran == []


def test_an_ordered_dict_keeps_its_order_and_attributes():
    sent = collections.OrderedDict(a=1, b=2)
    sent.move_to_end("a")
    sent.itself = sent
    back = rpc_sync(1, echo, (sent,))
    assert (type(back), list(back), back.itself is back) == (type(sent), ["b", "a"], True)


def lend_weights():
    return {"lent": lend(weights[:2]), "copied": weights[2]}


def test_lent_values_arrive_as_themselves():
    there = rpc_sync(1, echo, (lend({"a": CONSTANT, "b": 1}),))
    assert (there["a"].shape, there["b"]) == (CONSTANT.shape, 1)
    assert rankwire.remote(0, lend_weights).local_value()["lent"][0] is weights[0]
    rpc_sync(1, register_bytes_extremes)
    assert rpc_sync(1, "bytes_extremes", (lend(b"ba"),), raw=True) == b"ab"
    back = rpc_sync(2, lend_weights)
    assert [each.shape for each in [*back["lent"], back["copied"]]] == [(30_000,)] * 3


def private_mib():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def test_a_lent_argument_is_not_copied():
    large = np.ones(300 << 20, "u1")  # More than is kept for reuse.
    before = private_mib()
    future = rpc_async(1, len, (lend(large),))
    assert private_mib() - before < 150
    assert future.wait() == len(large)


kept, served = [], np.zeros(1 << 19)


def keep(value):
    kept[:] = [value]
    return value


def keep_view(array):
    kept[:] = [array[1:]]
    return array


def keep_weakly(array):
    kept[:] = [weakref.ref(array)]
    return array


RESULTS = {
    "new": (lambda array: array + 1, True),
    "new, in containers": (lambda array: {"a": [array + 1, 2], "b": (array + 2).T}, True),
    "the argument": (echo, True),
    "a global": (lambda _: served, False),
    "a view of a global": (lambda _: served[1:], False),
    "new, beside a global": (lambda array: (array + 1, served), False),
    "a kept argument": (keep, False),
    "in a kept container": (lambda array: keep([array + 1]), False),
    "with a kept view": (lambda array: keep_view(array + 1), False),
    "an argument with a kept view": (keep_view, False),
    "weakly kept": (keep_weakly, False),
    "over foreign memory": (lambda _: np.frombuffer(memoryview(served)), False),
}
answers = []


def record_answer(frame, event, value):
    if event == "return" and frame.f_code is _tensors.own_memory.__code__:
        answers.append(value)
        sys.setprofile(None)


def give_result(name, array):
    answers.clear()
    sys.setprofile(record_answer)
    return RESULTS[name][0](array)


@pytest.mark.parametrize("name", RESULTS)
def test_only_a_result_that_nothing_else_can_reach_goes_without_a_copy(name):
    rpc_sync(0, give_result, (name, served))
    assert any(answers) == RESULTS[name][1]


def test_so_does_that_of_a_function_without_arguments():
    rpc_sync(0, functools.partial(give_result, "new", served))
    assert answers == [True]


def rollout():
    return {"frames": np.ones(8 << 20, "u1"), "small": np.ones(100), "medium": np.ones(1 << 15)}


@pytest.mark.parametrize("key", ["small", "medium"])
def test_keeping_one_array_does_not_keep_its_message(key):
    frames, held = set(), []
    for _ in range(20):
        reply = rpc_sync(1, rollout)
        frames.add(reply["frames"].ctypes.data)
        held.append(reply[key])
        del reply
    assert len(frames) < 10, "the memory of the frames was not used again"
    assert all(each.all() for each in held)


def random_view(draw, base):
    view = base[draw.randrange(16) :]
    with contextlib.suppress(ValueError):
        dtype = np.dtype(draw.choice(["u1", "<i2", ">i4", "f4", "f8", "c16", "M8[s]", "u1,f8"]))
        view = view[: len(view) // (12 * dtype.itemsize) * 12 * dtype.itemsize].view(dtype)
        view = view.reshape(-1, 3, 4).transpose(draw.sample(range(3), 3))
    ends = [sorted(draw.choices(range(length + 1), k=2)) for length in view.shape]
    view = view[tuple(slice(*each) for each in ends)]
    return view[tuple(slice(None, None, draw.choice([1, 1, 2, -1])) for _ in view.shape)]


def observe(arrays):
    return [(each.dtype, each.shape, each.strides, each.tobytes()) for each in arrays]


@pytest.mark.parametrize("seed", range(4))
def test_random_views_arrive_the_same(seed):
    draw = random.Random(seed)
    for _ in range(25):
        sizes = draw.choices([300, 5000, 200_000], k=2)
        bases = [np.frombuffer(bytearray(draw.randbytes(size)), "u1") for size in sizes]
        sent = [random_view(draw, draw.choice(bases)) for _ in range(draw.randrange(1, 7))]
        assert rpc_sync(1, observe, (sent,)) == observe(sent)
        back = rpc_sync(1, echo, (sent,))
        assert observe(back) == observe(sent)
        assert observe(_pickling.loads(_pickling.dumps(sent, "", 1), "")) == observe(sent)
        assert all(
            new.flags.aligned for new, old in zip(back, sent, strict=True) if old.flags.aligned
        )


def test_arrays_that_overlap_arrive_apart():
    """pandas lets independent frames share memory until one is written to."""
    first, second = rpc_sync(1, echo, ((CONSTANT, CONSTANT[:]),))
    assert not np.shares_memory(first, second)


@pytest.mark.parametrize(
    "key", [np.s_[:, 3], np.s_[::-9, 2:5], np.s_[::50, :, ::-1], np.s_[::100], np.s_[::7, ::7, 1]]
)
def test_a_thin_view_arrives_compact(key):
    view = np.arange(1e6).reshape(1000, 100, 10)[key]
    for each in (view, view.T):
        back = rpc_sync(1, echo, (each,))
        assert back.flags.c_contiguous
        np.testing.assert_array_equal(back, each)


def test_a_message_can_have_more_arrays_than_segments():
    sent = [CONSTANT + 1, *map(np.array, range(70_000)), CONSTANT + 2]
    back = rpc_sync(1, echo, (sent,))
    assert back[1:-1] == list(range(70_000))
    assert (extremes(back[0]), extremes(back[-1])) == ((1, 1), (2, 2))


def test_collectives_carry_arrays():
    others = [rpc_async(rank, rankwire.broadcast) for rank in (1, 2)]
    array = np.arange(6000.0).reshape(60, 100).T
    for received in [rankwire.broadcast(array), *(each.wait() for each in others)]:
        assert layout(received) == layout(array)
        assert received.flags.writeable
        np.testing.assert_array_equal(received, array)
