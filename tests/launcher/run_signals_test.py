"""`rankwire run` passes signals on, and leaves no process behind however it ends."""

import os
import signal
import time

import pytest
from support.command import await_addresses, process_state, serving, wait_until

# Prints the ids of the worker, of its child, and of a daemon: an orphan in a session of its own.
FAMILY = """
echo pid $$
sleep 300 & echo pid $!
(setsid sh -c 'echo pid $$; exec sleep 300' &)
"""


def pids(job, count):
    return [int(pid) for pid in job.await_output(r"pid (\d+)\n", count)]


def alive(ids):
    return [pid for pid in ids if process_state(pid)]


def children(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as listing:
        return [int(child) for child in listing.read().split()]


def with_default_signals():
    """The tests may themselves run in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


def trapping(launch, traps, **options):
    script = f"{traps}; echo pid $$; while :; do sleep 0.05; done"
    job = launch("-n", 2, "sh", "-c", script, **{"preexec_fn": with_default_signals, **options})
    return job, pids(job, 2)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_reaches_every_worker_which_chooses_its_status(launch, name):
    job, _ = trapping(launch, f"trap 'echo got it; exit 5' {name}")
    job.process.send_signal(signal.Signals[f"SIG{name}"])
    assert job.wait() == 5
    assert job.output.count("got it") == 2


def test_a_user_signal_is_passed_on_and_an_ignored_one_stays_ignored(launch):
    job, _ = trapping(
        launch,
        "trap 'echo saving' USR1; trap 'exit 0' TERM",
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    job.process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    job.await_output("saving", 2)
    job.process.terminate()
    assert job.wait() == 0


def test_a_second_interrupt_kills_at_once(launch):
    job, workers = trapping(launch, "trap 'echo not yet' INT")
    job.process.send_signal(signal.SIGINT)
    job.await_output("not yet", 2)
    job.process.send_signal(signal.SIGINT)
    # Without it they would have had 30 s.
    assert job.process.wait(20) == 137
    assert not alive(workers)


def test_after_a_failure_the_rest_get_sigterm_and_then_sigkill(launch):
    stubborn = "trap 'echo got TERM' TERM; echo pid $$; while :; do sleep 0.05; done"
    job = launch("-n", 2, "sh", "-c", f"if [ $RANK = 0 ]; then cat; exit 4; fi; {stubborn}")
    workers = pids(job, 1)
    assert job.finish() == 4
    assert "[1] got TERM" in job.output
    assert job.log.index("rank 0 exited") < job.log.index("SIGTERM") < job.log.index("SIGKILL")
    assert not alive(workers)


def test_what_workers_leave_running_ends_with_the_job(launch):
    job = launch("-n", 2, "sh", "-c", FAMILY + "cat")
    family = pids(job, 6)
    assert job.finish() == 0
    assert not alive(family)


@pytest.mark.parametrize("victim", ["process", "group", "inner process", "suspended process"])
def test_sigkill_leaves_no_process_behind(launch, victim):
    options = {"start_new_session": True, "preexec_fn": with_default_signals}
    job = launch("-n", 2, "sh", "-c", FAMILY + "wait", **options)
    family = pids(job, 6)
    (inner,) = children(job.process.pid)
    assert len(alive(family)) == 6
    if victim == "suspended process":
        job.process.send_signal(signal.SIGTSTP)
        wait_until(lambda: process_state(job.process.pid) == "T")
    target = {"group": -job.process.pid, "inner process": inner}.get(victim, job.process.pid)
    os.kill(target, signal.SIGKILL)
    assert job.wait() in (-signal.SIGKILL, 128 + signal.SIGKILL)
    wait_until(lambda: not alive([*family, inner]))


def test_a_suspended_job_wakes_up_whole(launch, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "1.5")
    job = launch("-n", 2, *serving(), preexec_fn=with_default_signals)
    await_addresses(job, 2)
    (inner,) = children(job.process.pid)
    everyone = [job.process.pid, inner, *children(inner)]
    job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: [process_state(pid) for pid in everyone] == ["T"] * 4)
    time.sleep(2)  # Outlasting the heartbeat timeout is the situation under test.
    job.process.send_signal(signal.SIGCONT)
    wait_until(lambda: all((row["heartbeat_age"] or 0) < 1 for row in job.workers()))
    assert job.finish() == 0, job.output
