"""Runs the checks that the arguments name, after the `rankwire` command. Reports each outcome."""

import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import recovery_jobs as jobs
import torch
import torch.distributed as dist
import torch_nccl_double as double
from recovery_jobs import Event, Job, Raised, Worker, assert_heals, assert_same, finished
from reporting import outcome, report
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwire
import rankwire.torch
from rankwire.torch import _commits, _copies, _gloo_waits, _history, _items, _loader
from rankwire.torch._copies import Owner, choose_peers
from rankwire.torch._history import Mode, Offer

STEPS = 12  # On two ranks.
PLACES = ["after record", "forward", "backward", "optimizer", "before meeting", "after meeting"]
ALONE = {"replace": False, "options": {"replacement_timeout": 0.3}}


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def everywhere(size=2, first=3):
    """The ranks take turns, and each kill waits for a later step than the last."""
    return [Event(place, at % size, first + at) for at, place in enumerate(PLACES)]


def together(place, step, *workers):
    """None of them dies before all are there."""

    def die():
        home = Worker.current.job.home
        (home / f"{place}-{step}-{Worker.current.number}").touch()
        wait_until(lambda: len(list(home.glob(f"{place}-{step}-*"))) == len(workers))
        jobs.die()

    return [Event(place, each, step, die) for each in workers]


# Losses


def a_plain_program_copies_no_weights_and_repeats_no_committed_step():
    assert [each["mode"] for each in jobs.undisturbed()] == ["IN_PLACE"] * 2
    results = assert_heals(Event("backward", 0, 4), Event("optimizer", 0, 7), mode="IN_PLACE")
    assert results[1]["starts"] == [0, 4, 8], results[1]["starts"]


def kills_everywhere_in_a_step():
    assert_heals(*everywhere(), mode="IN_PLACE")


def kills_while_the_mode_is_chosen():
    for place in ("forward", "optimizer", "after meeting"):
        assert_heals(*(Event(place, step % 2, step) for step in range(3)), mode="IN_PLACE")


def kills_after_the_last_commit():
    assert_heals(Event("committed", 1, STEPS))
    assert_heals(Event("end", 0))


def kills_on_three_and_four_ranks():
    assert_heals(*everywhere(3, first=2), size=3)
    assert_heals(Event("backward", 3, 2), Event("optimizer", 0, 4), size=4)


def two_kills_at_once():
    assert_heals(*together("forward", 3, 0, 1), *together("optimizer", 5, 1, 2), size=3)


def kills_of_a_replacement_during_the_recovery():
    places = ["before offer", "before weights", "after weights", "after own state", "after restore"]
    later = (Event(place, 1, after=at) for at, place in enumerate([*places, "start"]))
    assert_heals(Event("forward", 1, 4), *later)


def kills_of_a_survivor_during_the_recovery():
    places = ["before regroup", "after regroup", "after offer", "after publish", "after broadcast"]
    for place in [*places, "after own state", "after restore", "before unpublish"]:
        assert_heals(Event("forward", 1, 4), Event(place, 0, after=0), size=3)


def kills_at_random_moments():
    def soon(seconds):
        return lambda: threading.Timer(seconds, jobs.die).start()

    def await_kill():
        for each in threading.enumerate():
            if isinstance(each, threading.Timer):
                each.join()

    kinds = [("ddp", ""), ("ddp", "collective"), ("fsdp", "")]
    for seed in range(int(os.environ.get("RECOVERY_SEEDS", "6"))):
        rng, (kind, extra) = random.Random(seed), kinds[seed % 3]
        events = []
        for step in (0, 3, 6, 9):
            victim = rng.randrange(2)
            events.append(Event("forward", victim, step, soon(rng.uniform(0, 0.02))))
            # It must not run on into the next one's step.
            events.append(Event("forward", victim, step + 1, await_kill))
        folder = {"folder": f"random{seed}", "interval": 0} if seed % 2 else {}
        assert_heals(*events, kind=kind, extra=extra, **folder)


def a_frozen_worker_is_left_behind():
    def freeze():
        (Worker.current.job.home / "frozen").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    def end_it():
        os.kill(int((Worker.current.job.home / "frozen").read_text()), signal.SIGKILL)

    os.environ["RANKWIRE_HEARTBEAT_TIMEOUT"] = "3"
    try:
        assert_heals(Event("backward", 1, 4, freeze), Event("before regroup", 0, action=end_it))
    finally:
        del os.environ["RANKWIRE_HEARTBEAT_TIMEOUT"]


