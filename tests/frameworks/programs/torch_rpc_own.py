"""What rankwire.torch.rpc does that PyTorch's RPC does not, or refuses to do."""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
import torch.distributed.rpc as theirs
from reporting import report
from rpc_jobs import message, outcome, run_job

import rankwire
import rankwire.torch
import rankwire.torch.rpc as rpc

Options = rpc.TensorPipeRpcBackendOptions
released = threading.Event()
steps = [multiprocessing.get_context("fork").Event() for _ in range(5)]


def start(rank, workers=2, **options):
    rpc.init_rpc("abc"[rank], rank=rank, world_size=workers, rpc_backend_options=Options(**options))


def own_name():
    return rpc.get_worker_info().name


def block():
    released.wait(30)


def unblock():
    released.set()


def bounce(depth, chained):
    if depth == 0:
        return 0
    future = rpc.rpc_async(1 - rpc.get_worker_info().id, bounce, args=(depth - 1, chained))
    return future.then(lambda done: done.wait() + 1).wait() if chained else future.wait() + 1


def fan_out():
    return torch.futures.wait_all([rpc.rpc_async("a", own_name) for _ in range(2)])


def new_reference():
    return rpc.RRef(1)


def fetch_reference(owner):
    return rpc.rpc_async(owner, new_reference).wait().to_here()


def crossed_references(rank):
    """Reading a reply with a reference in it takes a slot at the owner, which is doing the same."""
    start(rank, 3, num_worker_threads=1, rpc_timeout=10)
    total = 0
    for _ in range(30 if rank == 0 else 0):
        both = [rpc.rpc_async(to, fetch_reference, args=(owner,)) for to, owner in ("bc", "cb")]
        total += sum(each.wait() for each in both)
    rpc.shutdown()
    return total


def one_thread(rank):
    start(rank, num_worker_threads=1, rpc_timeout=20)
    seen = None
    if rank == 0:
        seen = [rpc.rpc_sync("b", bounce, args=(20, chained)) for chained in (False, True)]
        seen += torch.futures.wait_all([rpc.rpc_async("b", fan_out) for _ in range(3)])
    rpc.shutdown()
    return seen


def enter_context():
    with dist.autograd.context():
        pass


def out_of_scope(_):
    start(0, 1)
    function, module = (
        torch.jit.CompilationUnit("def f(x):\n  return x + 1\n").f,
        torch.jit._script.script(torch.nn.ReLU()),
    )
    scripts = function, module, module.forward, rpc.functions.async_execution(function)
    seen = {
        "scripts": [
            message(lambda call=call, script=script: call("a", script, args=(torch.ones(1),)))
            for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote)
            for script in scripts
        ],
        "autograd": [message(rpc.RRef(torch.ones(1)).backward), message(enter_context)],
    }
    rpc.shutdown()
    return {**seen, "context afterwards": message(enter_context)}


def unsupported_options(_):
    mapped, their_mapped = Options(), theirs.TensorPipeRpcBackendOptions()
    mapped.set_device_map("b", {0: 1})
    their_mapped.set_device_map("b", {"cpu": "cpu"})
    options = {
        "file": Options(init_method="file:///nowhere"),
        "query": Options(init_method="tcp://127.0.0.1:1?rank=0"),
        "device map": mapped,
        "their device map": their_mapped,
        "devices": Options(devices=["cuda:0"]),
        "threads": Options(num_worker_threads=0),
        "timeout": Options(rpc_timeout=-2),
    }
    seen = {
        name: message(lambda each=each: rpc.init_rpc("a", None, 0, 1, each))
        for name, each in options.items()
    }
    rankwire.init()
    seen["other rank"] = message(lambda: start(1))
    rankwire.shutdown()
    return seen


@theirs.functions.async_execution
def their_deferred():
    return rpc.rpc_async("a", own_name)


def their_objects(rank):
    address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
    options = theirs.TensorPipeRpcBackendOptions(rpc_timeout=7, init_method=address)
    rpc.init_rpc("ab"[rank], theirs.BackendType.TENSORPIPE, rank, 2, options)
    return [rpc.get_rpc_timeout(), rpc.rpc_sync("b", their_deferred), rpc.shutdown()]


