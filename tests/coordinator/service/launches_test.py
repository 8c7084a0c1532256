"""Workers of different launches never meet, even under one job name."""

import os
import subprocess
import sys

import pytest
from support.cluster import Cluster, Worker, together
from support.command import WAIT_LIMIT, free_addresses, wait_until, worker
from support.etcd import Etcd, Standbys

JOINS = {"RANKWIRE_JOIN_RUNNING": "1"}


@pytest.fixture
def shared(tmp_path):
    with Cluster(tmp_path, secret=True) as cluster:
        yield cluster.start()


def srun(job_id, rank, tasks=2):
    step = {"JOB_ID": job_id, "STEP_ID": 0, "PROCID": rank, "STEP_NUM_TASKS": tasks}
    return {f"SLURM_{name}": str(value) for name, value in step.items()}


def two_launches(cluster):
    """Each job's rank 1 is late, so that the other's would fit. A job's "id" is its Slurm job."""
    jobs = [
        [cluster.worker("default", "train", rank, 2, env=srun(job_id, rank)) for rank in range(2)]
        for job_id in (1, 2)
    ]
    jobs[0][0].tell("start")
    jobs[1][1].tell("start")
    wait_until(lambda: len(listed(cluster)) == 2)
    jobs[0][1].do("start")
    jobs[1][0].do("start")
    jobs[0][0].result()
    jobs[1][1].result()
    for job_id, job in enumerate(jobs, 1):
        job[0].do(f"add id {job_id}")
        assert job[1].do("add id 0") == str(job_id)
    return jobs


def listed(cluster):
    return cluster.status("--list")["jobs"]


def launch_of(cluster, member):
    port = int(member.do("address").rpartition(":")[2])
    launches = [job["launch"] for job in listed(cluster)]
    (launch,) = [
        each
        for each in launches
        if port in [row["port"] for row in cluster.status("--launch", each)["workers"]]
    ]
    return launch


def test_the_command_asks_which_launch_is_meant_while_two_run(shared):
    first, second = two_launches(shared)
    launch = launch_of(shared, first[0])
    assert launch in shared.command("status", "--job", "train").stdout
    for words in (["remove"], ["call", "0", "echo", "hello"]):
        done = shared.command(*words, "--job", "train")
        assert done.returncode == 1
        assert "name the launch" in done.stderr
    call = ["call", "--job", "train", "0", "echo", "hello"]
    assert shared.command(*call, "--launch", launch).stdout == "hello"
    assert shared.command("remove", "--job", "train", "--launch", launch).returncode == 0
    assert first[0].ask("barrier").startswith("ABORTED")
    together(second, "barrier")
    assert shared.command(*call).stdout == "hello"


def test_a_launch_that_has_ended_hides_none_that_runs(shared):
    first, second = two_launches(shared)
    together(first, "shutdown")
    states = [row["state"] for row in shared.status("--job", "train")["workers"]]
    assert states == ["RUNNING"] * 2
    newcomer = shared.worker("default", "train", 2, 3, env=JOINS)
    newcomer.tell("start")
    together(second, "regroup 0 3")
    newcomer.result()
    assert newcomer.do("add id 0") == "2"


def test_a_newcomer_must_say_which_of_two_launches_it_joins(shared):
    first, _ = two_launches(shared)
    assert "set RANKWIRE_LAUNCH" in shared.worker("default", "train", 2, 3, env=JOINS).ask("start")
    env = {**JOINS, "RANKWIRE_LAUNCH": launch_of(shared, first[0])}
    newcomer = shared.worker("default", "train", 2, 3, env=env)
    newcomer.tell("start")
    together(first, "regroup 0 3")
    newcomer.result()
    assert newcomer.do("add id 0") == "1"