def the_source_of_the_weights_is_gone_before_the_fetch():
    def await_loss():
        wait_until(lambda: rankwire.worker("worker0").state == "LOST")

    late = Event("after broadcast", 1, action=await_loss), Event("after broadcast", 0)
    assert_heals(Event("forward", 1, 4), *late, size=3)


def a_collective_after_the_optimizers_step():
    assert_heals(Event("optimizer", 1, 1), *everywhere(), extra="collective", mode="COPIED")


def a_change_of_own_state_after_the_optimizers_step():
    assert_heals(Event("optimizer", 1, 2), *everywhere(), extra="total", mode="COPIED")


def two_optimizers():
    events = Event("optimizer", 1, 4), Event("backward", 0, 6)
    assert_heals(*events, extra="two optimizers", mode="IN_PLACE")
    assert_heals(*events, extra="two optimizers, collective", mode="COPIED")


def steps_that_the_scaler_skips_do_not_choose_the_mode():
    assert_heals(Event("optimizer", 1, 3), extra="overflow, collective", mode="COPIED")
    assert_heals(Event("optimizer", 1, 7), extra="overflow", mode="IN_PLACE")
    assert_heals(Event("optimizer", 1, 5), kind="separate", extra="overflow", mode="SHARDED")


def an_update_without_an_optimizer():
    events = Event("forward", 1, 1), Event("before meeting", 0, 2), Event("backward", 1, 5)
    assert_heals(*events, extra="by hand", mode="COPIED")


def a_loss_during_an_evaluation_leaves_the_model_training():
    assert_heals(Event("evaluation", 1, 4), extra="evaluation", mode="IN_PLACE")


def a_model_that_is_made_in_the_function():
    assert_heals(Event("forward", 1, 0), Event("optimizer", 0, 4), extra="inside", mode="IN_PLACE")


def a_sharded_model():
    assert_heals(Event("backward", 0, 4), kind="fsdp", mode="SHARDED")


def a_sharded_model_with_kills_everywhere():
    early = [Event("optimizer", step % 2, step) for step in range(3)]
    assert_heals(*early, *everywhere(), Event("end", 1), kind="fsdp", mode="SHARDED")
    assert_heals(Event("forward", 2, 3), Event("after own state", 2, after=0), size=3, kind="fsdp")


def weights_that_differ_between_the_ranks():
    first, second = assert_heals(*everywhere(), kind="separate", mode="SHARDED")
    assert first["model"]["0.weight"] != second["model"]["0.weight"]


def a_state_of_several_parts():
    """With AdamW it has 48 MiB, which travel as a snapshot, or as shards in several calls."""

    def program(worker):
        torch.manual_seed(0)
        model = torch.nn.Linear(2048, 2048)
        optimizer = torch.optim.AdamW(model.parameters())
        worker.state = rankwire.torch.State(model=model, optimizer=optimizer)

        @rankwire.torch.resilient("gloo")
        def train(state):
            forward = DistributedDataParallel(model) if worker.job.kind == "ddp" else model
            while state.step < 5:
                optimizer.zero_grad()
                forward(torch.rand(2048) - worker.number).square().mean().backward()
                optimizer.step()
                worker.at("optimizer")
                state.commit()

        train(worker.state)
        return {"digest": hashlib.sha256(model.weight.detach().numpy()).hexdigest()}

    for kind in ("ddp", "separate"):
        results = Job(events=[Event("optimizer", 0, 3)], kind=kind, program=program).run()
        assert finished(results) == Job(kind=kind, program=program).run()
        assert (results[0] == results[1]) == (kind == "ddp")


def a_named_group():
    assert_heals(Event("backward", 0, 3), Event("optimizer", 1, 6), group="trainer")


def random_transforms_in_the_loaders_processes():
    for more in ({}, {"persistent_workers": True}):
        loader = {"num_workers": 1, **more}
        results = Job(events=[Event("backward", 1, 3)], loader=loader).run()
        assert_same(results, finished(Job(loader=loader).run()))


# Fewer and more workers


def log_commits():
    """A lost worker's samples are in no survivor's state, so every worker writes its own down."""
    worker, record = Worker.current, _commits.Run._record

    def logged(*args):
        record(*args)
        with (worker.job.home / f"seen{worker.number}").open("a") as log:
            epoch, indices = worker.state.seen[-1]
            log.writelines(f"{epoch} {each}\n" for each in indices)

    _commits.Run._record = logged


