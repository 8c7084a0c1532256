"""Training ends with the same weights, wherever its workers are killed."""

import hashlib
import os
import random
import signal
import threading
from pathlib import Path

import recovery_jobs as jobs
import torch
import torch_nccl_double as double
from recovery_jobs import (
    Event,
    Job,
    Worker,
    assert_heals,
    assert_same,
    finished,
    together,
    wait_until,
)
from torch.nn.parallel import DistributedDataParallel

import rankwire
import rankwire.torch

STEPS = 12  # On two ranks.
PLACES = ["after record", "forward", "backward", "optimizer", "before meeting", "after meeting"]


def everywhere(size=2, first=3):
    """The ranks take turns, and each kill waits for a later step than the last."""
    return [Event(place, at % size, first + at) for at, place in enumerate(PLACES)]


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
