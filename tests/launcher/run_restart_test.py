"""`rankwire run` restarts a job that fails, or with --elastic replaces only the worker."""

import json
import os
import re
import shlex
import signal

import pytest
from support.command import process_state, rankwire, succeed, wait_until, worker


def run(*commands):
    """A shell command that becomes the scripted worker."""
    return f"exec {shlex.join(worker(*commands))} </dev/null"


def cases(**scripts):
    """A program that runs the script named `r<rank>_<restart count>`, or else `other`."""
    other = scripts.pop("other")
    arms = "".join(f"{name}) {script};; " for name, script in scripts.items())
    return ["sh", "-c", f"case r${{RANK}}_$RANKWIRE_RESTART_COUNT in {arms}*) {other};; esac"]


# It waits in a barrier until it hears of the loss.
SURVIVE = ("start", "fails barrier")


def freeze(job):
    """Stops the one worker that printed its id, once it has joined."""
    (pid,) = job.await_output(r"pid (\d+)\n")
    job.await_output(r"\[0\] OK \S+:\d+\n")
    os.kill(int(pid), signal.SIGSTOP)
    return int(pid)


def idle_rank_zero():
    return "echo pid $$; exec " + shlex.join(worker("start", "address", "wait"))


def test_each_restart_has_the_same_coordinator_a_new_count_and_a_new_port():
    names = "RANKWIRE_RESTART_COUNT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS"
    echo = "echo $" + " $".join([*names.split(), "RANKWIRE_COORDINATOR", "MASTER_PORT"])
    script = f"{echo} ${{RANKWIRE_JOIN_RUNNING-no}}; [ $RANKWIRE_RESTART_COUNT = 2 ]"
    flags = ["-n", 1, "--max-restarts", 5]
    done = rankwire("run", *flags, "sh", "-c", script, env={"RANKWIRE_JOIN_RUNNING": "1"})
    assert done.returncode == 0
    rows = [line.split()[1:] for line in done.stdout.splitlines()]
    ours, torchs, most, coordinators, ports, joining = zip(*rows, strict=True)
    assert ours == torchs == ("0", "1", "2")
    assert (set(most), set(joining), len(set(coordinators))) == ({"5"}, {"no"}, 1)
    assert ports[0] != ports[1] != ports[2]
    assert (
        "rank 0 failed first: it exited with status 1; restarting the job (2 of 5)" in done.stderr
    )


def test_when_the_restarts_are_used_up_the_last_failure_is_the_outcome():
    script = "exit $((RANKWIRE_RESTART_COUNT + 3))"
    done = rankwire("run", "-n", 1, "--max-restarts", 2, "sh", "-c", script)
    assert done.returncode == 5
    assert done.stderr.endswith("rank 0 failed first: it exited with status 5\n")


def test_a_restarted_job_forms_again_with_an_empty_store():
    first = run("start", "add visits 1", "barrier", "on 1 die", "shutdown")
    second = run("start", "keys", "barrier", "shutdown")
    program = cases(r0_0=first, r1_0=first, other=second)
    done = rankwire("run", "-n", 2, "--max-restarts", 1, *program)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 1 failed first: it was killed by signal 9" in done.stderr
    assert done.stdout.count("] OK 0\n") == 2


