"""Many calls, with memory and reference counts measured before and after."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import numpy as np
from scenario import RANK, echo, main

import rankwire
from rankwire import rpc_async, rpc_sync

SMALL, LARGE = np.zeros(256), np.zeros(10_000)
ROUND = 100


@rankwire.function
def named(value):
    return value


async def later(value):
    return value


def fail(value):
    raise ValueError(value)


def one_round():
    """Makes `ROUND` calls."""
    for number in range(10):
        assert rpc_sync(1, echo, (number,)) == number
    futures = [rpc_async(1, echo, (None,)) for _ in range(60)]
    futures += [rpc_async(1, echo, (SMALL,)) for _ in range(13)]
    futures += [rpc_async(1, echo, (LARGE,)) for _ in range(2)]
    futures += [rpc_async(1, each, (True,)) for each in ["named", later] * 4]
    failures = [rpc_async(1, each, (1,)) for each in [fail, "absent"] * 3]
    rpc_async(1, echo, (SMALL,)).cancel()
    for each in futures:
        each.wait()
    assert all(each.exception() for each in failures)


def measure():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    watched = [None, True, False, SMALL, LARGE, echo, fail, ValueError, rankwire.Error]
    watched += [rankwire.Future, rankwire._native.Memory, rankwire._native.Call]
    watched += [rankwire._native.Pending]
    return np.array([resident, sys.getallocatedblocks(), *map(sys.getrefcount, watched)])


def after(calls):
    for made in range(0, calls, ROUND):
        if made % 10_000 == 0:
            print(f"made {made} of {calls}")
        one_round()
    return np.array([measure(), rpc_sync(1, measure)])


def many_calls():
    rankwire.init(threads=4)
    if RANK == 0:
        after(ROUND)
        before = after(10_000)
        growth = after(100_000) - before
        print(growth)
        # The rarest kind of call is made 1,000 times, so one object from each would show.
        assert (growth[:, 0] < 4 << 20).all(), "resident memory grew"
        assert (growth[:, 1] < 900).all(), "allocated blocks grew"
        assert (abs(growth[:, 2:]) < 500).all(), "a reference count drifted"
    rankwire.shutdown()


if __name__ == "__main__":
    main()
