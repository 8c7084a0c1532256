"""`rankwire evict` declares a worker lost, for the callers that may."""

import json
import re
import shlex

import pytest
from support.cluster import Worker, together
from support.command import free_addresses, process_state, rankwire, wait_until, worker
from support.etcd import Etcd, Standbys

EVICTED = "it was evicted on a request from 127.0.0.1"


def hung_rank_one(survivor, replacement=()):
    """Rank 1 joins and then never enters the barrier in which rank 0 waits."""
    hung = shlex.join(worker("start", "address", "get never"))
    script = f"""case $RANK$RANKWIRE_RESTART_COUNT in
        10) echo pid $$; exec {hung};;
        11) exec {shlex.join(worker(*replacement))};;
        *) exec {shlex.join(worker("start", *survivor))};;
    esac </dev/null"""
    return ["sh", "-c", script]


def evict_rank_one(job, worker_name):
    (pid,) = job.await_output(r"pid (\d+)\n")
    job.await_output(r"\[1\] OK \S+:\d+\n")
    done = rankwire("evict", "--coordinator", job.coordinator, worker_name)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr == 'rankwire: evicted "worker1" (rank 1)\n'
    return int(pid)


def test_an_elastic_launcher_kills_and_replaces_the_worker(launch):
    rest = ("gather", "shutdown")
    program = hung_rank_one(("fails barrier", "regroup 60 2", *rest), ("start", *rest))
    job = launch("-n", 2, "--elastic", *program)
    pid = evict_rank_one(job, "worker1")
    assert job.wait() == 0, job.output + job.log
    assert not process_state(pid)
    assert re.search(rf"\[0\] OK WORKER_LOST \[1\] .*{EVICTED}", job.output)
    assert job.output.count("OK worker0 worker1") == 2
    assert re.search(r"rank 1 .*; replacing it \(1 of 3\)", job.log)


def test_without_elastic_the_job_fails_and_blames_the_evicted(launch):
    job = launch("-n", 2, *hung_rank_one(("barrier",)))
    pid = evict_rank_one(job, "1")
    assert job.wait() != 0
    assert not process_state(pid)
    assert "[0] WORKER_LOST [1]" in job.output
    assert "rank 1 failed first" in job.log


def test_only_the_jobs_workers_and_an_admin_may_evict_and_each_eviction_is_audited(cluster):
    audit = cluster.folder / "audit"
    cluster.start("--audit-log", audit)
    first, _, _ = cluster.job("vision", "train", 3)
    cluster.job("speech", "train")
    ours = "--tenant vision --job train"
    for by, line, reason in [
        ("observer vision", "1", "of the role worker or admin"),
        ("client vision train", "1", "of the role worker or admin"),
        ("worker speech", f"{ours} 1", "refused us"),
        ("worker speech", "1", 'no worker with the name or rank "1"'),
        ("worker vision other", f"{ours} 1", "drop --job"),
        ("worker vision other", "1", "there is no job"),
        ("admin", "--job train 0", "several jobs match: name the tenant"),
        ("admin", f"{ours} 3", 'no worker with the name or rank "3"'),
        ("admin", f"{ours} a\033b", "control character"),
    ]:
        done = cluster.command("evict", *line.split(), by=by.split())
        assert done.returncode == 1
        assert reason in done.stderr, (by, line)
    assert cluster.jobs() == {"vision/train": {"RUNNING": 3}, "speech/train": {"RUNNING": 1}}

    first.tell("barrier")
    assert cluster.command("evict", *ours.split(), "2").returncode == 0
    assert re.match(rf"WORKER_LOST \[2\] .*{EVICTED}", first.read_line())
    assert cluster.command("evict", "worker1", by=("worker", "vision")).returncode == 0
    assert "is LOST already" in cluster.command("evict", *ours.split(), "2").stderr

    def evictions():
        lines = map(json.loads, audit.read_text().split("\n")[:-1])
        keys = ("tenant", "job", "worker", "role", "origin", "uri")
        return [tuple(map(each.get, keys)) for each in lines if each["event"] == "evicted"]

    wait_until(lambda: len(evictions()) >= 2)
    assert evictions() == [
        ("vision", "train", "worker2", "admin", "127.0.0.1", "spiffe://rankwire/admin"),
        (
            "vision",
            "train",
            "worker1",
            "worker",
            "127.0.0.1",
            "spiffe://rankwire/tenant/vision/worker",
        ),
    ]


def test_an_eviction_that_was_confirmed_outlasts_its_coordinator(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    *survivors, _ = cluster.job("vision", "train", 3)
    assert cluster.command("evict", "2").returncode == 0
    standbys.leader(besides=standbys.kill_leader())
    assert "evicted" in cluster.status()["workers"][2]["cause"]
    assert together(survivors, "regroup") == ["2", "2"]


def test_a_rank_zero_that_hosts_the_coordinator_is_not_evicted(cluster):
    (master,) = free_addresses(1)
    host = cluster.spawn(worker(), Worker)
    host.do(f"set master={master} rank=0 world_size=1")
    host.do("start")
    done = rankwire("evict", "--coordinator", master, 0)
    assert done.returncode == 1
    assert "rank 0 hosts the coordinator" in done.stderr
    assert host.do("states") == "RUNNING"


@pytest.mark.parametrize("words", [(), ("",), ("0", "1")])
def test_it_takes_one_worker(words):
    done = rankwire("evict", *words)
    assert done.returncode == 2
    assert "give one WORKER" in done.stderr