def admit():
    worker = Worker.current
    (worker.job.home / "admit").touch()
    wait_until(lambda: worker.training._has_candidate(_commits.Members(*members_of(worker))))


def members_of(worker):
    return worker.training._group, worker.training._agent, ""


def resized(size, *events, **more):
    logs = [Event("start", each, action=log_commits) for each in range(size + ("newcomer" in more))]
    job = Job(size, [*events, *logs], **ALONE, **more)
    results = finished([each for each in job.run() if each != -signal.SIGKILL])
    seen = [line for log in job.home.glob("seen*") for line in log.read_text().splitlines()]
    expected = [f"{epoch} {each}" for epoch in range(jobs.EPOCHS) for each in range(jobs.SAMPLES)]
    assert sorted(seen) == sorted(expected)
    assert all(each["model"]["0.weight"] == results[0]["model"]["0.weight"] for each in results)
    return results


def the_job_shrinks_and_grows_and_sees_each_sample_once():
    results = resized(3, Event("backward", 1, 2), Event("forward", 0, 5, admit), newcomer=True)
    assert [(each["size"], each["starts"]) for each in results] == [
        *[(3, [0, 2, 6])] * 2,
        (3, [6]),
    ], results


def the_job_shrinks_to_one():
    (result,) = resized(3, Event("forward", 0, 1), Event("backward", 2, 5))
    assert (result["size"], result["starts"]) == (1, [0, 1, 5])


def a_named_group_shrinks_and_grows():
    events = Event("backward", 1, 2), Event("forward", 0, 5, admit)
    results = resized(3, *events, newcomer=True, group="trainer")
    assert [each["starts"] for each in results] == [[0, 2, 6], [0, 2, 6], [6]], results


def a_sharded_model_does_not_grow():
    results = Job(events=[Event("forward", 0, 0, admit)], kind="fsdp", newcomer=True).run()
    assert_same(results[:2], jobs.undisturbed(kind="fsdp"))
    assert "ended" in results[2].text, results[2]


def the_job_waits_for_min_workers():
    def admit_late(regroup=rankwire.Group.regroup):
        def second_wait(group, size, timeout=None):
            if timeout is None:
                (Worker.current.job.home / "admit").touch()
            return regroup(group, size, timeout)

        rankwire.Group.regroup = second_wait

    events = [*together("forward", 3, 1, 2), Event("start", 0, action=admit_late)]
    options = {"min_workers": 2, "replacement_timeout": 0.3}
    results = Job(3, events, replace=False, newcomer=True, options=options).run()
    assert [(x["size"], x["starts"]) for x in finished(results[::3])] == [(2, [0, 3]), (2, [3])]


# Errors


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


# Checkpoints


def terminate():
    """As a scheduler does, to the loader's processes too."""
    os.killpg(0, signal.SIGTERM)


def listed(folder):
    return sorted(each.name for each in Path(folder).iterdir())


def terminated(folder, size=2, step=4, **more):
    """Returns the job's one checkpoint."""
    events = [Event("forward", each, step, terminate) for each in range(size)]
    results = Job(size, events, folder=folder, **more).run()
    assert results == [-signal.SIGTERM] * size, results
    assert listed(folder) == [f"000001-step-{step + 1}"]
    return Path(folder, *listed(folder))


def a_restart_after_sigterm_ends_bit_for_bit():
    checkpoint = terminated("restart")
    half = checkpoint.with_name("000002-step-9")
    shutil.copytree(checkpoint, half, ignore=shutil.ignore_patterns(".metadata"))
    results = assert_heals(folder="restart")
    assert [each["starts"] for each in results] == [[5]] * 2


def sigterm_reaches_the_loaders_processes_too():
    loader = {"num_workers": 1, "prefetch_factor": 1}
    terminated("loaders", step=1, loader=loader)
    assert_same(Job(folder="loaders", loader=loader).run(), Job(loader=loader).run())


def sigterm_to_one_worker_writes_a_checkpoint_and_the_rest_go_on():
    results = Job(3, [Event("forward", 1, 2, terminate)], folder="one", **ALONE).run()
    assert results[1] == -signal.SIGTERM
    assert [(each["size"], each["starts"]) for each in finished(results[::2])] == [(2, [0, 3])] * 2
    assert listed("one") == ["000001-step-3"]


def await_write():
    Worker.current.training._writer.wait()