def restarted(_):
    seen = []
    for name, stop in (("a", rpc.shutdown), ("b", rankwire.shutdown), ("c", rpc.shutdown)):
        rpc.init_rpc(name)
        seen += [rpc.rpc_sync(name, own_name), stop(), outcome(own_name)]
    return seen


def sharing(rpc_first):
    def work(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        # Each has the name that the other's agent has by default.
        name, peer = f"worker{1 - rank}", f"worker{rank}"
        steps = [lambda: rankwire.torch.init_process_group("gloo"), lambda: rpc.init_rpc(name)]
        for step in reversed(steps) if rpc_first else steps:
            step()
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        ref = rpc.remote(peer, own_name)
        seen = [total.item(), ref.to_here(), ref.owner_name(), ref.rpc_sync().lower()]
        seen += [rpc.rpc_sync(ref.owner(), own_name), ref.owner().id]
        rpc.shutdown()
        dist.destroy_process_group()
        return seen

    return work


def same_name(rank):
    rankwire.init(rank=rank, world_size=2)
    seen = message(lambda: rpc.init_rpc("twin"))
    rankwire.shutdown()
    return seen


def same_name_at_the_start(rank):
    return [message(lambda: rpc.init_rpc("bab"[rank], None, rank, 3)), outcome(rankwire.me)]


def one_address(rank):
    seen, address = [], f"tcp://127.0.0.1:{os.environ.pop('MASTER_PORT')}"
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    start(rank, init_method=address)
    seen += [rpc.rpc_sync(1 - rank, own_name), dist.barrier(), rpc.shutdown()]
    os.environ["MASTER_PORT"] = "6999"
    start(rank, init_method="rankwire://")
    return [*seen, rpc.rpc_sync(1 - rank, own_name), rpc.shutdown()]


def slowly():
    steps[2].set()
    time.sleep(1.5)  # Longer than a worker that leaves waits by default.
    return "finished"


def dynamic(process):
    """Process 1 may start before rank 0 does, and outlasts it. Process 2 comes and goes."""
    if process == 0:
        rpc.init_rpc("a", rank=0)
        steps[3].wait(30)
        rpc.shutdown()
        return steps[4].set()
    if process == 1:
        rpc.init_rpc("b", rank=7)
        steps[0].set()
        steps[1].wait(30)
        rpc.api._all_gather(7, "bc")
        seen = [rpc.rpc_sync(2, slowly)]
        steps[4].wait(30)
        rpc.api._all_gather(7, "bc")
        return [*seen, rpc.rpc_sync(3, own_name), rpc.rpc_sync("c", unblock), rpc.shutdown()]
    steps[0].wait(30)
    seen = [message(lambda x=x: rpc.init_rpc(x[0], rank=x[1])) for x in (("b", 2), ("c", 7))]
    rpc.init_rpc("c", rank=2)
    steps[1].set()
    ref = rpc.remote(7, own_name)
    seen += [ref.to_here(), ref.owner().id, rpc.api._all_gather(2, "bc")]
    steps[2].wait(30)
    rpc.shutdown()
    rpc.init_rpc("c", rank=3)
    steps[3].set()
    seen += [rpc.api._all_gather(3, "bc")]
    block()
    return [*seen, rpc.shutdown()]


def gather_with_a_loss(rank):
    start(rank, 3)
    late = message(lambda: rank == 1 and rpc.api._all_gather(1, ["a", "b"], timeout=0.05))
    rpc.api._wait_all_workers()
    rankwire.barrier()
    if rank == 2:
        die()
    seen = [late.partition(":")[0], message(lambda: rpc.api._all_gather(rank))]
    rankwire.regroup()
    return seen


def installed(_):
    saved = pickle.dumps([theirs.rpc_sync, theirs.RRef, theirs.WorkerInfo("a", 0)])
    rpc.install()
    start(0, 1)
    ddp, native = torch.nn.parallel.distributed, torch._C._distributed_rpc
    return [
        pickle.loads(saved) == [rpc.rpc_sync, rpc.RRef, rpc.get_worker_info()],
        ddp.RRef is native.PyRRef is theirs.api.RRef is rpc.RRef,
        theirs.backend_registry.BackendType is rpc.BackendType,
        theirs.options.TensorPipeRpcBackendOptions is Options,
        theirs.api._all_gather(1) == {"a": 1},
        native._is_current_rpc_agent_set(),
        importlib.import_module("torch.distributed.nn")
        .RemoteModule("a/cpu", torch.nn.ReLU)
        .forward(torch.tensor(-1.0))
        .item()
        == 0,
    ]


def installed_without_theirs(_):
    for name in [each for each in sys.modules if "distributed.rpc" in each]:
        del sys.modules[name]
    rpc.install()
    return importlib.import_module("torch.distributed.rpc.api").rpc_sync is rpc.rpc_sync


def beside_the_launchers_job(rank):
    """As a library's processes are, which a worker of `rankwire run -n 1` has started."""
    os.environ.update(
        RANKWIRE_RANK="0", RANKWIRE_WORLD_SIZE="1", RANKWIRE_COORDINATOR="127.0.0.1:1"
    )
    start(rank)
    return [rpc.rpc_sync(1 - rank, own_name), rpc.shutdown()]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(rank):
    start(rank)
    if rank == 1:
        block()
    ref = rpc.remote("b", list)
    ref.to_here()
    first = message(rpc.rpc_async("b", die).wait)
    later = rpc.rpc_async("b", own_name)
    waits = later.wait, lambda: torch.futures.wait_all([later]), ref.to_here, rpc.shutdown
    return [first, *map(message, waits)]


@rpc.functions.async_execution
def never():
    return torch.futures.Future()


class Blocker:
    def block(self):
        block()


def labels(_):
    start(0, 1)
    ref = rpc.RRef(Blocker())
    waits = [
        lambda: rpc.rpc_sync("a", block, timeout=0.01),
        rpc.rpc_async("a", never, timeout=0.01).wait,
        rpc.remote("a", block, timeout=0.01).to_here,
        ref.rpc_sync(timeout=0.01).block,
    ]
    seen = [message(wait) for wait in waits]
    released.set()
    rpc.shutdown()
    return seen


def shutdown_timeout(rank):
    start(rank)
    if rank == 0:
        return [message(lambda: rpc.shutdown(timeout=0.2)), outcome(own_name)]
    rankwire.watch(lambda *_: released.set())
    block()
    return None


def interrupted(_):
    start(0, 1)
    future = rpc.rpc_async("a", block)
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        future.wait()
    except KeyboardInterrupt:
        early = not future.done()
        released.set()
        return [early, future.wait(), rpc.shutdown()]
    return "not interrupted"


def failed_wait():
    local = torch.ones(1)
    future = rpc.rpc_async("a", int, args=("x",))
    outcome(future.wait)
    return weakref.ref(local), weakref.ref(future)


def forgotten(_):
    start(0, 1)
    gc.disable()
    result = weakref.ref(rpc.rpc_async("a", torch.ones, args=(1,)).then(lambda x: x.wait()).wait())
    remains = failed_wait()
    rpc.shutdown()
    seen = [result() is None]
    gc.collect()
    return seen + [each() is None for each in remains]


jobs = {
    "one thread": run_job(one_thread, 2),
    "crossed references": run_job(crossed_references, 3),
    "out of scope": run_job(out_of_scope, 1),
    "unsupported options": run_job(unsupported_options, 1),
    "their objects": run_job(their_objects, 2),
    "restarted": run_job(restarted, 1),
    "rpc first": run_job(sharing(rpc_first=True), 2),
    "process group first": run_job(sharing(rpc_first=False), 2),
    "same name": run_job(same_name, 2),
    "same name at the start": run_job(same_name_at_the_start, 3),
    "one address": run_job(one_address, 2),
    "dynamic": run_job(dynamic, 3),
    "gather with a loss": run_job(gather_with_a_loss, 3),
    "installed": run_job(installed, 1),
    "installed without theirs": run_job(installed_without_theirs, 1),
    "beside the launcher's job": run_job(beside_the_launchers_job, 2),
    "killed": run_job(killed, 2),
    "labels": run_job(labels, 1),
    "shutdown timeout": run_job(shutdown_timeout, 2),
    "interrupted": run_job(interrupted, 1),
    "forgotten": run_job(forgotten, 1),
}
report(0, jobs)
