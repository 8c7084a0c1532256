"""Remote references in jobs that lose workers, and in bulk."""

import collections
import ctypes
import gc
import os
import random
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from scenario import RANK, WAIT_LIMIT, await_key, die, echo, main, raises, wait_until

import rankwire
from rankwire import RRef, _rref_counting, _rref_sending, remote, rpc_async, rpc_sync

things = weakref.WeakSet()
things_lock = threading.Lock()
kept = collections.deque()


class Thing:
    """The original is among `things` while it lives. A copy is not."""

    def __init__(self, name, size=0):
        self.name = name
        self.ballast = b"x" * size
        with things_lock:
            things.add(self)


def alive():
    with things_lock:
        return {each.name for each in things}


def reference_counts():
    return len(things), *_rref_counting.current().counts().values()


def keep(*references):
    kept.extend(references)


def drop_kept():
    kept.clear()


def times_kept():
    return len(kept)


def name_of(reference):
    return reference.to_here().name


def kept_names():
    return [name_of(each) for each in kept]


def kill(name):
    with raises(rankwire.WorkerLost, name):
        rpc_sync(name, die)


def regroup_after_checks(min_workers=None):
    """Rank 0 has done the checks. The others serve until then, unless they are killed."""
    if RANK == 0:
        rankwire.store().set("checked", "")
    rankwire.store().wait("checked")
    rankwire.regroup(min_workers)


def check_and_hand_back(name, reference, hops):
    """Each hop holds the reference only for as long as it takes to send it on."""
    if hops:
        return rankwire.Deferred(
            rpc_async(hops[0], check_and_hand_back, (name, reference, hops[1:]))
        )
    assert name_of(reference) == name
    return name, reference


def shuffle(seed):
    gc.disable()
    rankwire.init(threads=3)
    chance, futures = random.Random(f"{seed} {RANK}"), []
    for step in range(300):
        name, to, move = f"{RANK}.{step}", chance.randrange(3), chance.random()
        if move < 0.3 or not kept:
            keep((name, remote(to, Thing, (name,)) if move < 0.2 else RRef(Thing(name))))
            continue
        kept.rotate(chance.randrange(3))
        pair = kept.pop()
        if move < 0.45:
            rpc_async(to, keep, (pair,))
        elif move < 0.55:
            rpc_async(to, echo, (pair,)).cancel()
        elif move < 0.65:
            rpc_async(to, echo, (pair,), timeout=chance.random() / 500)
        elif move < 0.85:
            hops = [chance.randrange(3) for _ in range(chance.randrange(3))]
            futures.append(rpc_async(to, check_and_hand_back, (*pair, hops)))
        else:
            assert name_of(pair[1]) == pair[0]
        if chance.random() < 0.5:
            keep(pair)
        del pair
        if futures and chance.random() < 0.2:
            keep(futures.pop(chance.randrange(len(futures))).wait())
    keep(*(each.wait() for each in futures))
    futures.clear()
    rankwire.barrier()
    assert all(name_of(reference) == name for name, reference in list(kept))
    # A `keep` may still be on its way, and an object may be another worker's.
    wait_until(lambda: not any(rankwire.all_gather(drop_kept() or any(reference_counts()))))
    rankwire.shutdown()


def holder_goes(how):
    rankwire.init()
    if RANK == 2 and how == "leaves":
        rankwire.store().wait("go")
        rankwire.leave()
        return
    if RANK == 0:
        shared = remote(1, Thing, ("shared",))
        rpc_sync(2, keep, (shared, remote(1, Thing, ("its alone",)), RRef(Thing("ours"))))
        wait_until(
            lambda: _rref_counting.current().counts()["held"] == 1 and len(rpc_sync(1, alive)) == 2
        )
        assert rpc_sync(2, kept_names) == ["shared", "its alone", "ours"]
        kill("worker2") if how == "dies" else rankwire.store().set("go", "")
        wait_until(lambda: not alive() and rpc_sync(1, alive) == {"shared"})
        keep(shared)
    regroup_after_checks()
    assert kept_names() == (["shared"] if RANK == 0 else [])
    rankwire.shutdown()


def assert_lost(reference):
    for use in [
        reference.to_here,
        reference.rpc_sync().method,
        lambda: rpc_sync("worker2", name_of, (reference,)),
    ]:
        with raises(rankwire.WorkerLost, "worker1"):
            use()


def owner_dies():
    rankwire.init()
    if RANK == 0:
        keep(remote(1, Thing, ("made",)), remote(1, await_key, ("never",)))
        assert name_of(kept[0]) == "made"
        kill("worker1")
        for each in kept:
            assert_lost(each)
    regroup_after_checks()
    for each in kept:
        assert_lost(each)
        assert each.owner()[:2] == ("worker1", -1)
    rankwire.shutdown()


