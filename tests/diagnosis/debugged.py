"""The worker of debugger_test.py. Its argument names the function that it runs in its job."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import rankwire

resumed = threading.Event()


def double(value):
    return 2 * value


def step(rank):
    if rank == 1:
        value = 20
        breakpoint()
        value += 1
        value = double(value)
        print("value", value)
    rankwire.barrier()


def everywhere(rank):
    if rank == 0:
        print("read", input())
    value = f"rank {rank}"
    breakpoint()
    print("after", value)
    rankwire.barrier()


def handler(value):
    breakpoint()
    return value


def threads(rank):
    if rank == 0:
        print("handled", rankwire.rpc_sync(1, handler, args=(7,)))
        print("again", rankwire.rpc_sync(1, double, args=(4,)))
        rankwire.barrier()
        return
    rankwire.barrier()
    done = threading.Event()
    future = rankwire.rpc_async(0, time.sleep, args=(0.2,))
    future.add_done_callback(lambda _: (handler("callback"), done.set()))
    done.wait()
    pair = [threading.Thread(target=handler, args=(name,), name=name) for name in "ab"]
    for each in pair:
        each.start()
    for each in pair:
        each.join()


def await_resumed():
    resumed.wait()


def waited_for(rank):
    import pdb  # noqa: F401 (under load it could take as long as the stall timeout)

    store = rankwire.store()
    rankwire.barrier()
    rankwire.progress(1)
    with ThreadPoolExecutor() as pool:
        waits = []
        if rank == 1:
            breakpoint()
            resumed.set()
            store.set("key", "")
        else:
            waits += [pool.submit(store.get, "key", timeout=2)]
            waits += [rankwire.rpc_async(1, await_resumed, timeout=2)]
        rankwire.barrier(timeout=2)
        for each in waits:
            each.result()
    print("passed")


def waited_for_later(rank):
    """The call's first deadline passes in the pause, and the first wait for it comes after that."""
    future = rankwire.rpc_async(1, await_resumed, timeout=5) if rank == 0 else None
    rankwire.barrier()
    if rank == 1:
        breakpoint()
        rankwire.barrier()
        time.sleep(3)
        resumed.set()
    else:
        rankwire.barrier()
        time.sleep(1)
        future.result()
    print("passed")


def hooks(_):
    os.environ["PYTHONBREAKPOINT"] = "0"
    breakpoint()
    os.environ["PYTHONBREAKPOINT"] = "builtins.print"
    breakpoint("chosen")
    del os.environ["PYTHONBREAKPOINT"]
    if os.fork() == 0:
        breakpoint()
        os._exit(0)
    os.wait()
    rankwire.shutdown()
    assert sys.breakpointhook is sys.__breakpointhook__
    sys.breakpointhook = lambda: print("own hook")
    rankwire.init()
    breakpoint()


def once(_):
    value = 5
    breakpoint()
    print("value", value)


if __name__ == "__main__":
    rankwire.init(allow_pickle="NO_PICKLE" not in os.environ, threads=1)
    globals()[sys.argv[1]](rankwire.me().rank)
    rankwire.shutdown()
