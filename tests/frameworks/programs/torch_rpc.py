"""Jobs written for torch.distributed.rpc, run with the MODULE that is given in its place."""

import copy
import importlib
import inspect
import multiprocessing
import operator
import os
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import torch
from reporting import report
from rpc_jobs import outcome, run_job

if sys.argv[1] == "rankwire.torch.rpc":
    importlib.import_module(sys.argv[1]).install()
rpc = importlib.import_module("torch.distributed.rpc")
async_execution = rpc.functions.async_execution
NAMES = ("a", "b", "c")

released = threading.Event()
freed = threading.Event()
gathering = threading.Lock()
gathered, everyone = [], torch.futures.Future()
late = []
dynamic_turns = [multiprocessing.get_context("fork").Event() for _ in NAMES]


class OwnError(ValueError):
    pass


def echo(*args, **kwargs):
    return args, kwargs


def own_name():
    return rpc.get_worker_info().name


def fail(kind):
    raise kind("on purpose")


def relay(*names):
    return [own_name(), *(rpc.rpc_sync(names[0], relay, args=names[1:]) if names else [])]


def fan_out():
    return torch.futures.wait_all([rpc.rpc_async(name, own_name) for name in NAMES])


def block():
    released.wait(30)


def unblock():
    released.set()


def describe(ref):
    return own_name(), ref.is_owner(), ref.owner_name(), ref.to_here()


def share(value):
    return rpc.RRef(value)


def watched():
    value = Counter()
    weakref.finalize(value, freed.set)
    return value


def is_freed(seconds):
    return freed.wait(seconds)


@async_execution
def add_on(to, x, y):
    return rpc.rpc_async(to, operator.add, args=(x, y)).then(lambda done: done.wait() + 1)


@async_execution
def gather(value, count):
    with gathering:
        gathered.append(value)
        if len(gathered) == count:
            everyone.set_result(sum(gathered))
    return everyone


@async_execution
def fail_later(kind):
    future = torch.futures.Future()
    threading.Thread(target=future.set_exception, args=(kind("on purpose"),)).start()
    return future


@async_execution
def no_future():
    return 1


class Counter:
    def __init__(self, count=0):
        self.count = count

    def __repr__(self):
        return f"Counter({self.count})"

    def add(self, amount=1):
        self.count += amount
        return self.count

    def fail(self, kind):
        fail(kind)

    def block(self):
        block()

    @async_execution
    def bound(self, to):
        return add_on(to, self.count, 10)

    @staticmethod
    @async_execution
    def static(to):
        return add_on(to, 0, 20)

    @classmethod
    @async_execution
    def of_class(cls, to):
        return add_on(to, len(cls.__name__), 30)


def says(words, action):
    try:
        action()
    except Exception as error:
        return words in str(error)
    return None


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind.name, each.default) for each in parameters]


def facts():
    names = ("init_rpc", "rpc_sync", "rpc_async", "remote", "shutdown", "get_worker_info")
    options, me = rpc.TensorPipeRpcBackendOptions(), rpc.get_worker_info()
    fields = ("num_worker_threads", "rpc_timeout", "init_method", "device_maps", "devices")
    return {
        "signatures": lambda: [signature(getattr(rpc, name)) for name in names],
        "default options": lambda: [getattr(options, field) for field in fields],
        "available": rpc.is_available,
        "backends": lambda: list(rpc.BackendType),
        "default timeout": rpc.get_rpc_timeout,
        "info": lambda: (me, str(me), me.name, me.id),
        "infos": lambda: [rpc.get_worker_info(which) for which in ("b", 2)],
        "equal infos": lambda: (me == rpc.get_worker_info("a"), me in {rpc.get_worker_info(1)}),
        "info as a result": lambda: rpc.rpc_sync("b", rpc.get_worker_info),
        "info of a stranger": lambda: rpc.get_worker_info("nobody"),
        "second init": lambda: rpc.init_rpc("a", rank=0, world_size=1),
    }


