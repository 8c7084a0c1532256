"""`rankwire run --elastic --coordinator`: any host can be lost, and come back."""

import os
import shlex
import signal
from pathlib import Path

import pytest
from support import standard_client
from support.cluster import Cluster
from support.command import rankwire, wait_until, worker

BOTH = "OK worker0.worker1"
GET_STATUS = "/rankwire.v1.Coordinator/GetStatus"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster", secret=True) as cluster:
        yield cluster.start()


@pytest.fixture
def host(launch, cluster):
    def start(rank, *args, nodes=2, workers=1):
        job = ["--elastic", "--coordinator", cluster.address, "--job", "train"]
        return launch("-n", workers, *job, "--nnodes", nodes, "--node-rank", rank, *args)

    return start


def scripted(*commands):
    """It prints its id and some variables. The commands end with its last one."""
    names = "$RANKWIRE_RESTART_COUNT ${RANKWIRE_JOIN_RUNNING-0} ${MASTER_ADDR-none}"
    return ["sh", "-c", f'echo pid $$ {names}; exec "$@" </dev/null', "sh", *worker(*commands)]


def by_count(*scripts):
    """A program that runs the script whose position is its restart count."""
    arms = "".join(f"{count}) {script};; " for count, script in enumerate(scripts))
    return ["sh", "-c", f"case $RANKWIRE_RESTART_COUNT in {arms}esac"]


def run(*commands):
    return shlex.join(worker(*commands)) + " </dev/null"


def pid(job):
    return int(job.await_output(r"pid (\d+)")[0])


def inner_process(job):
    return int(Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text())


HOLD = ("start", "gather", "call 0 hold")
RECOVER = ("fails barrier", "regroup 0 2", "gather")


def test_each_host_is_lost_in_turn_and_comes_back_and_the_name_then_serves_a_new_run(host):
    first = host(0, *scripted("start", "gather", "call 1 hold"))
    second = host(1, *scripted("start", "gather", *RECOVER, "call 0 hold"))
    second.await_output(BOTH)
    assert "0 0 none\n" in second.output
    first.process.kill()
    third = host(0, *scripted("start", "gather", *RECOVER, "shutdown"))
    third.await_output(BOTH)
    assert "1 1 none\n" in third.output
    second.process.terminate()
    assert second.wait() == 128 + signal.SIGTERM
    fourth = host(1, *scripted("start", "gather", "shutdown"))
    assert [third.wait(), fourth.wait()] == [0, 0], third.output + third.log

    for job in [host(rank, *scripted("start", "shutdown")) for rank in (0, 1)]:
        assert job.wait() == 0, job.output + job.log
        assert "0 0 none\n" in job.output


def test_a_host_replaces_its_workers_until_none_is_left_and_a_regroup_then_stops_waiting(host):
    after = ["fails barrier", "fails regroup 0 2", "regroup", "shutdown"]
    survivor = host(0, *scripted("start", *RECOVER, *after))
    failing = by_count("exit 3", f"exec {run('start', 'die')}", run("start", "gather", "exit 4"))
    other = host(1, "--max-restarts", 2, *failing)
    assert [other.wait(), survivor.wait()] == [4, 0], survivor.output + other.log
    assert 'the launcher will not replace "worker1"' in survivor.output
    assert other.log.endswith("rank 1 failed first on this node: it exited with status 4\n")


def test_a_frozen_worker_is_killed_and_a_spare_replaces_it(host):
    survivor = host(0, *scripted("start", *RECOVER, "shutdown"))
    spare = f"exec {run('start', 'gather', 'shutdown')}"
    first = f"echo pid $$; exec {run('start', 'address', 'call 0 hold')}"
    script = f'if [ -n "$RANKWIRE_SPARE" ]; then {spare}; else {first}; fi'
    other = host(1, "--spares", 1, "sh", "-c", script)
    other.await_output(r"OK \S+:\d+\n")
    os.kill(pid(other), signal.SIGSTOP)
    assert [other.wait(), survivor.wait()] == [0, 0], survivor.output + other.log
    assert "rank 1 is lost, but its process is still there; killing it" in other.log


