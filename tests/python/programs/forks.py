"""Workers that fork, before, during and after their job."""

import asyncio
import multiprocessing
import os
import signal
import sys
import warnings

from scenario import RANK, WAIT_LIMIT, await_key, die, echo, main, raises, wait_until

import rankwire
from rankwire import rpc_async, rpc_sync

warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)


def in_child(function):
    """The child ends as a program does, with the interpreter's whole clean-up."""
    pid = os.fork()
    if pid == 0:
        signal.alarm(WAIT_LIMIT)
        function()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def in_flight():
    rankwire.init()
    store = rankwire.store()
    held = rpc_async(1 - RANK, await_key, (f"held {RANK}",))
    kept = rpc_sync(1 - RANK, echo, (b"kept",))
    store.wait(["held 0 begun", "held 1 begun"])

    def child():
        assert kept == b"kept"
        for use in [lambda: rpc_sync(0, int), rankwire.init, rankwire.shutdown, store.key_count]:
            with raises(rankwire.Error, "fork"):
                use()
        with raises(rankwire.Error, "fork"):
            held.wait()

    for _ in range(3):
        data = os.urandom(200_000)
        futures = [rpc_async(1 - RANK, echo, (data,)) for _ in range(20)]
        in_child(child)
        assert all(each.wait() == data for each in futures)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    store.set(f"held {RANK}", "done")
    assert held.wait() == b"done"
    rankwire.shutdown()


def orphan():
    """The heartbeat timeout is longer than the test, so only the closed sockets can tell."""
    rankwire.init()
    if RANK == 1:
        rankwire.store().wait("never begun")
        child = os.fork()
        if child == 0:
            signal.pause()
        rankwire.store().set("child", str(child))
        die()
    with raises(rankwire.WorkerLost, "worker1"):
        rpc_sync(1, await_key, ("never",))
    with open(f"/proc/{int(rankwire.store().get('child'))}/status") as status:
        assert "zombie" not in status.read()


def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def one_life():
    rankwire.init()
    assert not rankwire.store().check("old")
    rankwire.store().set("old", "")
    assert rpc_sync(0, asyncio.sleep, (0, "slept")) == "slept"
    assert rpc_sync(0, "echo", (1,)) == 1
    rankwire.shutdown()


def again():
    rankwire.function(echo)
    before = resources()
    for _ in range(3):
        one_life()
    in_child(one_life)
    wait_until(lambda: resources() == before)


def member(rank):
    rankwire.init(f"child{rank}", rank, 2)
    assert rpc_sync(1 - rank, name_of_worker) == f"child{1 - rank}"
    assert rpc_sync(1 - rank, lambda: name_of_worker().upper()) == f"CHILD{1 - rank}"
    rankwire.shutdown()


def name_of_worker():
    return rankwire.me().name


def children(method):
    context = multiprocessing.get_context(method)
    processes = [context.Process(target=member, args=(rank,)) for rank in range(2)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    assert [each.exitcode for each in processes] == [0, 0]


if __name__ == "__main__":
    main()
