"""Checkpoints are whole, and training resumes from them."""

import os
import shutil
import signal
from pathlib import Path

import recovery_jobs as jobs
import torch
from recovery_jobs import ALONE, Event, Job, Worker, assert_heals, assert_same, finished, together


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
