"""Every kind of item in a `State` is restored in place."""

import random

import numpy as np
import torch
from recovery_jobs import Event, Job, finished

import rankwire
import rankwire.torch
from rankwire.torch import _copies, _items


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def every_kind_of_value_is_restored():
    def program(worker):
        items = {
            "tensor": torch.zeros(2),
            "parameter": torch.nn.Parameter(torch.zeros(2)),
            "array": np.zeros(2),
            "generator": torch.Generator().manual_seed(worker.number),
            "python": random.Random(worker.number),
            "numpy": np.random.default_rng(worker.number),
            "table": {},
            "members": set(),
            "average": Average(),
        }
        worker.state = state = rankwire.torch.State(count=0, **items)
        optimizer = state.optimizer = torch.optim.Adam([items["parameter"]])

        @rankwire.torch.resilient("gloo")
        def train(state):
            while state.step < 6:
                items["tensor"] += torch.rand(2, generator=items["generator"])
                items["array"] += items["numpy"].random(2)
                items["table"][len(items["table"])] = items["python"].random()
                items["members"].add(len(items["members"]))
                items["average"].value += items["tensor"].sum()
                state.count += 1
                items["parameter"].grad = items["tensor"].clone()
                optimizer.step()
                worker.at("optimizer")
                state.commit()

        train(state)
        assert all(getattr(state, name) is item for name, item in items.items())
        lists = [items[each].tolist() for each in ("tensor", "parameter", "array")]
        average = items["average"].value.item()
        return {"values": [*lists, items["table"], items["members"], state.count, average]}

    events = [Event("optimizer", 1, 0), Event("optimizer", 0, 3)]
    assert finished(Job(events=events, program=program).run()) == Job(program=program).run()


def copy_of(state):
    return _copies.loads(_copies.dumps(_items.everything(state._contents.items)))


class WithExtraState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.extra = {"count": torch.rand(2)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def every_kind_of_buffer_is_restored():
    def make(seed, extra):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), *[WithExtraState()] * extra)
        model.append(model[0])
        buffers = [
            torch.nn.Parameter(torch.rand(2)),
            torch.rand(20000),
            torch.rand(2, 3).double().T,
        ]
        for dtype in (torch.bool, torch.complex64, torch.half, torch.bfloat16, torch.int8):
            whole = (torch.randn(4, 3) * 9).relu().to(dtype)
            buffers += [whole, whole.T, whole[:0], whole[1, 1], None]
        for at, each in enumerate(buffers):
            model[0].register_buffer(f"buffer{at}", each)
        model.register_buffer("cache", torch.rand(2), persistent=False)
        return model

    def described(model):
        entries = _items.map_leaves(model.state_dict(), lambda x, _: (x.dtype, x.tolist()))
        return dict(entries)

    for extra in (False, True):
        model, other = make(0, extra), make(1, extra)
        with torch.autocast("cpu"):
            values = copy_of(rankwire.torch.State(model=model))
        assert described(other) != described(model)
        rankwire.torch.State(model=other)._contents.restore(values)
        assert described(other) == described(model)


def parameters_in_containers_stay_those_of_the_optimizer():
    for contain in (lambda x: [x], lambda x: (x,), lambda x: {"layers": [{"weight": x}]}):
        for weight in (torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)):
            state = rankwire.torch.State(weights=contain(weight))
            values = copy_of(state)
            weight.detach().zero_()
            state._contents.restore(values)
            assert _items.leaves(state.weights)[0] is weight and weight.tolist() == [1, 1]


def restoring_a_value_overwrites_no_other():
    data = torch.arange(3.0)
    state = rankwire.torch.State(best=torch.tensor(5), last=torch.tensor(6), row=data[1])
    values = copy_of(state)
    state.best = state.last
    state._contents.commit = lambda: None  # As in a resilient function.
    state.row = data[2]
    state._contents.restore(values)
    assert (state.best, state.last, state.row, data.tolist()) == (5, 6, 1, [0, 1, 2])
    state.row = data[2]
    replacement = rankwire.torch.State(row=data[0])
    replacement._contents.restore(copy_of(state))
    assert (replacement.row, data.tolist()) == (2, [0, 1, 2])
