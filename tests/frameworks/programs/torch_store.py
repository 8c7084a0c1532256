"""Uses a store from two processes, and reports each result. The argument is `tcp` or `rankwire`."""

import gc
import os
import sys
import threading
from datetime import timedelta

import torch
import torch._dynamo  # DistributedDataParallel would import it after the fork, twice.
import torch.distributed as dist
from reporting import report

BRIEF = timedelta(milliseconds=50)


def outcome(call, *args, **keywords):
    try:
        return repr(call(*args, **keywords))
    except (RuntimeError, TypeError) as error:
        return type(error).__name__


def values(store):
    yield store.set("a", "one"), store.get("a"), store.set("a", b"\0\xff"), store.get("a")
    yield store.set("", ""), store.get(""), store.set("é/ :", "é"), store.get("é/ :")
    yield store.add("n", 5), store.add("n", -7), store.get("n")
    yield store.set("n", "40"), store.add("n", 2)
    yield store.compare_set("c", "x", "y"), store.check(["c"]), store.compare_set("c", "", "y")
    yield store.compare_set("c", "x", "z"), store.compare_set("c", "y", "z"), store.get("c")
    yield store.append("log", "ab"), store.append("log", b"cd"), store.get("log")
    yield store.multi_set(["p", "q"], ["1", b"2"]), store.multi_get(["q", "p", "q"])
    yield store.check(["p", "q"]), store.check(["p", "missing"]), store.check([])
    yield store.wait(["p", "q"]), store.wait(["p"], BRIEF), store.has_extended_api()
    count = store.num_keys()
    yield store.delete_key("p"), store.delete_key("p"), store.check(["p"]), store.num_keys() - count
    store.set("large", bytes(range(256)) * 4096)
    yield store.get("large") == bytes(range(256)) * 4096
    yield outcome(store.set, "a", 1), outcome(store.wait, "a")


def timeouts(store):
    before, twin = store.timeout, store.clone()
    twin.set_timeout(BRIEF)
    yield before, twin.timeout, store.timeout, twin.get("a")
    yield outcome(twin.get, "missing"), outcome(twin.multi_get, ["a", "missing"])
    yield outcome(twin.wait, ["missing"]), outcome(store.wait, ["a", "missing"], BRIEF)
    late = threading.Timer(0.7, twin.set, ("late", "here"))
    late.start()
    yield store.get("late")
    late.join()


def queues(store):
    yield store.queue_len("jobs"), store.check(["jobs"]), outcome(store.queue_pop, "jobs", False)
    count = store.num_keys()
    store.queue_push("jobs", "first")
    store.queue_push("jobs", b"second")
    yield store.queue_len("jobs"), store.check(["jobs"]), store.num_keys() - count
    yield store.queue_pop("jobs"), store.queue_pop("jobs", block=False), store.check(["jobs"])
    twin = store.clone()
    twin.set_timeout(BRIEF)
    yield outcome(twin.queue_pop, "jobs")


def alone(store):
    for part in (values, timeouts, queues):
        yield from part(store)
    # A prefix makes every call pass through C++, which alone holds this clone.
    prefixed = dist.PrefixStore("prefix", store.clone())
    gc.collect()
    yield from values(prefixed)
    yield from timeouts(prefixed)
    yield from queues(prefixed)
    yield sorted(prefixed.list_keys())
    yield sorted(key for key in store.list_keys() if not key.startswith(("init/", "/")))


def together(store, rank):
    store.barrier("all", 2)
    for _ in range(100):
        store.add("count", 1)
    store.append("elected", "x" * (store.compare_set("leader", "", str(rank)) == b"%d" % rank))
    store.queue_push(f"to{1 - rank}", f"from {rank}")
    store.set(f"done{rank}", "")
    store.wait(["done0", "done1"])
    yield store.get("count"), store.get("elected"), store.queue_pop(f"to{rank}")
    yield {"done0", "done1"} <= set(store.list_keys())


def groups(store, rank):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for group in (None, dist.new_group([0, 1])):
        total = torch.tensor([rank + 1])
        dist.all_reduce(total, group=group)
        yield total.tolist()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.tensor([[1.0, 2.0]]) * (rank + 1)).sum().backward()
    yield model.module.weight.tolist(), model.module.weight.grad.tolist()
    dist.barrier()
    dist.destroy_process_group()


child = os.fork()
rank = 0 if child else 1
if sys.argv[1] == "tcp":
    store = dist.TCPStore("127.0.0.1", 7000, 2, is_master=rank == 0)
else:
    import rankwire.torch

    rankwire.init(rank=rank, world_size=2, master="127.0.0.1:7000")
    store = rankwire.torch.Store()

results = []
if rank == 0:
    results += alone(store)
    store.set("begin", "")
store.wait(["begin"])
results += [*together(store, rank), *groups(store, rank)]
report(rank, [repr(each) for each in results])
if sys.argv[1] != "tcp":
    rankwire.shutdown()
if child:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
