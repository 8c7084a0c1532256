"""What `rankwire run` gives its workers, and what it makes of their exits."""

import signal
import socket

import pytest
from support.command import await_addresses, rankwire, serving, succeed, wait_until, worker


def variables(*flags, env=None):
    """The environments of two workers."""
    ranks = [{}, {}]
    for line in succeed("run", "-n", 2, *flags, "env", env=env).splitlines():
        name, _, value = line[4:].partition("=")
        assert name not in ranks[int(line[1])]
        ranks[int(line[1])][name] = value
    return ranks


def test_workers_get_their_place_in_our_variables_and_torchruns():
    ranks = variables("--job", "train", env={"RANK": "7", "RANKWIRE_WORLD_SIZE": "9"})
    for rank, found in enumerate(ranks):
        for name in ("RANKWIRE_RANK", "RANKWIRE_LOCAL_RANK", "RANK", "LOCAL_RANK"):
            assert found[name] == str(rank)
        for name in ("RANKWIRE_WORLD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            assert found[name] == "2"
        assert found["RANKWIRE_JOB"] == "train"
        assert found["RANKWIRE_COORDINATOR"].startswith("127.0.0.1:")
        assert found["MASTER_ADDR"] == "127.0.0.1"
    assert ranks[0]["MASTER_PORT"] == ranks[1]["MASTER_PORT"]


@pytest.mark.parametrize(
    ("count", "given", "threads"), [(2, None, "1"), (2, "3", "3"), (1, None, "unset")]
)
def test_workers_that_share_a_host_get_one_compute_thread(monkeypatch, count, given, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    env = {"OMP_NUM_THREADS": given} if given else {}
    output = succeed("run", "-n", count, "sh", "-c", "echo ${OMP_NUM_THREADS-unset}", env=env)
    assert [line.split()[1] for line in output.splitlines()] == [threads] * count


def test_master_port_is_free_while_the_job_runs(launch):
    job = launch("-n", 1, "sh", "-c", "echo $MASTER_PORT; cat")
    (port,) = job.await_output(r"\[0\] (\d+)\n")
    socket.create_server(("127.0.0.1", int(port))).close()


def test_an_outer_launchers_variables_are_dropped_and_others_kept():
    outer = {
        "RANKWIRE_MASTER": "127.0.0.1:1",
        "PADDLE_MASTER_ENDPOINT": "127.0.0.1:1",
        "PADDLE_WORKER_ENDPOINT": "127.0.0.1:1",
        "PADDLE_TRAINER_ID": "5",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    found = variables(env={**outer, "SLURM_JOB_NAME": "a b", "GRPC_EXPERIMENTS": ""})[0]
    assert not outer.keys() & found.keys()
    assert (found["SLURM_JOB_NAME"], found["GRPC_EXPERIMENTS"]) == ("a b", "")
    assert "GRPC_EXPERIMENTS" not in variables()[0]


def test_workers_inherit_no_descriptor_and_no_blocked_signal():
    assert succeed("run", "-n", 2, "ls", "/proc/self/fd").count("\n") == 2 * 4
    assert succeed("run", "-n", 1, "grep", "SigBlk", "/proc/self/status").endswith(16 * "0" + "\n")


def test_only_rank_zero_reads_standard_input():
    assert succeed("run", "-n", 3, "cat", input="one\ntwo\n") == "[0] one\n[0] two\n"


def test_the_programs_own_flags_reach_it_without_a_separator():
    assert succeed("run", "-n1", "printf", "%s|", "-n", "--help", "a b") == "[0] -n|--help|a b|\n"


def test_a_job_that_succeeds_prints_only_its_address():
    for program in (["true"], worker("start", "shutdown")):
        done = rankwire("run", "-n", 3, "--", *program)
        assert done.returncode == 0
        (line,) = done.stderr.splitlines()
        assert line.startswith('rankwire: job "default": 3 workers, coordinator at 127.0.0.1:')


def test_two_launchers_on_one_host_keep_apart(launch):
    jobs = [launch("-n", 2, *serving()) for _ in range(2)]
    for job in jobs:
        addresses = await_addresses(job, 2)
        assert [f"{row['ip']}:{row['port']}" for row in job.workers()] == addresses
    assert jobs[0].coordinator != jobs[1].coordinator
    assert [job.finish() for job in jobs] == [0, 0]


def test_credential_flags_reach_the_workers_and_win_over_variables(tmp_path):
    succeed("certs", "init", tmp_path / "ca")
    issue = ["certs", "issue", "--ca", tmp_path / "ca", "--role", "worker", "--tenant", "vision"]
    succeed(*issue, "--job", "train", "--out", tmp_path / "certs")
    program = worker("start", "call 0 caller", "shutdown")

    flags = ["--certs", tmp_path / "certs"]
    output = succeed("run", "-n", 2, *flags, *program, env={"RANKWIRE_INSECURE": "1"})
    assert "[1] OK vision/train/worker/worker1\n" in output
    output = succeed("run", "-n", 2, "--insecure", *program, env={"RANKWIRE_CERTS": "absent"})
    assert "[1] OK default/default/worker/worker1\n" in output


def test_a_relative_certs_folder_is_found_by_a_worker_that_changes_directory(tmp_path):
    succeed("certs", "init", tmp_path / "ca")
    issue = ["certs", "issue", "--ca", tmp_path / "ca", "--role", "worker", "--tenant", "vision"]
    succeed(*issue, "--out", tmp_path / "certs")
    program = ["env", "--chdir=/", *worker("start", "call 0 caller", "shutdown")]
    output = succeed("run", "-n", 2, "--certs", "certs", *program, cwd=tmp_path)
    assert "[1] OK vision//worker/worker1\n" in output


def test_bad_settings_stop_the_job_before_it_starts():
    done = rankwire("run", "-n", 2, "--certs", "/absent", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "/absent" in done.stderr


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("no-such-program", "not found on PATH"),
        ("./absent", "No such file"),
        ("./plain", "make it executable"),
        ("crlf", "put ./ before"),
        ("./crlf", "line ends"),
    ],
)
def test_a_program_that_cannot_start_gives_one_error(tmp_path, program, cause):
    (tmp_path / "plain").write_text("echo hello\n")
    (tmp_path / "crlf").write_bytes(b"#!/bin/sh\r\necho hello\r\n")
    (tmp_path / "crlf").chmod(0o755)
    done = rankwire("run", "-n", 8, program, cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert done.returncode == 1
    _, line = done.stderr.splitlines()
    assert f'cannot start "{program}"' in line
    assert cause in line


def test_the_others_report_a_failure_and_its_status_is_the_launchers():
    done = rankwire("run", "-n", 3, *worker("start", "on 2 exit 3", "shutdown"))
    assert done.returncode == 3
    assert done.stderr.endswith("rankwire: rank 2 failed first: it exited with status 3\n")
    assert "[0] WORKER_LOST [2" in done.stdout
    assert "[1] WORKER_LOST [2" in done.stdout


def test_the_worker_that_was_lost_first_is_blamed_even_if_it_exits_last(launch):
    script = '"$@" </dev/null || exit; cat; exit 3'
    job = launch("-n", 2, "sh", "-c", script, "sh", *worker("start", "on 1 shutdown"))
    wait_until(lambda: "rank 1 exited with status 1" in job.log)
    assert job.finish() == 3
    assert job.log.endswith("rank 0 failed first: it exited with status 3\n")


def test_a_worker_that_dies_before_it_joins_fails_the_join():
    done = rankwire("run", "-n", 2, *worker("on 1 die", "start"))
    assert done.returncode == 128 + signal.SIGKILL
    assert "[0] WORKER_LOST [1]" in done.stdout
    assert "killed by signal 9" in done.stdout


def test_a_worker_that_ends_well_without_joining_leaves_nobody_waiting():
    done = rankwire("run", "-n", 2, *worker("on 0 exit 0", "start"))
    assert done.returncode == 1
    assert "[1] WORKER_LOST [0]" in done.stdout
    assert "exited with status 0" in done.stdout


def test_the_stall_flags_become_the_workers_variables():
    show = ["sh", "-c", "echo $RANKWIRE_STALL_TIMEOUT $RANKWIRE_EVICT_STALLED"]
    flags = ["--stall-timeout", 0.1, "--evict-stalled"]
    done = rankwire("run", "-n", 1, *flags, *show, env={"RANKWIRE_STALL_TIMEOUT": "9"})
    assert done.stdout == "[0] 0.1 1\n"
    for bad in ("0", "5m", "nan"):
        done = rankwire("run", "-n", 1, "--stall-timeout", bad, *show)
        assert (done.returncode, done.stdout) == (2, "")
        assert "--stall-timeout takes a positive number of seconds" in done.stderr