@pytest.mark.parametrize(
    "place",
    [{}, srun(1, 0, tasks=1), {**srun(1, 0, tasks=1), "MASTER_ADDR": "localhost"}],
    ids=["elsewhere", "in its allocation", "there with a master"],
)
def test_a_lost_worker_is_replaced_by_hand_but_not_by_another_launch(shared, place):
    first, second = two_launches(shared)
    together(second, "shutdown")
    first[1].kill()
    assert first[0].ask("barrier").startswith("WORKER_LOST")
    for stranger in (srun(3, 1), srun(4, 0, tasks=1), {"MASTER_PORT": "1"}):
        shared.worker("default", "train", 1, 2, env=stranger).tell("start")
    wait_until(lambda: [job["generation"] for job in listed(shared)].count(0) == 3)
    replacement = shared.worker("default", "train", 1, 2, env=place)
    replacement.tell("start")
    first[0].do("regroup 0 2")
    replacement.result()
    assert replacement.do("add id 0") == "1"


def test_a_worker_of_another_world_size_replaces_nobody(shared):
    job = [shared.worker("default", "train", rank, 2, env=srun(1, rank)) for rank in range(2)]
    together(job, "start")
    job[1].kill()
    assert job[0].ask("barrier").startswith("WORKER_LOST")
    fresh = [shared.worker("default", "train", rank, 3) for rank in range(3)]
    fresh[1].tell("start")
    wait_until(lambda: len(listed(shared)) == 2)
    together(fresh[::2], "start")
    assert fresh[1].result() == ""


@pytest.mark.parametrize("place", [srun(1, 0), {}], ids=["in Slurm", "outside"])
def test_a_join_that_times_out_says_how_to_make_one_job_of_two_launches(shared, place):
    lonely = shared.worker("default", "train", 0, 2, env=place)
    lonely.do("set join_timeout=1")
    assert "give all workers one RANKWIRE_LAUNCH" in lonely.ask("start")
    both = [
        shared.worker("default", "train", rank, 2, env={**srun(rank, 0), "RANKWIRE_LAUNCH": "both"})
        for rank in range(2)
    ]
    together(both, "start")


# As MPICH's hydra_pmi_proxy starts a rank: its arguments are mpiexec's address and the program.
PROXY = """
import os, socket, subprocess, sys
ours, theirs = socket.socketpair()
env = {**os.environ, "PMI_FD": str(theirs.fileno())}
subprocess.run(sys.argv[3:], env=env, pass_fds=[theirs.fileno()])
"""


def test_mpichs_launches_differ_by_the_address_of_mpiexec(shared):
    def start(port, rank):
        program = [sys.executable, "-c", PROXY, "--control-port", f"head:{port}", *worker()]
        env = {"PMI_RANK": str(rank), "PMI_SIZE": "2"}
        started = shared.worker("default", "train", rank, 2, env=env, program=program)
        started.tell("start")
        return started

    early = [start(1, 0), start(2, 1)]
    wait_until(lambda: [job["generation"] for job in listed(shared)] == [0, 0])
    assert [each.result() for each in (start(1, 1), start(2, 0), *early)] == [""] * 4


def test_launches_stay_apart_through_a_takeover(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    first, second = two_launches(cluster)
    launch = launch_of(cluster, second[0])
    standbys.kill_leader()
    assert [first[0].do("add id 0"), second[0].do("add id 0")] == ["1", "2"]
    assert launch_of(cluster, second[0]) == launch


def test_rank_zero_refuses_a_worker_of_another_launch(shared):
    (master,) = free_addresses(1)

    def start(job_id, rank):
        env = {"RANKWIRE_MASTER": master, "RANKWIRE_JOB": "train", **srun(job_id, rank)}
        started = shared.spawn(worker(), Worker, env=env)
        started.tell("start")
        return started

    host = start(1, 0)
    refusal = start(2, 1).read_line()
    assert refusal.startswith("ALREADY_EXISTS")
    assert "give each job its own port" in refusal
    assert [start(1, 1).result(), host.result()] == ["", ""]


def test_rankwire_run_refuses_a_worker_of_another_launch(launch):
    job = launch("-n", 2, "sh", "-c", "echo up $RANKWIRE_LAUNCH; exec sleep 300")
    assert len(set(job.await_output(r"up (\S+)\n", 2))) == 1
    env = {"RANKWIRE_COORDINATOR": job.coordinator, "RANKWIRE_JOB": "default", **srun(1, 0)}
    stranger = subprocess.run(
        worker("start"),
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT,
        check=False,
    )
    assert "is of the launch slurm-" in stranger.stdout
