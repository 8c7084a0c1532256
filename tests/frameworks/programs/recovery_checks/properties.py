"""Rules that hold for all inputs: of Gloo's operations, the loader, and the choice of a commit."""

import random

import torch.distributed as dist
from recovery_jobs import Job, finished

import rankwire
import rankwire.torch
from rankwire.torch import _gloo_waits, _history, _loader
from rankwire.torch._copies import Owner, choose_peers
from rankwire.torch._history import Mode, Offer


def healthy_gloo_operations_are_as_without_rankwire():
    def program(worker):
        import torch.testing._internal.distributed.fake_pg

        rankwire.torch.init_process_group("gloo")
        total = torch.ones(1)
        if worker.number == 1:
            rankwire.barrier()
        work = dist.all_reduce(total, async_op=True)
        if worker.number == 0:
            try:
                work.wait(0.01)
                raise AssertionError("it has not waited for the other rank")
            except RuntimeError:
                rankwire.barrier()
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        assert work.wait(30.0) and (total, doubled.wait()) == (2, 4)
        # Another backend's waits are left alone: NCCL aborts when one times out.
        for backend, ours in (("cpu:gloo,cuda:fake", True), ("cpu:fake,cuda:gloo", False)):
            work = dist.all_reduce(total, group=dist.new_group(backend=backend), async_op=True)
            assert (work in _gloo_waits._owners) == ours, backend
            work.wait()
        return {}

    finished(Job(program=program).run())


def steps_never_exceed_the_batch_size_or_leave_a_rank_one_sample():
    for size in range(1, 7):
        for batch in range(1, 7):
            for count in range(1, 90):
                left = count
                while left:
                    taken = _loader.step_size(left, size, batch)
                    assert 0 < taken <= min(left, size * batch)
                    assert batch == 1 or taken >= min(size, count)
                    assert batch < 4 or taken >= min(2 * size, count)
                    left -= taken


def batch_of(loader, place, rank, size):
    """Returns None at the end of the epoch."""
    dist.get_rank, dist.get_world_size = lambda: rank, lambda: size
    loader.load_state_dict(place)
    batch = next(iter(loader), None)
    return None if batch is None else batch.tolist()


def an_epoch_has_each_sample_once_whatever_the_resizes():
    def program(_):
        dist.is_initialized = lambda: True
        for seed in range(60):
            rng = random.Random(seed)
            count, batch, drop = rng.randint(1, 60), rng.randint(1, 5), rng.random() < 0.3
            loader = rankwire.torch.DataLoader(range(count), batch, True, drop_last=drop, seed=seed)
            place, size, seen = loader.state_dict(), rng.randint(1, 4), []
            while True:
                size = rng.randint(1, 4) if rng.random() < 0.3 else size
                batches = [batch_of(loader, place, rank, size) for rank in range(size)]
                if batches[0] is None:
                    break
                assert all(0 < len(each) <= batch for each in batches), seed
                assert not drop or {len(each) for each in batches} == {batch}, seed
                step = [each for one in batches for each in one]
                assert len(set(step)) == len(step) or count - len(seen) < size, seed
                seen += set(step)
                place = loader.state_dict()
            assert batches == [None] * size and loader.epoch == 1, seed
            assert len(set(seen)) == len(seen), seed
            assert count - len(seen) < (size * batch if drop else 1), seed
        return {}

    finished(Job(1, program=program).run())


def peers_are_on_other_hosts_and_evenly_loaded():
    for seed in range(300):
        rng = random.Random(seed)
        hosts = [rng.choice("abcd"[: rng.randint(1, 4)]) for _ in range(rng.randint(1, 12))]
        for rank, host in enumerate(hosts):
            peers = choose_peers(hosts, rank, 2)
            assert rank not in peers and len(set(peers)) == min(2, len(hosts) - 1), seed
            elsewhere = [hosts[each] != host for each in peers]
            assert sum(elsewhere) == min(2, len(hosts) - hosts.count(host)), seed
            assert elsewhere == sorted(elsewhere, reverse=True), seed
    for count in range(1, 5):
        for each in range(2, 5):
            hosts = [host for host in "abcd"[:count] for _ in range(each)]
            firsts = [choose_peers(hosts, rank, 1)[0] for rank in range(len(hosts))]
            assert sorted(firsts) == list(range(len(hosts))), hosts


def the_newest_commit_that_is_left_is_chosen():
    """Each rank has commit 1, and some have commit 2, whose copies may be on their way."""
    for seed in range(2000):
        rng = random.Random(seed)
        size, mode = rng.randint(2, 5), rng.choice([Mode.COPIED, Mode.SHARDED])
        sharded, ranks = mode is Mode.SHARDED, range(size)
        newest = [rng.randint(1, 2) for _ in ranks]
        copies = [{} for _ in ranks]
        for rank in ranks:
            for holder in [rank, *choose_peers(["a"] * size, rank, 1 if sharded else 2)]:
                arrived = not sharded or (newest[rank] == 2 and (holder == rank or seed % 3))
                for number in (1, 2) if arrived else (1,):
                    copies[holder][number, Owner(rank, f"w{rank}")] = 1
        lost = rng.sample(ranks, rng.randint(1, size - 1))
        alive, offers = [each for each in ranks if each not in lost], []
        for rank in ranks:
            if rank in alive:
                commits = dict.fromkeys(range(1, newest[rank] + 1), (size, mode))
                weights = None if sharded else newest[rank]
                offers.append(Offer(f"w{rank}", "", None, None, commits, weights, copies[rank]))
            elif seed % 2:
                offers.append(Offer(f"w{rank}", "", 0, None, {}, None, {}))
        left = {key for rank in alive for key in copies[rank]}
        possible = range(1, max(newest[rank] for rank in alive) + 1)
        if sharded:
            whole = [x for x in possible if sum(number == x for number, _ in left) == size]
            possible = whole if len(offers) == size else []
        choice = _history.choose(offers)
        assert (choice and choice.number) == max(possible, default=None), seed
        if choice:
            assert choice.number in offers[choice.root].commits, seed
            assert sharded or offers[choice.root].weights == choice.number, seed
            for offer, source in zip(offers, choice.own, strict=True):
                key = choice.number, Owner(int(offer.name[1]), offer.name)
                assert (source is not None) == (key in left), seed
                assert source is None or key in copies[int(source.holder[1])], seed
                assert source is None or source.owner == key[1], seed
                assert source is not None or len(lost) > 2, seed