def the_last_two_background_checkpoints_are_kept_and_whole():
    waits = [Event("forward", 0, step, await_write) for step in (2, 4, 6)]
    Path("background/000001-step-99").mkdir(parents=True)
    assert_heals(*waits, Event("backward", 1, 7), folder="background", interval=0, mode="IN_PLACE")
    older, newer = listed("background")
    assert int(older[:6]) >= 4
    shutil.rmtree(Path("background", newer))
    results = assert_heals(folder="background")
    assert results[0]["starts"] == [int(older.rpartition("-")[2])]


def a_write_that_fails_does_not_end_the_training():
    def spoil():
        shutil.rmtree("spoiled")
        Path("spoiled").touch()

    assert_heals(Event("start", 0, action=spoil), folder="spoiled", interval=0)


def model_in(checkpoint):
    def program(_):
        model = jobs.make_model()
        torch.distributed.checkpoint.load({"model": model.state_dict()}, checkpoint_id=checkpoint)
        return jobs.values_of(model)

    return finished(Job(1, program=program).run())[0]


def a_checkpoint_serves_other_sizes_and_plain_programs():
    for kind in ("ddp", "fsdp"):
        saved = model_in(terminated(kind, kind=kind, step=5))
        assert saved == finished(Job(kind=kind, epochs=1).run())[0]["model"]
        assert_heals(Event("forward", 1, 6), kind=kind, folder=kind)
        for size in (1, 3):
            assert finished(Job(size, kind=kind, folder=kind, epochs=1).run())[0]["model"] == saved
        results = finished(Job(3, kind=kind, folder=kind).run())
        seen = [x for each in results for epoch, some in each["own"][0] if epoch for x in some]
        assert sorted(seen) == list(range(jobs.SAMPLES))


def a_checkpoint_of_differing_weights_needs_the_same_size():
    terminated("separate", kind="separate")
    assert_heals(kind="separate", folder="separate")
    for each in Job(3, kind="separate", folder="separate").run():
        assert "each of 2 ranks" in each.text, each


def a_rank_and_its_peer_are_lost():
    events = together("forward", 5, 0, 1)
    for each in Job(3, events, kind="separate").run():
        assert each.code == "DATA_LOSS" and "give State a folder" in each.text, each
    wait = Event("forward", 0, 3, await_write)
    assert_heals(wait, *events, size=3, kind="separate", folder="peer", interval=0)


# NCCL


def on_the_double(worker):
    """The double's groups meet in the current folder, under a count that replacements lack."""
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "0"  # So a collective's call confirms nothing.
    double.install()
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda: None, lambda _: None
    start = rankwire.torch._group.init_process_group

    def start_anew(*args, **keywords):
        folder = worker.job.home / f"generation{rankwire.generation()}"
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        double.backends.clear()
        double._stalled = False
        start(*args, **keywords)

    rankwire.torch._group.init_process_group = start_anew
    return Worker._run(worker)


def a_step_whose_nccl_collective_was_aborted_is_not_committed():
    """Rank 0's kernel lasts until the abort, and leaves NaN. Rank 1 dies, ready to commit."""

    def stall():
        double.stall()
        model, record = Worker.current.state.model, double._record_event

        def spoil_and_record():
            double._record_event = record
            model[0].weight.grad.fill_(torch.nan)
            Path("waiting").touch()
            return record()

        double._record_event = spoil_and_record

    def die_once_it_waits():
        threading.Thread(target=lambda: wait_until(Path("waiting").exists) or jobs.die()).start()

    for place, extra, mode in [("backward", "", "IN_PLACE"), ("optimizer", "collective", "COPIED")]:
        events = Event(place, 0, 4, stall), Event("start", 1, action=die_once_it_waits)
        more = {"backend": "double", "program": on_the_double}
        assert assert_heals(*events, extra=extra, mode=mode, **more)[0]["starts"] == [0, 4]


# Properties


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


os.environ["RANKWIRE_SECRET"] = os.urandom(32).hex()
coordinator = subprocess.Popen([sys.argv[1], "coordinator", "--listen", jobs.ADDRESS])
try:
    outcomes = {}
    for name in sys.argv[2:]:
        began = time.monotonic()
        outcomes[name] = outcome(globals()[name])
        print(f"{name}, {time.monotonic() - began:.1f} s: {outcomes[name]}", flush=True)
    report(0, outcomes)
finally:
    coordinator.kill()