def test_no_process_of_the_failed_job_sees_the_restart(tmp_path):
    program = cases(
        r0_0="until [ -s pid ]; do sleep 0.01; done; exit 1",
        r1_0="sleep 300 & echo $! > pid; wait",
        other="! kill -0 $(cat pid) 2>/dev/null",
    )
    done = rankwire("run", "-n", 2, "--max-restarts", 1, *program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "restarting" in done.stderr


@pytest.mark.parametrize("flag", ["--max-restarts=3", "--elastic"])
def test_nothing_starts_again_after_the_users_signal(launch, flag):
    job = launch("-n", 2, flag, "sh", "-c", "echo up; exec sleep 300")
    job.await_output("up", 2)
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM
    assert job.output.count("up") == 2
    assert not re.search("restarting|replacing", job.log)


def test_a_frozen_worker_is_killed_and_blamed_though_the_rest_end_well(launch, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    job = launch("-n", 2, *cases(r0_0=idle_rank_zero(), other=run(*SURVIVE, "regroup", "shutdown")))
    pid = freeze(job)
    assert job.wait() == 128 + signal.SIGKILL
    assert "rank 0 failed first: it was lost while it still ran, and then was killed" in job.log
    assert not process_state(pid)


def test_a_jobs_only_worker_that_freezes_is_lost_and_killed(launch, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "1")
    program = cases(r0_0=idle_rank_zero(), other=run("start", "shutdown"))
    job = launch("-n", 1, "--elastic", "--max-restarts", 1, *program)
    pid = freeze(job)
    wait_until(lambda: not process_state(pid))
    assert "rank 0 is lost, but its process is still there; killing it" in job.log


def test_elastic_replaces_only_the_worker_that_failed_and_ends_its_children(tmp_path):
    program = cases(
        r1_0="sleep 300 & echo $! > pid; exit 7",
        r1_1="echo joining $RANKWIRE_RANK $RANKWIRE_JOIN_RUNNING; touch replaced",
        other="echo once ${RANKWIRE_JOIN_RUNNING-}; until [ -e replaced ]; do sleep 0.01; done; "
        "while kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done",
    )
    done = rankwire("run", "-n", 2, "--elastic", *program, cwd=tmp_path)
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == ["[0] once", "[1] joining 1 1"]
    assert "rank 1 exited with status 7; replacing it (1 of 3)" in done.stderr


def test_a_worker_that_dies_before_it_joins_is_replaced_in_the_first_generation():
    program = cases(r1_0="exit 1", other=run("start", "gather", "shutdown"))
    done = rankwire("run", "-n", 2, "--elastic", *program)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall("OK worker0.worker1", done.stdout)) == 2


def test_a_join_that_no_replacement_can_complete_fails_at_once():
    program = cases(r0_0=run("start"), other="exit 4")
    done = rankwire("run", "-n", 2, "--elastic", "--max-restarts", 1, *program)
    assert done.returncode == 4
    assert "[0] WORKER_LOST [1]" in done.stdout


def test_a_frozen_worker_is_replaced_and_the_job_completes_with_it(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    os.mkfifo(tmp_path / "commands")
    survivor = f"exec {shlex.join(worker(*SURVIVE))} <> commands"
    program = cases(r0_0=idle_rank_zero(), r0_1=run("start", "gather", "shutdown"), other=survivor)
    job = launch("-n", 2, "--elastic", *program, cwd=tmp_path)
    pid = freeze(job)
    status = ["status", "--json", "--coordinator", job.coordinator]
    wait_until(lambda: json.loads(succeed(*status))["candidates"])
    assert not process_state(pid)
    (tmp_path / "commands").write_text("regroup\ngather\nshutdown\nexit 0\n")
    assert job.wait() == 0, job.output + job.log
    assert len(re.findall("OK worker0.worker1", job.output)) == 2


@pytest.mark.parametrize(("status", "said"), [(0, "the rest go on"), (6, "rank 2 failed first")])
def test_without_a_replacement_the_survivors_go_on_and_decide_the_status(
    launch, tmp_path, status, said
):
    # The survivors can hear of the death, and finish, before the launcher has reaped the worker.
    cue = f"until [ -e heard ]; do sleep 0.01; done; echo shutdown; echo on 2 exit {status}"
    survivor = f"({cue}) | {shlex.join(worker(*SURVIVE, 'regroup'))}"
    program = cases(r0_0=run("start", "die"), other=survivor)
    job = launch("-n", 3, "--elastic", "--max-restarts", 0, *program, cwd=tmp_path)
    wait_until(lambda: "the rest go on" in job.log)
    (tmp_path / "heard").touch()
    assert job.wait() == status, job.output + job.log
    assert said in job.log


@pytest.mark.parametrize(
    "late", ["exec sleep 300", "until [ -e over ]; do sleep 0.01; done; {start}"]
)
def test_a_replacement_that_the_job_never_lets_in_is_no_failure(tmp_path, late):
    # The job must outlast the start of the replacement, or the launcher rightly starts none.
    cue = "until [ -e replaced ]; do sleep 0.01; done; echo shutdown"
    survivor = f"({cue}) | {shlex.join(worker(*SURVIVE, 'regroup'))} && touch over"
    replacement = "touch replaced; " + late.format(start=run("start"))
    program = cases(r0_0=survivor, r1_0=run("start", "die"), other=replacement)
    done = rankwire("run", "-n", 2, "--elastic", *program, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("replacing") == 1


def test_an_elastic_job_that_nobody_completes_fails_with_its_first_failure():
    program = cases(
        r0_0=run("start", "barrier"), r1_0=f"({run('start', 'exit 3')})", other="exec sleep 300"
    )
    done = rankwire("run", "-n", 2, "--elastic", *program)
    assert done.returncode == 3
    assert done.stderr.endswith("rank 1 failed first: it exited with status 3\n")


@pytest.mark.parametrize(("end", "restarts"), [("die", 0), ("exit 0", 3)])
def test_a_regroup_does_not_wait_for_a_worker_that_will_not_be_replaced(end, restarts):
    survivor = run(*SURVIVE, "fails regroup 0 2", "regroup", "shutdown")
    program = cases(r0_0=survivor, other=run("start", end))
    flags = ["-n", 2, "--elastic", "--max-restarts", restarts]
    done = rankwire("run", *flags, *program, env={"RANKWIRE_HEARTBEAT_TIMEOUT": "2"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "timed out regrouping: min_workers is 2, and the job can have 1" in done.stdout
    assert 'the launcher will not replace "worker1"' in done.stdout


def test_a_second_join_does_not_wait_for_a_worker_that_exited_after_the_first(tmp_path):
    first = ("start", "shutdown")
    again = f"({run(*first)}); while kill -0 $(cat pid); do sleep 0.01; done; {run('start')}"
    program = cases(r0_0=again, other=f"echo $$ > pid; {run(*first)}")
    done = rankwire("run", "-n", 2, *program, cwd=tmp_path)
    assert done.returncode == 1
    assert "[0] WORKER_LOST [1]" in done.stdout


def test_a_replacement_whose_start_fails_because_the_job_ends_is_no_failure(launch, tmp_path):
    os.mkfifo(tmp_path / "commands")
    survivor = f"exec {shlex.join(worker(*SURVIVE))} <> commands"
    program = cases(r0_0=survivor, r1_0=run("start", "die"), other=run("start"))
    job = launch("-n", 2, "--elastic", *program, cwd=tmp_path)
    status = ["status", "--json", "--coordinator", job.coordinator]
    wait_until(lambda: json.loads(succeed(*status))["candidates"])
    (tmp_path / "commands").write_text("leave\nexit 0\n")
    assert job.wait() == 0, job.output + job.log
    assert "the job ended before it let this worker in" in job.output


def test_an_elastic_job_whose_last_worker_crashes_fails_though_another_had_left():
    program = cases(r0_0=run(*SURVIVE, "exit 3"), other=run("start", "leave"))
    done = rankwire("run", "-n", 2, "--elastic", *program)
    assert done.returncode == 3, done.stdout + done.stderr
    assert done.stderr.endswith("rank 0 failed first: it exited with status 3\n")
