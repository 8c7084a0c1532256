"""A worker that serves registered functions to callers outside its job."""

import os
import sys

from scenario import RANK, main, raises

import rankwire
from rankwire import rpc_sync


@rankwire.function
def add(a, b):
    return a + b


@rankwire.function(name="later.double")
async def double(value):
    return await rankwire.rpc_async(1, add, (value, value))


@rankwire.function(raw=True)
def reverse(data):
    return data[::-1]


@rankwire.function
def caller():
    call = rankwire.current_call()
    return call.worker, call.role, call.tenant


@rankwire.function
def not_json():
    return {1}


@rankwire.function(raw=True)
def not_bytes(_):
    return "text"


@rankwire.function(workers_only=True)
def internal():
    return 7


def serve():
    rankwire.init()
    with raises(ValueError, "workers_only=False"):
        rankwire.function(workers_only=True)(add)
    me = rankwire.me()
    print(f"serving at {me.ip}:{me.port} {os.environ['RANKWIRE_MASTER']}")
    if RANK == 0:
        sys.stdin.read()
    rankwire.shutdown()


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def no_pickles(trace):
    rankwire.init(allow_pickle=RANK == 0)
    if RANK == 0:
        with raises(rankwire.PermissionDenied, "allow_pickle=False"):
            rpc_sync(1, add, (MakesFolder(trace), 1))
        assert rpc_sync(1, "add", (1, 2)) == 3
        rankwire.all_gather(MakesFolder(f"{trace}-allowed"))
        assert rankwire.broadcast(root=1) == {"json": [1]}
    else:
        with raises(rankwire.PermissionDenied, "rankwire.function"):
            rpc_sync(0, os.getpid)
        assert rpc_sync(0, add, (1, 2)) == 3
        assert rpc_sync(0, reverse, (b"ab",)) == b"ba"
        # Had both unpickled it, the second would have found the folder there.
        with raises(rankwire.PermissionDenied, "rank 0 sent a pickle"):
            rankwire.all_gather(1)
        rankwire.broadcast({"json": [1]}, root=1)
    rankwire.shutdown()
    assert not os.path.exists(trace)
    assert os.path.exists(f"{trace}-allowed")


if __name__ == "__main__":
    main()
