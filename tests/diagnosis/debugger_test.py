"""`breakpoint()` in a job, and `rankwire debug`."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.command import WAIT_LIMIT, binary, free_addresses, rankwire, succeed, wait_until

from tests.python.conftest import package_on_path  # noqa: F401

PROGRAM = [sys.executable, Path(__file__).with_name("debugged.py")]


@pytest.fixture
def shell(tmp_path):
    with Cluster(tmp_path, secret=True) as made:
        yield made


def announced(job, worker, count=1):
    """The arguments of the command that the worker has logged, once it has stopped that often."""

    def found():
        assert job.process.poll() is None, job.log
        lines = re.findall(rf"{worker} has stopped at .*; attach with: rankwire (.*)\n", job.log)
        return len(lines) >= count and shlex.split(lines[-1])

    return wait_until(found)


def attach(shell, command):
    """Starts the command, and returns it at its first prompt."""
    debug = shell.spawn([binary("cli/rankwire"), *command])
    assert debug.read_line().startswith("> ")
    return debug


def test_a_session_on_a_rank_without_input(launch, shell, transport):
    job = launch("-n", 2, "--", *PROGRAM, "step")
    command = announced(job, "worker1")
    assert "does not wait in breakpoint()" in rankwire(*command[:-1], 0).stderr

    typed = "p value\nprint('a\\nb\\x1b')\np print('x' * 50000)\nbt\ninteract\nvalue * 3\n1 / 0\n"
    done = rankwire(*command[:-1], input=typed)
    assert (done.returncode, done.stderr) == (0, "rankwire: detached: worker1 still waits\n")
    for expected in (")step()\n", "(Pdb) 20\n", "a\nb\x1b\n", "x" * 50000 + "\nNone\n", "<module>"):
        assert expected in done.stdout
    assert re.search(r">>> 60\n.*ZeroDivisionError", done.stdout, re.DOTALL)

    ours, theirs = pty.openpty()
    succeed(*command, input="print('\\x1b[2J')\n", stdout=theirs)
    assert b"\\x1b[2J" in wait_until(lambda: os.read(ours, 4096))
    os.close(ours)
    os.close(theirs)

    first, second = attach(shell, command), attach(shell, command)
    assert first.wait() == 1
    assert "has taken over" in first.log
    second.signal(signal.SIGINT)
    assert second.wait() == -signal.SIGINT

    output = succeed(*command, input="b double\nc\nvalue = 50\ncl 1\nr\nn\nl\nc\n")
    assert re.search(r"\)double\(\)\n.*--Return--.*\)step\(\)\n", output, re.DOTALL)
    assert job.wait() == 0
    assert "[1] value 100\n" in job.output
    assert "(Pdb)" not in job.output


def test_several_ranks_and_the_launchers_input(launch):
    job = launch("-n", 2, "--", *PROGRAM, "everywhere")
    # The program's own read takes the debugger's first command into Python's buffer.
    job.process.stdin.write(b"first\np value.upper()\n")
    job.process.stdin.flush()
    job.await_output("'RANK 0'")
    command = announced(job, "worker1")[:-1]
    wait_until(lambda: "name one of: worker0, worker1" in rankwire(*command).stderr)
    assert "'rank 0'" in succeed(*command, 0, input="p value\n")
    assert "'rank 1'" in succeed(*command, 1, input="p value\nc\n")
    job.process.stdin.write(b"continue\n")
    assert job.finish() == 0
    assert "after rank 0\n" in job.output


def test_a_handler_a_callback_and_threads_with_one_slot(launch):
    job = launch("-n", 2, "--", *PROGRAM, "threads")
    command = announced(job, "worker1")
    assert ") 7\n" in succeed(*command, input="p value\nb double\nc\n")
    # That breakpoint ended with its handler, so the next call has not stopped at it.
    job.await_output("again 8")
    assert ") 'callback'\n" in succeed(*announced(job, "worker1", 2), input="p value\ncl 1\nc\n")
    announced(job, "worker1", 4)
    output = succeed(*command, input="p value\nn\np value\nc\np value\nc\n")
    assert "".join(re.findall(r"\(Pdb (.)\) '\1'", output)) in {"aab", "bba"}
    assert job.wait() == 0


def test_the_job_waits(launch):
    flags = ("--elastic", "--stall-timeout", 1, "--evict-stalled")
    job = launch("-n", 2, *flags, "--", *PROGRAM, "waited_for")
    # The pause is longer than the stall timeout, and than those of rank 0's barrier, call and get.
    succeed(*announced(job, "worker1"), input="import time; time.sleep(3)\n")
    assert [each["state"] for each in job.workers()] == ["RUNNING", "RUNNING"]
    succeed(*announced(job, "worker1"), input="c\n")
    assert job.wait() == 0, job.log
    assert job.output.count("passed") == 2


@pytest.mark.slow
def test_a_timeout_that_has_started_again_evicts_nobody(launch):
    flags = ("--elastic", "--stall-timeout", 600)
    job = launch("-n", 2, *flags, "--", *PROGRAM, "waited_for_later")
    succeed(*announced(job, "worker1"), input="import time; time.sleep(5)\nc\n")
    assert job.wait() == 0, job.log
    assert "evicted" not in job.log
    assert job.output.count("passed") == 2


def test_other_hooks_a_fork_and_the_end_of_the_job():
    place = {"RANKWIRE_MASTER": free_addresses(1)[0], "RANKWIRE_RANK": "0"}
    done = subprocess.run(
        [*PROGRAM, "hooks"],
        env={**os.environ, **place, "RANKWIRE_WORLD_SIZE": "1"},
        input="p 6 * 7\nc\n",
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT,
        check=True,
    )
    assert re.fullmatch(r"chosen\n> .*\(Pdb\) 42\n\(Pdb\) own hook\n", done.stdout, re.DOTALL)
    assert "attach with" not in done.stderr


def test_a_script_alone():
    output = subprocess.check_output(
        [*PROGRAM, "once"], input=b"value = 6\nc\n", timeout=WAIT_LIMIT
    )
    assert output.endswith(b"(Pdb) value 6\n")


def audited(path, event):
    entries = map(json.loads, path.read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


def test_only_the_jobs_workers_attach(cluster, tmp_path):
    log = tmp_path / "audit"
    env = {"RANKWIRE_AUDIT_LOG": str(log)}
    worker = cluster.start().worker("vision", "train", program=[*PROGRAM, "once"], env=env)
    command = announced(worker, "worker0")
    for by in ("client vision", "observer vision", "admin", "worker speech", "worker vision other"):
        done = cluster.command("debug", "--job", "train", 0, by=by.split())
        assert (done.returncode, done.stdout) == (1, ""), by
        assert re.search("role|workers may call|no job|RANKWIRE_JOB", done.stderr), done.stderr
    wait_until(lambda: {"client", "observer"} == {each["role"] for each in audited(log, "refused")})
    assert not audited(log, "debug")
    succeed(*command, input="c\n")
    assert worker.wait() == 0
    (entry,) = audited(log, "debug")
    assert (entry["job"], entry["worker"], entry["role"]) == ("train", "worker0", "worker")
    assert entry["uri"] == "spiffe://rankwire/tenant/vision/job/train/worker"


def test_it_is_off_without_pickle(launch, tmp_path):
    log = tmp_path / "audit"
    env = ("env", "NO_PICKLE=1", f"RANKWIRE_AUDIT_LOG={log}")
    job = launch("-n", 1, "--", *env, *PROGRAM, "once")
    wait_until(lambda: "allow_pickle=False" in job.log)
    done = rankwire("debug", "--coordinator", job.coordinator, 0, input="value = 6\n")
    assert (done.returncode, done.stdout) == (1, "")
    assert "allow_pickle=False" in done.stderr
    job.process.stdin.write(b"c\n")
    assert job.finish() == 0
    assert "value 5\n" in job.output
    assert len(audited(log, "refused")) == 1
