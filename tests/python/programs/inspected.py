"""Workers that `rankwire stack` and `rankwire trace` look into."""

import asyncio
import concurrent.futures
import ctypes
import os
import signal
import sys
import threading

from scenario import RANK, echo, main, raises

import rankwire

signals = []


def await_input(library, descriptor=0):
    """A poll, which no handler of a signal restarts. With PyDLL it keeps the GIL."""
    request, poll = (ctypes.c_int * 2)(descriptor, 1), library(None).poll
    # One line, so that the stack is the same from the moment that this is said.
    result = os.write(1, b"waiting\n") and poll(request, 1, -1)
    assert result == 1, "the wait was interrupted"


def descend(depth, then):
    return descend(depth - 1, then) if depth else then()


def load_batches(ready, done):
    ready.set() or done.acquire()


def folded():
    """Rank 2 holds the GIL. The others differ only in their idle threads, and threads' numbers."""
    for number in (signal.SIGCHLD, signal.SIGRTMAX - 8):
        signal.signal(number, lambda number, _: signals.append(number))
    rankwire.init(threads=1)
    done, ready = threading.Lock(), threading.Event()
    with done, concurrent.futures.ThreadPoolExecutor() as pool:
        if RANK == 0:
            pool.submit(int).result()
            rankwire.remote(1, echo, (1,)).to_here()
            rankwire.rpc_sync(0, asyncio.sleep, (0,))
        name = f"loader-{RANK}\x1b[2J\n"
        threading.Thread(target=load_batches, args=(ready, done), name=name).start()
        ready.wait()
        rankwire.barrier()
        if RANK == 2:
            await_input(ctypes.PyDLL)
        else:
            descend(300, lambda: await_input(ctypes.CDLL))
    assert not signals
    signal.raise_signal(signal.SIGRTMAX - 8)
    assert signals, "its handler was taken"
    with raises(ChildProcessError, ""):
        os.waitpid(-1, os.WNOHANG | 0x40000000)  # __WALL
    rankwire.shutdown()


def held_by_a_handler():
    """Rank 1's one slot is taken by a handler that holds the GIL, and more calls wait for it."""
    rankwire.init(threads=1)
    if RANK == 0:
        calls = [rankwire.rpc_async(1, await_input, (ctypes.PyDLL,)) for _ in range(3)]
        for call in calls:
            call.wait()
    rankwire.shutdown()


def churning():
    """Python code runs, and its frames and code objects come and go, but the GIL is never free."""
    signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
    rankwire.init()
    sys.setswitchinterval(1000)
    print("waiting")
    while not signals:
        descend(700, eval("lambda: None"))
    sys.setswitchinterval(0.005)
    rankwire.shutdown()


def crowded():
    def zigzag(depth, then):
        return descend(1, lambda: zigzag(depth - 1, then)) if depth else then()

    rankwire.init()
    ready, done = threading.Barrier(21), threading.Event()
    for _ in range(20):
        threading.Thread(target=zigzag, args=(200, lambda: (ready.wait(), done.wait()))).start()
    ready.wait()
    await_input(ctypes.CDLL)
    done.set()
    rankwire.shutdown()


def blamed(library):
    rankwire.init(stall_timeout=0.5)
    rankwire.progress(1)
    if RANK == 1:
        await_input(getattr(ctypes, library), os.pipe()[0])
    rankwire.barrier()


async def overlapping_waits():
    async def wait(key):
        await rankwire.rpc_async(1, get, (key,))

    waits = {key: asyncio.create_task(wait(key)) for key in "ab"}
    await asyncio.sleep(0)
    for key, task in waits.items():
        rankwire.store().set(key, "")
        await task


def get(key):
    return rankwire.store().get(key)


def traced():
    rankwire.init()
    print("ready")
    sys.stdin.readline()
    for step in range(1, 5):
        rankwire.rpc_sync(1 - RANK, echo, (step,))
        rankwire.barrier()
        rankwire.progress(step)
    if RANK == 0:
        asyncio.run(overlapping_waits())
    rankwire.barrier()
    print("done")
    sys.stdin.readline()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