def changed_after_the_call():
    array = np.arange(100_000)
    pending = rpc.rpc_async("b", np.sum, args=(array,)), rpc.remote("b", np.sum, args=(array,))
    array[:] = 0
    return int(pending[0].wait()), int(pending[1].to_here())


def shares_memory():
    whole = torch.zeros(4)
    (first, second), _ = rpc.rpc_sync("b", echo, args=(whole, whole[2:]))
    first += 1
    return second.tolist()


def calls():
    torch.manual_seed(0)
    model, grid = torch.nn.Linear(3, 2), torch.arange(6.0).reshape(2, 3)
    tensors = grid.t(), grid.bfloat16(), torch.tensor(True), torch.empty(0, 2), model.bias
    return {
        "targets": lambda: [rpc.rpc_sync(to, own_name) for to in ("b", 2, rpc.get_worker_info())],
        "positional": lambda: rpc.rpc_sync("b", echo, (1, "é"), {"key": None}, 30.5),
        "keywords": lambda: rpc.rpc_sync(to="b", func=echo, args=[1], kwargs={}, timeout=0),
        "operator": lambda: rpc.rpc_sync("b", torch.add, (grid, 2), {"alpha": 3}),
        "tensors": lambda: rpc.rpc_sync("b", echo, args=tensors),
        "requires grad": lambda: rpc.rpc_sync("b", echo, args=(model.bias * 2,)),
        "sparse": lambda: rpc.rpc_sync("b", echo, args=(grid.to_sparse(),)),
        "module": lambda: rpc.rpc_sync("b", model, args=(grid,)),
        "large": lambda: rpc.rpc_sync("b", torch.ones, args=([2_000_000],)).sum(),
        "views": shares_memory,
        "changed after the call": changed_after_the_call,
        "nested": lambda: rpc.rpc_sync("b", relay, args=("c", "a", "b")),
        "wait_all in a handler": lambda: rpc.rpc_sync("b", fan_out),
    }


def failures():
    def call(kind):
        return lambda: rpc.rpc_sync("b", fail, args=(kind,))

    kinds = (ValueError, TypeError, RuntimeError, KeyError, AssertionError, OwnError)
    return {
        **{f"remote {kind.__name__}": call(kind) for kind in kinds},
        "their text": lambda: [says("on purpose", call(kind)) for kind in kinds],
        "not callable": lambda: rpc.rpc_sync("b", "echo"),
        "stranger": lambda: rpc.rpc_sync("nobody", echo),
        "stranger, async": lambda: rpc.rpc_async("nobody", echo),
        "stranger, remote": lambda: rpc.remote("nobody", echo),
        "no such rank": lambda: rpc.rpc_sync(7, echo),
        "no worker": lambda: rpc.rpc_sync(1.5, echo),
        "timeout": lambda: rpc.rpc_sync("c", block, timeout=0.05),
        "timeout, async": lambda: rpc.rpc_async("c", block, timeout=0.05).wait(),
        "timeout, to_here": lambda: rpc.remote("c", block).to_here(timeout=0.05),
        "timeout, proxy": lambda: rpc.remote("c", Counter).rpc_sync(timeout=0.05).block(),
        "after timeouts": lambda: rpc.rpc_sync("c", unblock),
    }


