"""The collectives, the store and the worker table, in a healthy job."""

import threading

import pytest

import rankwire
from rankwire import rpc_async


def everywhere(function):
    return [future.wait() for future in [rpc_async(rank, function) for rank in range(3)]]


@pytest.fixture
def store():
    return rankwire.store()


def test_nobody_passes_a_barrier_before_all_have_arrived():
    def count_arrivals():
        rankwire.store().add("arrivals")
        rankwire.barrier()
        return rankwire.store().get("arrivals")

    assert everywhere(count_arrivals) == [b"3"] * 3


def test_a_barriers_timeout_names_the_absent_and_leaves_no_trace():
    with pytest.raises(rankwire.Timeout) as caught:
        rankwire.barrier(0.05, name="lonely")
    assert caught.value.ranks == (1, 2)
    assert everywhere(lambda: rankwire.barrier(name="lonely")) == [None] * 3


def test_a_gather_is_in_rank_order():
    gathered = everywhere(lambda: rankwire.all_gather({rankwire.me().rank}))
    assert gathered == [[{0}, {1}, {2}]] * 3


def test_a_broadcast_reads_only_the_roots_value():
    def share():
        return rankwire.broadcast("shared" if rankwire.me().rank == 2 else threading.Lock(), root=2)

    assert everywhere(share) == ["shared"] * 3


class Unsendable:
    def __reduce__(self):
        raise MemoryError("no room \udcff")


class Exits:
    def __reduce__(self):
        raise SystemExit(3)


def gather_steps(name):
    values = [threading.Lock(), Unsendable(), rankwire.RRef(1)]
    outcomes = []
    for step in range(6):
        fails = step % 2 == 0 and rankwire.me().rank == step // 2
        try:
            outcomes.append(rankwire.all_gather(values[step // 2] if fails else step, name=name))
        except rankwire.Error as error:
            outcomes.append((type(error), error.ranks, str(error)))
    return outcomes


def test_a_value_that_fails_on_one_worker_fails_on_all_and_the_next_step_is_in_step():
    causes = [
        (rankwire.SerializationError, "lock"),
        (rankwire.SerializationError, "MemoryError: no room"),
        (rankwire.SerializationError, "RRef"),
    ]
    for rank, outcomes in enumerate(everywhere(lambda: gather_steps("steps"))):
        assert outcomes[1::2] == [[1] * 3, [3] * 3, [5] * 3]
        for culprit, (kind, ranks, message) in enumerate(outcomes[::2]):
            assert kind is causes[culprit][0]
            assert causes[culprit][1] in message
            assert ranks == (() if rank == culprit else (culprit,))


@pytest.mark.parametrize(
    ("mistake", "own", "others"),
    [
        ({"obj": threading.Lock()}, rankwire.SerializationError, rankwire.SerializationError),
        ({"root": "worker0"}, TypeError, rankwire.Error),
        ({"timeout": -1}, ValueError, rankwire.Error),
        ({"obj": Exits()}, SystemExit, rankwire.Error),
        ({"root": 2**40}, rankwire.Error, rankwire.Error),
        ({"timeout": 10**400}, OverflowError, rankwire.Error),
    ],
)
def test_a_broadcast_that_fails_on_one_worker_fails_on_those_that_come_later(mistake, own, others):
    with pytest.raises(own):
        rankwire.broadcast(**mistake, name="shared")
    for rank in (1, 2):
        with pytest.raises(others, match="rank 0 could not take part"):
            rpc_async(rank, lambda: rankwire.broadcast(name="shared")).wait()
    assert everywhere(lambda: rankwire.broadcast("next", name="shared")) == ["next"] * 3


def test_a_collective_refuses_bad_input_without_waiting():
    with pytest.raises(rankwire.Error, match="3"):
        rankwire.broadcast(1, root=3, name="bad")
    with pytest.raises(rankwire.SerializationError, match="lock"):
        rankwire.all_gather(threading.Lock(), name="bad")
    with pytest.raises(ValueError, match="step"):
        rankwire.progress(-1)


def test_values_are_set_read_and_deleted(store):
    before = store.key_count()
    store.set("text", "é")
    store.multi_set(["empty", "binary"], [b"", bytearray(b"\x00\xff")])
    store.append("binary", memoryview(b"!"))
    assert store.get("text", timeout=0) == "é".encode()
    assert store.multi_get(["binary", "empty"]) == [b"\x00\xff!", b""]
    assert store.key_count() == before + 3
    assert store.check(["text", "empty"])
    assert (store.delete("text"), store.delete("text"), store.check("text")) == (True, False, False)


def test_a_large_value_arrives_whole(store):
    value = bytes(range(256)) * 20_000
    store.set("large", value)
    assert store.get("large") == value


def test_add_is_atomic(store):
    sums = everywhere(lambda: [rankwire.store().add("sum") for _ in range(20)])
    assert sorted(each for part in sums for each in part) == list(range(1, 61))
    assert store.add("sum", -(1 << 40)) == 60 - (1 << 40)


def test_compare_set_returns_the_value_afterwards(store):
    assert store.compare_set("leader", "a", "b") is None
    assert store.compare_set("leader", "", "a") == b"a"
    assert store.compare_set("leader", "x", "b") == b"a"
    assert store.compare_set("leader", "a", "") == b""


def test_a_wait_ends_when_another_worker_sets_the_keys(store):
    with pytest.raises(rankwire.Timeout, match="first"):
        store.wait(["first", "second"], timeout=0.01)
    waiter = rpc_async(1, lambda: rankwire.store().wait(["first", "second"]))
    store.multi_set(["first", "second"], ["1", "2"])
    assert waiter.wait() is None


def test_a_queue_is_first_in_first_out(store):
    for item in ["a", "", "c"]:
        store.queue_push("jobs", item)
    assert store.queue_size("jobs") == 3
    assert store.queue_pop("jobs") == b"a"
    assert [store.queue_try_pop("jobs") for _ in range(3)] == [b"", b"c", None]
    with pytest.raises(rankwire.Timeout):
        store.queue_pop("jobs", timeout=0.01)


def test_the_store_refuses_bad_input_and_keeps_the_value(store):
    store.set("word", "kept")
    with pytest.raises(TypeError, match="bytes or a str"):
        store.set("word", 5)
    with pytest.raises(TypeError, match="key must be a str"):
        store.get(5)
    with pytest.raises(rankwire.Error, match="2 keys and 1 values"):
        store.multi_set(["word", "other"], ["x"])
    with pytest.raises(rankwire.Error, match="word"):
        store.add("word")
    assert store.get("word") == b"kept"
