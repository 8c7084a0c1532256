"""Training goes on with fewer and more workers."""

import signal

import recovery_jobs as jobs
from recovery_jobs import ALONE, Event, Job, Worker, assert_same, finished, together, wait_until

import rankwire
import rankwire.torch
from rankwire.torch import _commits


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
