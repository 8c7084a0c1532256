"""Signals during waits, and interpreters that exit while calls run."""

import asyncio
import contextlib
import os
import signal
import sys
import threading

from scenario import RANK, await_cancellation, await_key, echo, main, raises, wait_until

import rankwire
from rankwire import rpc_async, rpc_sync


def interrupted(name, wait):
    with raises(KeyboardInterrupt, ""):
        print(f"blocking in {name}")
        wait()
    print(f"interrupted in {name}")


def waits():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if RANK == 1:
        sys.stdin.readline()
        rankwire.init()
        sys.stdin.read()
        return
    print("hosting at", os.environ["RANKWIRE_MASTER"])
    interrupted("init", rankwire.init)
    rankwire.init()
    store = rankwire.store()
    interrupted("rpc_sync", lambda: rpc_sync(1, await_cancellation, ("sync",)))
    future = rpc_async(1, await_key, ("future",))
    interrupted("future.wait", future.wait)
    store.set("future", "still running")
    assert future.wait() == b"still running"
    interrupted("barrier", rankwire.barrier)
    interrupted("store.get", lambda: store.get("never"))
    interrupted("regroup", rankwire.regroup)
    assert rpc_sync(1, echo, (1,)) == 1
    interrupted("shutdown", rankwire.shutdown)
    with raises(rankwire.Error, "has shut down"):
        rankwire.me()


def spin(key):
    rankwire.store().set(key, "")
    while True:
        pass


def block(key):
    rankwire.store().set(key, "")
    threading.Event().wait()


async def sleep(key):
    rankwire.store().set(key, "")
    await asyncio.Event().wait()


def keep_calling(rank):
    with contextlib.suppress(rankwire.Error):
        while True:
            futures = [rpc_async(rank, echo, (bytearray(100_000),)) for _ in range(8)]
            rpc_sync(rank, int)
            futures[-1].wait()


def abrupt_exit(how, load):
    rankwire.init()
    store, futures = rankwire.store(), []
    if load == "busy":
        threading.Thread(target=keep_calling, args=(1 - RANK,), daemon=True).start()
        if RANK == 0:
            futures = [rpc_async(1, each, (each.__name__,)) for each in (block, sleep, spin)]
            futures.append(rpc_async(1, await_key, ("never",)))
        else:
            rpc_async(0, await_cancellation, ("outgoing",))
            store.wait(["block", "sleep", "spin", "never begun", "outgoing begun"])
    if RANK == 1:
        store.wait("ready")
        if how == "raise":
            raise ValueError("the end")
        return
    store.set("ready", "")
    wait_until(lambda: rankwire.worker(1).state == "LOST")
    for wait in [*(each.wait for each in futures), rankwire.shutdown]:
        with raises(rankwire.WorkerLost, "worker1"):
            wait()


def stuck_handler():
    rankwire.init(close_wait=0.1)
    future = rpc_async(0, block, ("stuck",))
    rankwire.store().wait("stuck")
    with raises(rankwire.Timeout, ""):
        rankwire.shutdown(timeout=0.1)
    assert isinstance(future.exception(), rankwire.Error)


if __name__ == "__main__":
    main()
