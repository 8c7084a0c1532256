"""Actors in jobs whose workers are killed, and replaced by `rankwire run --elastic`."""

import os

from scenario import await_key, die, main, raises, wait_until

import rankwire
from rankwire import actor, find_actor, rpc_sync

REPLACED = os.environ["RANKWIRE_RESTART_COUNT"] != "0"


class Counter:
    def __init__(self, count):
        self.count = count

    def add(self):
        self.count += 1
        return self.count

    def hold(self, key):
        rankwire.store().add(f"{key} runs")
        await_key(key)


def load_before_the_replacement():
    assert not REPLACED, "not on a replacement"


class FirstWorkerOnly:
    def __reduce__(self):
        return load_before_the_replacement, ()


def kill(name):
    with raises(rankwire.WorkerLost, name):
        rpc_sync(name, die)


def use_restarts():
    lasting = actor("owner0", Counter, (10,), max_restarts=1)
    plain = actor("owner0", Counter, (0,))
    unreadable = actor("owner0", Counter, (FirstWorkerOnly(),), max_restarts=1)
    actor("owner0", Counter, (0,), name="no restarts")
    assert lasting.rpc_sync().add() == 11
    under_way = [lasting.rpc_async().hold("first"), lasting.rpc_async().hold("first")]
    rankwire.store().wait("first begun")
    kill("owner0")
    for each in under_way:
        with raises(rankwire.WorkerLost, "owner0"):
            each.wait()

    # The replacement does not join until it may.
    with raises(rankwire.WorkerLost, "was not replaced within 0.05 s"):
        lasting.rpc_sync(timeout=0.05).add()
    with raises(rankwire.WorkerLost, "owner0"):
        plain.rpc_sync().add()
    os.mkdir("replacement may join")
    assert [lasting.rpc_sync().add(), lasting.rpc_async().add().wait()] == [11, 12]
    assert rankwire.store().get("first runs") == b"1"
    for _ in range(2):
        with raises(rankwire.SerializationError, "not on a replacement"):
            unreadable.to_here()
    for gone in (plain, find_actor("no restarts")):
        with raises(rankwire.WorkerLost, "has no restart left"):
            gone.rpc_sync().add()
    assert actor("user0", Counter, (5,), name="no restarts").rpc_sync().add() == 6

    assert rankwire.store().get("own actor 1") == b"2"
    kill("owner0")
    with raises(rankwire.WorkerLost, "has no restart left"):
        lasting.rpc_sync().add()
    assert rankwire.store().get("own actor 2") == b"3"


def restarts(folder):
    os.chdir(folder)
    if REPLACED:
        wait_until(lambda: os.path.exists("replacement may join"))
    rankwire.init()
    if rankwire.me().group == "owner":
        count = actor("user0", Counter, (0,), name="of owner0").rpc_sync().add()
        rankwire.store().set(f"own actor {os.environ['RANKWIRE_RESTART_COUNT']}", str(count))
    else:
        rankwire.store().wait("own actor 0")
        use_restarts()
    rankwire.shutdown()


def restart_at_a_regroup():
    rankwire.init()
    if rankwire.me().rank == 0:
        counter = actor(1, Counter, (0,), max_restarts=1)
        assert counter.rpc_sync().add() == 1
        kill("worker1")
        with raises(rankwire.WorkerLost, "worker1"):
            counter.rpc_sync().add()
        rankwire.regroup(min_workers=2)
        assert counter.rpc_sync().add() == 1
    rankwire.shutdown()


if __name__ == "__main__":
    main()