def owner_is_replaced():
    rankwire.init()
    if RANK == 0:
        keep(remote(1, Thing, ("made",)))
        assert name_of(kept[0]) == "made"
        rpc_sync(1, keep, (RRef(Thing("held by the first")),))
        kill("worker1")
        place = {**os.environ, "RANKWIRE_RANK": "1"}
        child = subprocess.Popen([sys.executable, __file__, "replacement"], env=place)
    regroup_after_checks(min_workers=3)
    if RANK == 0:
        assert_lost(kept[0])
        rpc_sync("worker1", keep, (RRef(Thing("held by the second")),))
        wait_until(lambda: alive() == {"held by the second"})
        assert name_of(remote("worker1", Thing, ("new",))) == "new"
    rankwire.shutdown()
    if RANK == 0:
        assert child.wait(WAIT_LIMIT) == 0


def replacement():
    rankwire.init(join_running=True)
    rankwire.shutdown()


def pass_on():
    """Sends worker0 the only reference to an object of worker1's."""
    keep(remote(1, Thing, ("witness",)))
    assert kept_names() == ["witness"]
    reference = remote(1, Thing, ("passed",))
    reference.to_here()
    rpc_async(0, keep_when_told, (reference,))


def keep_when_told(reference):
    await_key("sender dead")
    keep(reference)


def sender_dies(moment):
    """The receiver's claim is held back, or its function is, until the owner knows of the death."""
    rankwire.init()
    if RANK == 0:
        acquire, outcomes = _rref_sending._acquire, []

        def acquire_late(*args):
            _rref_sending._acquire = acquire
            await_key("sender dead")
            try:
                return acquire(*args)
            except rankwire.WorkerLost as error:
                outcomes.append(str(error))
                raise

        if moment == "before_the_claim":
            _rref_sending._acquire = acquire_late
        rpc_sync(2, pass_on)
        rankwire.store().wait("sender dead begun")
        kill("worker2")
        wait_until(lambda: "witness" not in rpc_sync(1, alive))
        rankwire.store().set("sender dead", "")
        wait_until(lambda: kept or outcomes)
        if moment == "before_the_claim":
            assert "worker2" in outcomes[0]
            assert not kept
        else:
            assert kept_names() == ["passed"]
            drop_kept()
        wait_until(lambda: not any(reference_counts() + rpc_sync(1, reference_counts)))
    regroup_after_checks()
    rankwire.shutdown()


def shutdown_with_references():
    rankwire.init()
    mine, theirs = RRef(Thing("mine")), remote(1 - RANK, Thing, ("theirs",))
    rpc_sync(1 - RANK, keep, (mine,))
    unread = rpc_async(1 - RANK, RRef, (7,))
    remote(1 - RANK, rpc_sync, (RANK, keep, ("waited for",)))
    rankwire.shutdown()
    assert "waited for" in kept
    assert alive() == {"mine"}
    assert mine.local_value().name == "mine"
    for each in [theirs, unread.wait()]:
        with raises(rankwire.Error, "has shut down"):
            each.to_here()
    assert "rankwire-references" not in [each.name for each in threading.enumerate()]
    os.environ.pop("RANKWIRE_MASTER")
    rankwire.init(rank=0, world_size=1)
    for use in [theirs.to_here, lambda: rpc_sync(0, echo, (mine,))]:
        with raises(rankwire.Error, "before the last shutdown"):
            use()
    rankwire.shutdown()


def without_pickles():
    rankwire.init(allow_pickle=RANK == 0)
    uses = [lambda: remote(0, int), lambda: RRef(1)] if RANK else [remote(1, int).to_here]
    for use in uses:
        with raises(rankwire.PermissionDenied, "allow_pickle=False"):
            use()
    del uses, use
    rankwire.shutdown()


def memory():
    """Leaves out what fills slowly up to a fixed size: shared rings, and Python's type cache."""
    sys._clear_type_cache()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()


def churn(count, holder):
    """Makes objects on worker1, and passes each on. The holder is left with the last hundred."""
    for made in range(0, count, 100):
        if made % 2000 == 0:
            print(f"made {made} for {holder}")
        rpc_sync(holder, drop_kept)
        references = [remote("worker1", Thing, (number, 4096)) for number in range(100)]
        handovers = [rpc_async(holder, keep, references[at : at + 10]) for at in range(0, 100, 10)]
        for each in handovers:
            each.wait()


def owner_memory_when_empty():
    wait_until(lambda: not any(rpc_sync("worker1", reference_counts)))
    return rpc_sync("worker1", memory)


def await_memory_of(before):
    """Idle threads and the timers of answered calls go a moment after the objects."""

    def is_back():
        resident, blocks = owner_memory_when_empty()
        print(f"the owner's private bytes and blocks: {before}, then {resident, blocks}")
        return resident - before[0] < 1 << 20 and blocks - before[1] < 300

    wait_until(is_back)


def many(count):
    """Half go to a holder that drops them, and half to one that is killed with some in hand."""
    rankwire.init(threads=4)
    if RANK == 0:
        half = int(count) // 2
        for holder in ["worker2", "worker3"]:
            churn(half // 10, holder)
            rpc_sync(holder, drop_kept)
        before = owner_memory_when_empty()
        churn(half, "worker2")
        rpc_sync("worker2", drop_kept)
        await_memory_of(before)
        churn(half, "worker3")
        wait_until(lambda: rpc_sync("worker1", reference_counts)[0] == 100)
        kill("worker3")
        await_memory_of(before)
    regroup_after_checks()
    rankwire.shutdown()


if __name__ == "__main__":
    main()