def futures():
    def start(n):
        return rpc.rpc_async("b", operator.mul, args=(n, n))

    def broken(kind=ValueError):
        return rpc.rpc_async("b", fail, args=(kind,))

    def called_back():
        seen = torch.futures.Future()
        start(4).add_done_callback(lambda done: seen.set_result((done.done(), done.value())))
        return seen.wait()

    def twice(future):
        return outcome(future.wait), outcome(future.wait), outcome(future.value), future.done()

    wait_all, collect_all = torch.futures.wait_all, torch.futures.collect_all
    return {
        "future type": lambda: isinstance(start(1), torch.Future),
        "wait_all": lambda: wait_all([start(n) for n in range(50)]),
        "collect_all": lambda: [each.value() for each in collect_all([start(2), start(3)]).wait()],
        "then": lambda: start(3).then(lambda x: x.wait() + 1).then(lambda x: x.value() * 2).wait(),
        "then calls": lambda: start(3).then(lambda x: start(x.wait()).wait()).wait(),
        "then raises": lambda: start(3).then(lambda _: fail(ValueError)).wait(),
        "then after a failure": lambda: broken().then(lambda done: outcome(done.wait)).wait(),
        "callback": called_back,
        "waited twice": lambda: (twice(start(2)), twice(broken()), twice(broken(KeyError))),
        "wait_all of a failure": lambda: wait_all([start(1), broken()]),
        "collect_all of a failure": lambda: collect_all([start(1), broken(KeyError)]).wait(),
    }


def freed_with_its_last_holder():
    ref = rpc.remote("b", watched)
    holder = rpc.remote("c", list, args=([ref],))
    holder.rpc_sync().count(None)
    del ref
    early = rpc.rpc_sync("b", is_freed, args=(0.3,))
    del holder
    return early, rpc.rpc_sync("b", is_freed, args=(20,))


def references():
    ref, value = rpc.remote("b", torch.add, args=(torch.ones(2), 1)), Counter()
    own, counter = rpc.RRef(value), rpc.remote("b", Counter, kwargs={"count": 5})
    broken = rpc.remote("b", fail, args=(KeyError,))
    return {
        "to_here": lambda: (ref.to_here(), ref.to_here(timeout=0), ref.confirmed_by_owner()),
        "owner": lambda: (ref.owner(), ref.owner_name(), ref.is_owner()),
        "reference type": lambda: (isinstance(ref, rpc.PyRRef), isinstance(own, rpc.RRef)),
        "local_value elsewhere": ref.local_value,
        "own": lambda: (own.local_value() is value, own.to_here(), own.is_owner(), own.owner()),
        "remote on itself": lambda: rpc.remote("a", own_name).local_value(),
        "passed": lambda: [rpc.rpc_sync(to, describe, (x,)) for to in NAMES for x in (ref, own)],
        "returned": lambda: describe(rpc.rpc_sync("c", share, args=(3,))),
        "to a reference": lambda: describe(rpc.remote("c", share, args=(4,)).to_here()),
        "failed remote": broken.to_here,
        "sync proxy": lambda: counter.rpc_sync().add(amount=2),
        "async proxy": lambda: counter.rpc_async().add(3).then(lambda done: -done.wait()).wait(),
        "remote proxy": lambda: describe(counter.remote().add()),
        "proxy of its own": lambda: (own.rpc_sync().add(3), value.count),
        "proxy of a tensor": lambda: ref.remote().view(2, 1).rpc_sync().size(),
        "method raises": lambda: counter.rpc_sync().fail(KeyError),
        "no such method": lambda: counter.rpc_sync().missing(),
        "proxy of a failure": lambda: broken.rpc_sync().add(),
        "pickled outside a call": lambda: says("", lambda: pickle.dumps(ref)),
        "freed": freed_with_its_last_holder,
    }


def deferred():
    counter = rpc.remote("b", Counter, args=(5,))
    methods = ("bound", "static", "of_class")
    return {
        "deferred": lambda: rpc.rpc_sync("b", add_on, args=("c", 1), kwargs={"y": 2}),
        "deferred, async": lambda: rpc.rpc_async("b", add_on, args=("c", 1, 2)).wait(),
        "deferred, remote": lambda: rpc.remote("b", add_on, args=("c", 1, 2)).to_here(),
        "deferred, called here": lambda: add_on("c", 1, 2).wait(),
        "deferred methods": lambda: [
            rpc.rpc_sync("b", method, args=("c",))
            for method in (Counter(1).bound, Counter.static, Counter.of_class)
        ],
        "deferred proxies": lambda: [
            (
                getattr(counter.rpc_sync(), name)("c"),
                getattr(counter.rpc_async(), name)("c").wait(),
                getattr(counter.remote(), name)("c").to_here(),
            )
            for name in methods
        ],
        "more deferred than threads": lambda: set(
            torch.futures.wait_all([rpc.rpc_async("b", gather, args=(n, 40)) for n in range(40)])
        ),
        "deferred failure": lambda: says(
            "on purpose", lambda: rpc.rpc_sync("b", fail_later, args=(RuntimeError,))
        ),
        "deferred without a future": lambda: rpc.rpc_sync("b", no_future),
    }


