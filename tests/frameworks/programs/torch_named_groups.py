"""Runs the scenario that the argument names in named groups, forked after one import of PyTorch."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import unittest
import weakref

import torch
import torch.distributed as dist
from reporting import outcome, report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankwire
import rankwire.torch

WAIT_LIMIT = 60
raises = unittest.TestCase().assertRaisesRegex


def total(group=None):
    """Each worker sets the bit of its rank in the whole job."""
    bits = torch.tensor(1 << rankwire.me().rank)
    dist.all_reduce(bits, group=group)
    return int(bits)


def losses(replacement):
    """Ranks 0 and 2 are group a, and 1 and 3 are group b, which loses the last."""
    group, store = rankwire.group(), rankwire.store()
    if not replacement:
        with raises(rankwire.Error, 'not in the group "other"'):
            rankwire.torch.init_process_group("gloo", group="other")
        of_job = rankwire.torch.Store()
        rankwire.torch.init_process_group("gloo", group=group)
        subgroup = dist.new_group()
        assert (dist.get_rank(), dist.get_world_size()) == (rankwire.me().rank // 2, 2)
        own = {"a": 0b0101, "b": 0b1010}[group.name]
        assert total() == total(subgroup) == own
        assert rankwire.torch.Store(group=group).add("count", 1) <= 2
        rankwire.barrier()
        if rankwire.me().name == "b1":
            os.kill(os.getpid(), signal.SIGKILL)
        if group.name == "a":
            # a0 is in a collective from before the loss until b has been through its abort.
            if group.rank == 1:
                store.get("b has gone on")
            assert total() == total(subgroup) == own
            with raises(rankwire.WorkerLost, "b1"):
                of_job.get("never set")
            return [group.generation(), dist.get_rank(), total()]
        with raises(RuntimeError, ""):
            total(subgroup)
        with raises(rankwire.WorkerLost, "b1.*the group's regroup"):
            rankwire.torch.Store(group=group).get("never set")
        group.regroup(min_workers=2)
    rankwire.torch.init_process_group("gloo", group=group)
    assert not rankwire.torch.Store(group=group).check(["count"])
    result = [group.generation(), dist.get_rank(), total(dist.new_group())]
    store.set("b has gone on", "")
    return result


class Model(nn.Module):
    """Over four ranks, 7 rows are shared unevenly, and 1 or 5 leave some with none."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(7, 6)
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        self.odd, self.single = nn.Linear(6, 5), nn.Linear(6, 1)
        self.large = nn.Linear(512, 301)
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mean", torch.rand(3))
        self.register_buffer("steps", torch.tensor(seed))


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for key, tensor in expected.items():
        assert type(found[key]) is torch.Tensor, key
        torch.testing.assert_close(found[key], tensor, rtol=0, atol=0, msg=key)


def read_model(expected):
    with torch.inference_mode():
        _, fetched = rankwire.fetch("model")
    assert_equal(fetched, expected)
    assert fetched["head.weight"].data_ptr() == fetched["embedding.weight"].data_ptr()
    assert not any(each.is_inference() for each in fetched.values())
    Model(2).load_state_dict(fetched)
    model = Model(3)
    rankwire.fetch("model", into=model.state_dict())
    assert_equal(model.state_dict(), expected)

    model = Model(3)
    wrong = {**model.state_dict(), "large.bias": torch.zeros(300)}
    with raises(ValueError, r"into\['large.bias'\] has the shape \(300,\), not \(301,\)"):
        rankwire.fetch("model", into=wrong)
    with raises(ValueError, "dtype torch.float64"):
        rankwire.fetch("model", into=Model(3).double().state_dict())
    assert_equal(model.state_dict(), Model(3).state_dict())


def read_tensors(expected):
    assert_equal(rankwire.fetch("model")[1], expected)
    into = {key: torch.full_like(each, -1) for key, each in expected.items()}
    assert_equal(rankwire.fetch("model", into=into)[1], expected)


def on_reader(function, *args):
    if rankwire.group().rank == 0:
        rankwire.rpc_sync("reader0", function, args)


def check_published(state, read):
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    rankwire.publish("model", state, group=rankwire.group())
    on_reader(read, whole)


def square():
    return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def line():
    return dist.init_device_mesh("cpu", (4,))


def fsdp():
    model = fully_shard(Model(1), mesh=line())
    assert model.odd.weight.to_local().shape[0] == [2, 2, 1, 0][dist.get_rank()]
    check_published(model.state_dict(), read_model)


