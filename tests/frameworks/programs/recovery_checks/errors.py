"""An error that no loss has caused ends the training, and misuse is explained."""

import signal

import torch
import torch.distributed as dist
from recovery_jobs import ALONE, Event, Job, Raised, Worker, finished, wait_until
from reporting import outcome
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwire
import rankwire.torch


def raising(error):
    def action():
        raise error

    return action


def assert_ended_by(results, culprit, kind, text, runs=1):
    assert all(isinstance(each, Raised) for each in results), results
    assert (results[culprit].type, results[culprit].runs) == (kind, runs), results[culprit]
    assert results[culprit].text == text
    for each in results[:culprit] + results[culprit + 1 :]:
        assert each.code == "ABORTED" and each.runs <= runs, each
        assert each.text.startswith(f'worker "worker{culprit}" has raised '), each
        assert each.text.endswith(f"{kind}: {text}"), each


def an_error_of_one_rank_ends_all():
    results = Job(3, [Event("forward", 1, 3, raising(RuntimeError("mine")))]).run()
    assert_ended_by(results, 1, "RuntimeError", "mine")


def an_error_anywhere_ends_all():
    for place, step in [("start", 0), ("backward", 0), ("optimizer", 4), ("end", None)]:
        results = Job(3, [Event(place, 0, step, raising(ValueError("mine")))]).run()
        assert_ended_by(results, 0, "ValueError", "mine")


def an_error_of_every_rank_is_raised_on_each():
    events = [Event("committed", each, 3, raising(RuntimeError(each))) for each in range(2)]
    results = Job(events=events).run()
    assert [(x.type, x.text, x.runs) for x in results] == [("RuntimeError", x, 1) for x in "01"]


def an_error_during_a_loss_is_not_retried():
    def fail_once_the_other_regroups():
        wait_until((Worker.current.job.home / "event2").exists)
        raise RuntimeError("mine")

    for more in ({"options": {"replacement_timeout": 1}}, ALONE):
        events = [
            Event("committed", 0, 3, fail_once_the_other_regroups),
            Event("committed", 2, 3),
            Event("before regroup", 1, action=lambda: None),
        ]
        results = Job(3, events, **more).run()
        assert_ended_by(results[:2], 0, "RuntimeError", "mine")
        assert results[2] == -signal.SIGKILL or results[2].runs == 0, results[2]


def an_error_of_rankwire_that_no_loss_has_caused():
    results = Job(events=[Event("forward", 1, 3, lambda: rankwire.worker("nobody"))]).run()
    assert "nobody" in results[1].text
    assert_ended_by(results, 1, results[1].type, results[1].text)


def a_function_can_be_called_again_after_an_error():
    def program(_):
        state = rankwire.torch.State(model=torch.nn.Linear(1, 1))

        @rankwire.torch.resilient("gloo")
        def train(state, fails):
            if fails and dist.get_rank() == 1:
                raise KeyError
            dist.barrier()
            state.commit()

        assert "KeyError" in outcome(lambda: train(state, True))
        train(state, False)
        return {"step": state.step}

    assert finished(Job(program=program).run()) == [{"step": 1}] * 2


def refusal(call):
    return outcome(call).strip().splitlines()[-1]


def misuse_gets_an_error_with_the_remedy():
    def program(_):
        def train(state, function=lambda: None):
            function()
            state.commit()

        train = rankwire.torch.resilient("gloo")(train)
        new, model = rankwire.torch.State, torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        plain = torch.utils.data.DataLoader([1])
        assert "use rankwire.torch.DataLoader" in refusal(lambda: new(loader=plain))
        assert "a name of its own" in refusal(lambda: new(models=[model]))
        assert "takes one rankwire.torch.State" in refusal(lambda: train(model))
        assert 'resilient("gloo")' in refusal(lambda: rankwire.torch.resilient(train))
        assert "add their module" in refusal(lambda: train(new(optimizer=optimizer)))
        kept = []
        train(new(model=model), lambda: kept.append(DistributedDataParallel(model)))
        stale = refusal(lambda: train(new(model=model), lambda: kept[0](torch.ones(2))))
        assert "make it anew each time" in stale, stale
        in_place = refusal(lambda: train(new(model=model), lambda: fully_shard(model)))
        assert "assign it to state.model there" in in_place, in_place
        assert "assign it to state.model there" in refusal(lambda: train(new(model=model)))
        warnings, other = [], torch.nn.Linear(2, 2)
        rankwire._native.warn, adam = warnings.append, torch.optim.Adam(other.parameters())

        def step():
            other(torch.ones(2)).sum().backward()
            adam.step()

        train(new(model=other, adam=adam), step)
        assert not warnings
        train(new(model=other), step)
        assert "Adam is no item of the State" in warnings.pop()
        dist.destroy_process_group()
        rankwire.torch.init_process_group("gloo")
        outside = new(model=DistributedDataParallel(torch.nn.Linear(2, 2)))
        assert "leave out init_process_group" in refusal(lambda: train(outside))
        return {}

    finished(Job(1, program=program).run())
