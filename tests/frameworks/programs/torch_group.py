"""Runs the scenario that the argument names in three workers, forked after one import of PyTorch.

PyTorch's timeouts are left at 5 and 30 minutes, so a wait that only they would end fails the test.
"""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from reporting import report

import rankwire
import rankwire.torch

VICTIM = 1


def failure(call, *args, **keywords):
    try:
        call(*args, **keywords)
    except (RuntimeError, ValueError) as error:
        return error
    raise AssertionError(f"{call} succeeded")


def total(group=None, size=1):
    """Each rank sets its own bit."""
    bits = torch.full((size,), 1 << dist.get_rank())
    dist.all_reduce(bits, group=group)
    return int(bits[-1])


def start():
    rankwire.torch.init_process_group("gloo")
    return dist.new_group()


def go_on(min_workers=None):
    rankwire.regroup(min_workers)
    return after_regroup()


def after_regroup():
    subgroup = start()
    return [rankwire.generation(), dist.get_rank(), total(), total(subgroup)]


def lose_in_a_collective(rank, how):
    """Rank 0 waits in the default group and rank 2 in a subgroup, so neither can free the other."""
    subgroup = start()
    assert total() == total(subgroup) == 7
    rankwire.barrier()
    if rank == VICTIM:
        os.kill(os.getpid(), how)
    failure(total, subgroup if rank else None)
    failure(total, None if rank else subgroup)


def killed(rank):
    lose_in_a_collective(rank, signal.SIGKILL)
    return go_on()


def frozen(rank):
    lose_in_a_collective(rank, signal.SIGSTOP)
    return go_on()


def replaced(rank):
    lose_in_a_collective(rank, signal.SIGKILL)
    return go_on(min_workers=3)


def bystander(rank):
    """The survivors wait for each other, in a group of which the victim is no member."""
    start()
    pair = dist.new_group([0, 2])
    rankwire.barrier()
    if rank == VICTIM:
        os.kill(os.getpid(), signal.SIGKILL)
    failure(dist.recv, torch.empty(1), src=2 - rank, group=pair)
    return go_on()


def half_sent(rank):
    """Rank 0 kills the victim once its first bytes have come, and rank 2 waits for anyone."""
    start()
    pair = dist.new_group([0, VICTIM])
    victim = rankwire.broadcast(os.getpid(), VICTIM)
    weights = torch.full((32 << 20,), float(rank))

    def kill_at_first_bytes():
        while not weights[0]:
            pass
        os.kill(victim, signal.SIGKILL)

    def broadcast_for_ever():
        while True:
            dist.broadcast(weights, VICTIM, group=pair)

    if rank == 0:
        threading.Thread(target=kill_at_first_bytes).start()
    failure(broadcast_for_ever if rank < 2 else lambda: dist.recv(weights))
    return go_on()


def never_woken(rank):
    """Every kind of wait, each in a group of its own. As after a message that is half transferred,
    Gloo wakes none of them: here its connections to the frozen victim are left open."""
    from torch.distributed._functional_collectives import all_reduce
    from torch.nn.parallel import DistributedDataParallel

    def wrap(group):
        return DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)

    start()
    rankwire.torch._gloo._close_connections = lambda _: None
    parallel = wrap(dist.new_group())
    waits = [
        total,
        dist.barrier,
        wrap,
        lambda _: parallel(torch.ones(2)).sum().backward(),
        lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
        lambda group: group.allreduce([torch.ones(1)]).get_future().wait(),
        lambda group: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(3), group=group),
        lambda group: all_reduce(torch.ones(1), "sum", group) + 1,
        lambda group: dist.send(torch.ones(1), VICTIM, group=group),
    ]
    groups = [dist.new_group() for _ in waits]
    rankwire.barrier()
    if rank == VICTIM:
        os.kill(os.getpid(), signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor(len(waits)) as threads:
        for error in threads.map(failure, waits, groups):
            assert 'lost rank 1 ("worker1")' in str(error), error
    return go_on()


def checked_for_debugging(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    return frozen(rank)


def replaced_before_the_start(rank):
    """PyTorch has counted the survivors' failed start, and not the replacement's."""
    if rank == VICTIM:
        rankwire.store().wait(["starting0", "starting2"])
        os.kill(os.getpid(), signal.SIGKILL)
    write = rankwire.torch.Store.set

    def write_and_tell(*args):
        write(*args)
        rankwire.store().set(f"starting{rank}", "")

    rankwire.torch.Store.set = write_and_tell
    error = failure(start)
    assert isinstance(error, rankwire.WorkerLost) and error.ranks == (VICTIM,), error
    return go_on(min_workers=3)


def frozen_while_connecting(rank):
    """The victim has published its address, so the others are past the store."""
    if rank == VICTIM:
        rankwire.torch.Store.wait = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        rankwire.torch.Store.multi_get = rankwire.torch.Store.wait
    failure(lambda: [start(), total()])
    return go_on()


def store_wait(rank):
    store = rankwire.torch.Store()
    rankwire.barrier()
    if rank == VICTIM:
        os.kill(os.getpid(), signal.SIGKILL)
    error = failure(dist.PrefixStore("p", store).get if rank else store.queue_pop, "never")
    assert isinstance(error, dist.DistStoreError) and isinstance(error, rankwire.WorkerLost), error
    rankwire.regroup()
    return [error.ranks, 'rank 1 ("worker1")' in str(error)]


def generations(rank):
    """Nobody is lost. Returns the size of the job's store in each generation."""
    sizes, store = [], None
    for _ in range(4):
        old, store = store, rankwire.torch.Store(timedelta(seconds=60))
        if old:
            assert "generation" in str(failure(old.set, "mine", ""))
        assert store.num_keys() == 0
        rankwire.barrier()
        store.set(f"mine{rank}", "")
        store.queue_push("queue", "item")
        for again in (True, False):
            subgroup = start()
            assert total() == total(subgroup) == 7
            assert isinstance(failure(start), ValueError)
            rankwire.barrier()
            if again:
                dist.destroy_process_group()
        sizes.append(rankwire.store().key_count())
        rankwire.regroup()
    assert rankwire.store().queue_size("torch/3/queue") == 0
    assert rankwire.store().queue_size("torch/4/queue") == 3
    return sizes


def forgotten_stores(rank):
    """Returns whether each generation's store is still in memory."""
    stores = []
    for _ in range(4):
        stores.append(weakref.ref(rankwire.torch.Store()))
        rankwire.regroup()
    return [each() is not None for each in stores]


def churn(rank):
    """Returns the keys that are left, and how many the job's store has, its counter included."""
    store = rankwire.torch.Store()
    store.set(f"kept{rank}", "")
    for step in range(1000):
        store.set(f"{rank}/{step}", "")
        store.delete_key(f"{rank}/{step}")
    rankwire.barrier()
    return [store.list_keys(), rankwire.store().key_count()]


def work(scenario, rank, replacement=False):
    torch.set_num_threads(1)
    place = {"rank": rank, "world_size": 3, "master": "127.0.0.1:7000"}
    rankwire.init(**place, heartbeat_timeout=2, join_running=replacement)
    report(rank, after_regroup() if replacement else scenario(rank))
    rankwire.shutdown()


def fork(*args):
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    process.start()
    return process


scenario = globals()[sys.argv[1]]
workers = [fork(scenario, rank) for rank in range(3)]
if scenario in (replaced, replaced_before_the_start):
    workers[VICTIM].join()
    workers[VICTIM] = fork(scenario, VICTIM, True)
victim = workers.pop(VICTIM)
for each in workers:
    each.join()
victim.kill()
sys.exit(any(each.exitcode for each in workers))