def test_a_frozen_host_that_wakes_up_leaves_its_successor_alone(host):
    survivor = host(0, *worker("start", "gather", *RECOVER, "wait", "gather", "shutdown"))
    old = host(1, *scripted(*HOLD))
    old.await_output(BOTH)
    twin, larger = host(1, "echo", "started"), host(1, "echo", "started", nodes=3)
    assert (twin.wait(), larger.wait(), twin.output + larger.output) == (1, 1, "")
    assert "has --node-rank 1, and its workers are running" in twin.log
    assert "has 3 workers, and the running one of that name has 2" in larger.log
    frozen = [inner_process(old), pid(old)]
    for each in frozen:
        os.kill(each, signal.SIGSTOP)
    new = host(1, *scripted("start", "gather", "gather", "shutdown"))
    new.await_output(BOTH)
    os.kill(frozen[1], signal.SIGKILL)
    old.process.send_signal(signal.SIGCONT)
    assert old.wait() == 1
    assert old.log.endswith("another launcher with this --node-rank has taken its place\n")
    assert [survivor.finish(), new.wait()] == [0, 0], survivor.output + new.log
    assert old.output.count("pid") == new.output.count("pid") == 1


def test_a_failure_after_the_shutdown_or_the_jobs_end_is_not_replaced(host, cluster):
    late = host(0, *scripted("start", "shutdown", "on 1 exit 5"), nodes=1, workers=2)
    assert late.wait() == 5, late.output + late.log
    assert "0 0 127.0.0.1\n" in late.output
    last = host(0, *scripted("start", "exit 6"), nodes=1)
    assert last.wait() == 6
    assert "replacing" not in late.log + last.log


@pytest.mark.parametrize("fate", ["removed", "coordinator stops"])
def test_no_worker_is_replaced_once_the_job_is_gone(host, cluster, fate):
    waits = shlex.join(worker("start", "address", "wait", "exit 3"))
    first = f"[ $RANK = 0 ] && exec {waits}; {run('start', 'exit 1')}"
    job = host(0, *by_count(first, "exit 0"), nodes=1, workers=2)
    job.await_output(r"OK \S+:\d+\n")
    wait_until(lambda: "replacing" in job.log)  # So the launcher has seen the job running.
    if fate == "removed":
        assert cluster.command("remove", "--job", "train").returncode == 0
    else:
        cluster.coordinator.process.terminate()
        assert cluster.coordinator.wait() == 0
    assert job.finish() == 3, job.output + job.log
    assert job.log.count("replacing") == 1
    assert ("is not replaced: no coordinator answers" in job.log) == (fate != "removed")


def test_a_launcher_waits_for_its_coordinator_and_refuses_one_that_a_launcher_hosts(launch, master):
    flags = ["-n", 1, "--elastic", "--coordinator", master, "--job", "train", "echo", "started"]
    stopped, refused = launch(*flags), launch(*flags)
    wait_until(lambda: "waiting: no coordinator answers" in stopped.log)
    stopped.process.terminate()
    assert (stopped.wait(), stopped.output) == (128 + signal.SIGTERM, "")
    launch("-n", 1, "--master", master, "--job", "train", "cat")
    assert (refused.wait(), refused.output) == (1, "")
    assert "it is not standalone" in refused.log


def test_a_report_takes_a_worker_of_that_job_and_ranks_that_fit(tmp_path):
    node = {"launcher": 1, "workers": 1, "world_size": 2}
    cases = [
        ("worker", "train", {}, "OK"),
        ("observer", "train", {}, "PERMISSION_DENIED"),
        ("worker", "other", {}, "PERMISSION_DENIED"),
        ("worker", "train", {"first_rank": 2}, "INVALID_ARGUMENT"),
        ("worker", "train", {"first_rank": -1}, "INVALID_ARGUMENT"),
        ("worker", "train", {"workers": 0}, "INVALID_ARGUMENT"),
        ("worker", "train", {"exit": {"rank": 1}}, "INVALID_ARGUMENT"),
    ]
    with Cluster(tmp_path) as site:
        place = (standard_client.start(site).address, standard_client.COORDINATOR_NAME, site.ca)
        for role, job, change, expected in cases:
            request = {"job": "train", "launch": "run-elastic", "node": node | change}
            with standard_client.connect(*place, site.certs(role, "vision", job)) as channel:
                assert standard_client.outcome(channel, GET_STATUS, request)[0] == expected


def test_an_inherited_coordinator_is_still_overridden():
    env = {"RANKWIRE_COORDINATOR": "127.0.0.1:1"}
    done = rankwire("run", "-n", 1, "--elastic", *worker("start", "shutdown"), env=env)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--coordinator localhost:1 --job a", "needs --elastic"),
        ("--coordinator localhost:1 --elastic", "needs --job"),
        ("--coordinator localhost --elastic --job a", "port"),
        ("--coordinator localhost:1 --elastic --job a --master localhost:2", "not both"),
        ("--coordinator localhost:1 --elastic --job a --nnodes 2", "needs --node-rank"),
    ],
)
def test_flags_that_cannot_work_are_wrong_usage(flags, cause):
    done = rankwire("run", "-n", 1, *flags.split(), "true")
    assert done.returncode == 2
    assert cause in done.stderr
