"""A job written for paddle.distributed.rpc: MODULE launched, or MODULE fork|spawn HOST."""

import importlib
import inspect
import multiprocessing
import operator
import os
import sys
from dataclasses import dataclass

import numpy as np
from reporting import report

rpc = importlib.import_module(sys.argv[1])
received = []


@dataclass
class Point:
    x: int
    y: int

    def flipped(self):
        return Point(self.y, self.x)


def echo(*args, **kwargs):
    return args, kwargs


def own_name():
    return rpc.get_current_worker_info().name


def remember(value):
    received.append(value)


def signatures():
    return {
        name: [
            [each.name, each.kind.name, repr(each.default)]
            for each in inspect.signature(getattr(rpc, name)).parameters.values()
        ]
        for name in rpc.__all__
    }


def calls(me, peer):
    """None is made from a handler: Paddle aborts in some runs when one is."""
    array = np.arange(100_000)
    pending = rpc.rpc_async(peer, np.sum, args=(array,))
    array[:] = 0
    futures = [rpc.rpc_async(peer, operator.mul, args=(n, n)) for n in range(50)]
    results = {
        "changed after the call": pending.wait(),
        "in flight": [future.wait() for future in reversed(futures)],
        "positional": rpc.rpc_sync(peer, echo, (1, "é", b"\0\xff"), {"key": None}, 60),
        "keywords": rpc.rpc_sync(to=peer, fn=echo, kwargs={"key": {2.5}}, timeout=0),
        "list": rpc.rpc_async(to=peer, fn=echo, args=[1, 2], kwargs={}, timeout=-5).wait(),
        "none": rpc.rpc_sync(peer, remember, args=(me,)),
        "method": rpc.rpc_sync(peer, Point(1, 2).flipped),
        "array": rpc.rpc_sync(peer, np.transpose, args=(np.eye(2, 3, dtype="float16"),)),
        "large": len(rpc.rpc_sync(peer, bytes, args=(5_000_000,))),
        "itself": rpc.rpc_sync(me, own_name),
        "peer": rpc.rpc_sync(peer, own_name),
    }
    return {name: repr(value) for name, value in results.items()}


def infos(peer):
    me = rpc.get_current_worker_info()
    return {
        "fields": [me.name, me.rank, me.ip, me.port],
        "printed": [str(me), repr(rpc.get_worker_info(peer)), str(rpc.get_all_worker_infos())],
    }


def work(rank, /, **arguments):
    me, peer = f"trainer{rank}", f"trainer{1 - rank}"
    started = rpc.init_rpc(me, **arguments)
    seen = {"signatures": signatures(), "calls": calls(me, peer), "infos": infos(peer)}
    seen["ends"] = [started, rpc.shutdown()]
    report(rank, {**seen, "received": received})


def child(rank, host):
    os.environ["PADDLE_WORKER_ENDPOINT"] = f"{host}:{19001 + rank}"
    master = f"{host}:19000"
    if rank == 0:
        work(0, rank=0, world_size=2, master_endpoint=master)
    else:
        os.environ.update(
            PADDLE_TRAINER_ID="1", PADDLE_TRAINERS_NUM="2", PADDLE_MASTER_ENDPOINT=master
        )
        work(1)


def parent(method, host):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=child, args=(rank, host)) for rank in (0, 1)]
    for each in children:
        each.start()
    for each in children:
        each.join()
    sys.exit(any(each.exitcode for each in children))


if __name__ == "__main__":
    if sys.argv[2] == "launched":
        work(int(os.environ["PADDLE_TRAINER_ID"]))
    else:
        parent(*sys.argv[2:])