def record_late(name):
    time.sleep(0.2)  # Gives a wrong shutdown the time to finish.
    late.append(name)


def main_job(rank):
    seen = {"before init": outcome(rpc.get_worker_info)}
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=3)
    if rank == 0:
        for group in (facts, calls, failures, futures, references, deferred):
            seen.update({name: outcome(action) for name, action in group().items()})
        rpc.rpc_async("b", record_late, args=("a",))
    seen["shutdown"] = outcome(rpc.shutdown)
    seen["after shutdown"] = outcome(lambda: rpc.rpc_sync("a", echo)), outcome(rpc.shutdown)
    return {**seen, "served during shutdown": late}


def options_job(rank):
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, _transports=["uv"])
    options.init_method = f"tcp://127.0.0.1:{os.environ.pop('MASTER_PORT')}"
    options.rpc_timeout = 3
    del os.environ["MASTER_ADDR"]
    rpc.init_rpc(NAMES[rank], rpc.BackendType.TENSORPIPE, rank, 2, options)
    seen = [rpc.get_rpc_timeout()]
    if rank == 0:
        unlimited = rpc.rpc_async("b", block, timeout=0)
        seen += [outcome(lambda: rpc.rpc_sync("b", block)), unlimited.done()]
        seen += [rpc.rpc_sync("b", unblock), unlimited.wait()]
    return [*seen, rpc.shutdown()]


def abrupt_job(rank):
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=2)
    if rank == 0:
        rpc.rpc_async("b", unblock)
        block()
    else:
        block()
        rpc.rpc_async("a", unblock)
    return [outcome(lambda: rpc.shutdown(graceful=False)), outcome(rpc.get_worker_info)]


def bad_arguments_job(_):
    no_port = rpc.TensorPipeRpcBackendOptions(init_method="tcp://127.0.0.1")
    unknown = rpc.TensorPipeRpcBackendOptions(init_method="ftp://127.0.0.1")
    cases = ({"backend": "gloo"}, *({"rpc_backend_options": x} for x in ({}, no_port, unknown)))
    return [outcome(lambda x=x: rpc.init_rpc("a", rank=0, world_size=1, **x)) for x in cases]


def stage(action):
    """Returns where a call fails: as it starts, or when its result is asked for."""
    started = []
    seen = outcome(lambda: started.append(action()))
    if not started:
        return "start " + seen
    (result,) = started
    return "result " + outcome(result.to_here if isinstance(result, rpc.PyRRef) else result.wait)


def stages(to, *args):
    return [stage(lambda x=x: x(to, echo, args)) for x in (rpc.rpc_sync, rpc.rpc_async, rpc.remote)]


def departed_job(rank):
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=2)
    if rank == 1:
        block()
        return rpc.shutdown(graceful=False)
    seen = {"name": stages("z"), "rank": stages(7), "pickle": stages("b", threading.Lock())}
    ref = rpc.remote("b", list)
    ref.to_here()
    rpc.rpc_async("b", unblock)
    while not outcome(lambda: rpc.rpc_sync("b", echo, timeout=1)).startswith("raises"):
        pass
    return {**seen, "left": stages("b"), "proxy": stage(ref.rpc_async().copy)}