def hsdp():
    check_published(fully_shard(Model(1), mesh=square()).state_dict(), read_model)


def fsdp_over_tensor_parallel():
    mesh, model = square(), Model(1)
    parallelize_module(model, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    check_published(fully_shard(model, mesh=mesh["outer"]).state_dict(), read_model)


def placements():
    mesh, choices = square(), [Replicate(), Shard(0), Shard(1)]
    state = {
        f"{shape} {outer} {inner}": distribute_tensor(
            torch.arange(shape[0] * shape[1]).reshape(shape),
            mesh,
            [outer, inner],
            src_data_rank=None,
        )
        for shape in [(5, 3), (1, 1), (0, 2)]
        for outer in choices
        for inner in choices
    }
    state["scalar"] = distribute_tensor(torch.tensor(2.5), mesh, [Replicate()] * 2)
    # Each half has a mesh of its own, and the lowest ranks' tensor is taken.
    own = torch.full((2,), mesh.get_coordinate()[0])
    state["halves"] = DTensor.from_local(own, mesh["inner"], [Shard(0)])
    check_published(state, read_tensors)


def read_nested():
    _, value = rankwire.fetch("model")
    assert value["state"][0]["moments"][1].tolist() == [0, 1, 2, 3]
    assert value["groups"] == [{"rate": 0.5}]
    assert rankwire.fetch("bare")[1].tolist() == [0, 1, 2, 3]


def nested():
    tensor = distribute_tensor(torch.arange(4), line(), [Shard(0)])
    value = {"state": {0: {"moments": (None, tensor)}}, "groups": [{"rate": 0.5}]}
    rankwire.publish("model", value, group="trainer")
    rankwire.publish("bare", tensor, group="trainer")
    on_reader(read_nested)


def errors():
    mesh, rank = line(), dist.get_rank()
    tensor = distribute_tensor(torch.arange(8.0), mesh, [Shard(0)])
    other = distribute_tensor(torch.arange(12.0), mesh, [Shard(0)])
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    with raises(rankwire.SerializationError, "yet to be reduced"):
        rankwire.publish("model", {"w": partial if rank == 2 else tensor}, group="trainer")
    for pattern, value in {
        r"\['w'\] do not make a whole": {"w": tensor} if rank else {},
        r"disagree on the shape.*\['w'\]": {"w": other if rank else tensor},
        r"disagree.*type of value\['w'\]": {"w": tensor if rank else torch.ones(8)},
        r"disagree on the dtype.*\['w'\]": {"w": tensor if rank else tensor.double()},
    }.items():
        rankwire.publish("model", value, group="trainer")
        with raises(rankwire.SerializationError, pattern):
            rankwire.fetch("model")
    rankwire.publish("model", {"w": tensor}, group="trainer")
    with raises(ValueError, "is a DTensor"):
        rankwire.fetch("model", into={"w": tensor})


def stores():
    """PyTorch's C++ may hold the job's store, however often the group regroups."""
    dist.destroy_process_group()
    of_job = weakref.ref(rankwire.torch.Store())
    for _ in range(3):
        rankwire.torch.Store(group="trainer")
        rankwire.group().regroup()
    assert of_job() is not None


def shards(_):
    if rankwire.me().group == "reader":
        return {}
    rankwire.torch.init_process_group("gloo", group="trainer")
    outcomes = {}
    for check in (fsdp, hsdp, fsdp_over_tensor_parallel, placements, nested, errors, stores):
        outcomes[check.__name__] = outcome(check)
        rankwire.group().barrier(name="between checks")
    return outcomes


def work(rank, replacement=False):
    faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True)
    torch.set_num_threads(1)
    place = {"rank": rank, "world_size": len(groups), "master": "127.0.0.1:7000"}
    rankwire.init(**place, group=groups[rank])
    report(rank, scenario(replacement))
    rankwire.shutdown()


def fork(*args):
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    process.start()
    return process


scenario = globals()[sys.argv[1]]
groups = ["a", "b"] * 2 if scenario is losses else ["reader"] + ["trainer"] * 4
workers = [fork(rank) for rank in range(len(groups))]
if scenario is losses:
    workers[3].join()
    workers[3] = fork(3, True)
for each in workers:
    each.join()
sys.exit(any(each.exitcode for each in workers))
