import weakref

import numpy as np
import pytest
from scenario import echo, wait_until

import rankwire
from rankwire import _pickling, rpc_async, rpc_sync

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
    pickled, memory = _pickling.dumps((function, array), "the array")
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


def test_an_array_lives_until_it_is_sent_and_no_longer():
    array = np.arange(1 << 21)
    expected, alive = array.sum(), weakref.ref(array)
    future = rpc_async(1, np.sum, (array,))
    del array
    assert future.wait() == expected
    wait_until(lambda: rpc_sync(1, int) == 0 and alive() is None)


def test_a_result_is_not_overwritten_by_later_calls():
    results = [rpc_sync(1, np.full, (1 << 18, number)) for number in range(8)]
    assert [(each.min(), each.max()) for each in results] == [(n, n) for n in range(8)]


def test_collectives_carry_arrays():
    others = [rpc_async(rank, rankwire.broadcast) for rank in (1, 2)]
    array = np.arange(6000.0).reshape(60, 100).T
    for received in [rankwire.broadcast(array), *(each.wait() for each in others)]:
        assert layout(received) == layout(array)
        assert received.flags.writeable
        np.testing.assert_array_equal(received, array)