def unplaced_job(_):
    del os.environ["MASTER_ADDR"]
    places = {"rank": 0, "world_size": 2}, {"world_size": 2}, {"rank": 0}
    return [outcome(lambda x=x: rpc.init_rpc("a", **x)) for x in places]


def same_name_job(rank):
    return outcome(lambda: rpc.init_rpc("abb"[rank], rank=rank, world_size=3))


def private_names_job(rank):
    seen = [torch._C._distributed_rpc._is_current_rpc_agent_set()]
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=3)
    references = rpc.api._all_gather(rpc.RRef(rank))
    seen += [{name: each.to_here() for name, each in references.items()}]
    seen += [rank and rpc.api._all_gather(-rank, {"b", "c"})]
    with rpc.api._wait_all():
        future = rpc.rpc_async("a", record_late, args=(rank,))
    rpc._set_rpc_timeout(30)
    seen += [future.done(), rpc.get_rpc_timeout(), rpc._is_current_rpc_agent_set()]
    seen += [sorted(each.id for each in rpc._get_current_rpc_agent().get_worker_infos())]
    rpc.api._barrier(NAMES)
    rpc.shutdown()
    return seen


def dynamic_job(rank):
    """Rank 5 joins and leaves, and then rank 3 joins. Nobody calls a shutdown that waits."""
    rpc_rank, turns = (0, 5, 3)[rank], dynamic_turns
    if rank > 0:
        turns[rank].wait(30)
    rpc.init_rpc(NAMES[rank], rank=rpc_rank)
    seen = [rpc.get_worker_info().id, rpc.rpc_sync(0, own_name)]
    if rank == 0:
        seen += [stages("b")]
        turns[1].set()
        turns[0].wait(30)
        seen += [stages("b")]
    else:
        seen += [rpc.rpc_sync("a", relay, args=(NAMES[rank],))]
        seen += [rpc.rpc_sync("a", rpc.get_worker_info, args=(NAMES[rank],)).id]
    seen += [rpc.shutdown()]
    turns[(rank + 1) % 3].set()
    return seen


def scripted(x: torch.Tensor):
    return x + 1


def enter_context():
    with torch.distributed.autograd.context():
        pass


def error_type(action):
    try:
        action()
    except Exception as error:
        return type(error).__name__
    return None


def differences_job(rank):
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=2)
    one, numbers = torch.ones(1), [1, 2]
    cases = {
        "lambda": lambda: rpc.rpc_sync("b", lambda: 7),
        "subclass": lambda: error_type(lambda: rpc.rpc_sync("b", fail, args=(OwnError,))),
        "remote is an RRef": lambda: isinstance(rpc.remote("b", echo), rpc.RRef),
        "copied reference": lambda: copy.deepcopy(rpc.RRef(1)).local_value(),
        "resize": lambda: rpc.rpc_sync("b", torch.ones, args=([2],)).resize_(9).shape,
        "operator arguments": lambda: rpc.rpc_sync("b", torch.ones, args=(2,)),
        "own list": lambda: rpc.RRef(numbers).local_value() is numbers,
        "script": lambda: rpc.rpc_sync("b", script, args=(one,)),
        "backward": lambda: rpc.RRef(torch.ones(1, requires_grad=True).sum()).backward(),
        "context": enter_context,
    }
    seen = {name: outcome(action) for name, action in cases.items() if rank == 0}
    rpc.shutdown()
    return seen


script = torch.jit._script.script(scripted)
jobs = {
    "main": run_job(main_job, 3),
    "options": run_job(options_job, 2),
    "abrupt": run_job(abrupt_job, 2),
    "bad arguments": run_job(bad_arguments_job, 1),
    "departed": run_job(departed_job, 2),
    "unplaced": run_job(unplaced_job, 1),
    "same name": run_job(same_name_job, 3),
    "private names": run_job(private_names_job, 3),
    "dynamic": run_job(dynamic_job, 3),
    "differences": run_job(differences_job, 2),
}
report(0, jobs)
