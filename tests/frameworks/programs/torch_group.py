"""Runs the scenario that the argument names in three workers, forked after one import of PyTorch.

PyTorch's timeouts are left at 5 and 30 minutes, so a wait that only they would end fails the test.
"""

import multiprocessing
import os
import signal
import sys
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
    """Returns the keys that are left, and the size of an index that has seen 1,000."""
    store = rankwire.torch.Store()
    store.set(f"kept{rank}", "")
    for step in range(1000):
        store.set(f"{rank}/{step}", "")
        store.delete_key(f"{rank}/{step}")
    rankwire.barrier()
    return [store.list_keys(), rankwire.store().get(f"torch/1:{rank}").count(0)]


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
