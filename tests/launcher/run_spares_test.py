"""`rankwire run --spares` keeps processes ready, and one of them replaces a worker that fails."""

import os
import re
import shlex
import signal

from support.command import process_state, rankwire, wait_until, worker

FAIL_ON_CUE = "until [ -e fail ]; do sleep 0.01; done; exit 7"


def run(*commands):
    return f"exec {shlex.join(worker(*commands))} </dev/null"


def program(spare, rank_0, rank_1=FAIL_ON_CUE):
    arms = f"0) {rank_0};; 1) {rank_1};; unassigned-spare) {spare};;"
    return ["sh", "-c", f"echo pid $$; case $RANK in {arms} esac"]


def test_a_spare_replaces_a_worker_and_the_next_spare_ends_with_the_job(launch, tmp_path):
    survivor = shlex.join(worker("start", "fails barrier", "regroup 0 2", "gather", "wait"))
    scripts = program(
        spare=run("start", "gather", "shutdown"),
        rank_0=f"exec {survivor} shutdown",
        rank_1=f"({FAIL_ON_CUE}) | {shlex.join(worker('start', 'wait', 'die'))}",
    )
    job = launch("-n", 2, "--elastic", "--spares", 1, *scripts, cwd=tmp_path)
    job.await_output(r"\[spare\] pid")
    (tmp_path / "fail").touch()
    assert sorted(job.await_output(r"\[(\w+)\] OK worker0.worker1", 2)) == ["0", "1"]
    unused = job.await_output(r"\[spare\] pid (\d+)", 2)[1]
    assert job.finish() == 0, job.output + job.log
    assert job.output.count("[1] pid") == 1
    assert not process_state(unused)
    assert "spare" not in job.log


def test_a_spare_that_fails_is_reported_and_the_worker_is_replaced_without_it(launch, tmp_path):
    first = f"[ $RANKWIRE_RESTART_COUNT = 1 ] || {{ {FAIL_ON_CUE}; }}"
    scripts = program("exit 5", "exit 0", first)
    job = launch("-n", 2, "--elastic", "--spares", 2, *scripts, cwd=tmp_path)
    said = r"an unused spare exited with status 5; the job goes on, and another starts in (\d+) s"
    wait_until(lambda: re.findall(said, job.log)[:2] == ["3", "6"])
    (tmp_path / "fail").touch()
    assert job.wait() == 0, job.log
    assert job.output.count("[1] pid") == 2


def test_a_spare_is_suspended_with_the_job_and_gets_no_signal_that_is_for_the_workers(launch):
    idle = "while :; do sleep 0.05; done"
    scripts = program(idle, f"trap 'echo got' USR1; trap 'exit 0' TERM; echo up; {idle}")
    job = launch("-n", 1, "--elastic", "--spares", 1, *scripts)
    (spare,) = job.await_output(r"\[spare\] pid (\d+)")
    job.await_output("up")
    os.kill(job.process.pid, signal.SIGTSTP)
    wait_until(lambda: process_state(spare) in "TD" and process_state(job.process.pid) == "T")
    os.kill(job.process.pid, signal.SIGCONT)
    wait_until(lambda: process_state(spare) != "T")
    os.kill(job.process.pid, signal.SIGUSR1)
    job.await_output("got")
    job.process.terminate()
    assert job.wait() == 0
    assert "spare" not in job.log
    assert not process_state(spare)


def test_spares_need_elastic():
    done = rankwire("run", "-n", 1, "--spares", 1, "true")
    assert done.returncode == 2
    assert "--spares needs --elastic" in done.stderr


def test_a_spare_that_cannot_reach_its_launcher_says_so():
    script = f"export RANKWIRE_SPARE=/nowhere; {run('start')}"
    done = rankwire("run", "-n", 1, "sh", "-c", script)
    assert "cannot get a rank from its launcher (/nowhere: No such" in done.stdout + done.stderr
