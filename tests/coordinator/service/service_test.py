"""A standalone coordinator keeps tenants apart, and sees their jobs come and go."""

import resource
import signal

import grpc
import pytest
from support.cluster import Cluster, Worker, together
from support.command import WAIT_LIMIT, free_addresses, process_state, wait_until, worker
from support.standard_client import connect

REMOVED = 'an admin has removed job "train"'


def test_two_tenants_with_one_job_name_never_see_each_other(cluster):
    cluster.start()
    vision = cluster.job("vision", "train", 2)
    (speech,) = cluster.job("speech", "train")
    assert [each.do("add steps 5") for each in vision] == ["5", "10"]
    assert speech.do("keys") == "0"
    assert speech.do("add steps 1") == "1"
    assert speech.do("table") == f"worker0@{speech.do('address')}"
    assert speech.do("gather") == "worker0"
    assert together(vision, "gather") == ["worker0 worker1"] * 2

    assert cluster.jobs() == {"speech/train": {"RUNNING": 1}, "vision/train": {"RUNNING": 2}}
    observer = ("observer", "speech")
    assert cluster.jobs(by=observer) == {"speech/train": {"RUNNING": 1}}
    assert cluster.status("--job", "train", by=observer)["tenant"] == "speech"
    for flags in (["--list"], ["--job", "train"], ["--job", "absent"]):
        done = cluster.command("status", "--tenant", "vision", *flags, by=observer)
        assert (done.returncode, done.stdout) == (1, "")
        assert "no access to another tenant's job" in done.stderr


def finished(cluster):
    workers = cluster.job("vision", "train", 2)
    workers[0].do("add steps 5")
    together(workers, "shutdown")


def never_formed(cluster):
    alone = cluster.worker("vision", "train", 0, 2)
    alone.do("set join_timeout=0.3")
    assert alone.ask("start").startswith("DEADLINE_EXCEEDED")
    alone.do("destroy")


def abandoned(cluster):
    workers = cluster.job("vision", "train", 2)
    workers[0].do("add steps 5")
    for each in workers:
        each.kill()
    wait_until(lambda: cluster.jobs().get("vision/train", {"LOST": 2}) == {"LOST": 2})


@pytest.mark.parametrize("end", [finished, never_formed, abandoned])
def test_a_job_that_has_ended_is_collected(cluster, end):
    cluster.start(config="keep_ended = 0.05")
    cluster.job("speech", "train")
    end(cluster)
    wait_until(lambda: cluster.jobs() == {"speech/train": {"RUNNING": 1}})


@pytest.mark.parametrize("end", [finished, never_formed, abandoned])
def test_the_name_of_a_job_that_has_ended_is_free_at_once(cluster, end):
    cluster.start(config="keep_ended = 3600")
    end(cluster)
    (again,) = cluster.job("vision", "train")
    assert again.do("keys") == "0"
    assert again.do("states") == "RUNNING"


def test_the_secret_is_enough_for_a_coordinator_its_jobs_and_their_removal(tmp_path):
    with Cluster(tmp_path, secret=True) as cluster:
        cluster.start()
        cluster.job("default", "train")
        cluster.job("default", "serve")
        assert list(cluster.jobs()) == ["default/serve", "default/train"]
        assert cluster.command("call", "--job", "serve", 0, "whoami").stdout == "worker0"
        assert cluster.command("remove", "--job", "train").returncode == 0
        assert cluster.status()["job"] == "serve"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_coordinator_cleanly_and_calls_go_on(cluster, stop):
    cluster.start()
    first, second = cluster.job("vision", "train", 2)
    first.do("traffic 1")
    cluster.coordinator.signal(stop)
    assert cluster.coordinator.wait() == 0
    assert cluster.coordinator.log.splitlines()[1:] == [
        f"rankwire: coordinator at {cluster.address}"
    ]
    assert second.do("call 0 whoami") == "worker0"
    first.do("quiet")


def test_removal_cancels_a_jobs_waits_and_calls_and_no_other_jobs(cluster):
    cluster.start()
    first, second = cluster.job("vision", "train", 2)
    others = [*cluster.job("speech", "train"), *cluster.job("vision", "serve")]
    first.do("aside barrier")
    first.do("begin 1 hold")
    client = cluster.certs("client", "vision", "train")
    with connect(second.do("address"), "train.vision.rankwire", cluster.ca, client) as channel:
        invoke = channel.unary_unary("/paddle.distributed.RpcBaseService/InvokeRpc")
        stock = invoke.future(b"\x0a\x00", metadata=[("rankwire-function", "hold")])
        wait_until(lambda: second.do("holding") == "2")

        refusal = cluster.command(
            "remove", "--tenant", "vision", "--job", "train", by=("worker", "vision", "train")
        )
        assert "the worker role may not call" in refusal.stderr
        assert second.do("holding") == "2"
        assert cluster.command("remove", "--tenant", "vision", "--job", "train").returncode == 0
        assert stock.exception(WAIT_LIMIT).code() == grpc.StatusCode.ABORTED
        assert REMOVED in stock.details()
    for command in ("outcome", "result", "call 1 whoami", "add steps 1"):
        answer = first.ask(command)
        assert answer.startswith("ABORTED"), command
        assert REMOVED in answer
    wait_until(lambda: second.do("holding") == "0")

    assert list(cluster.jobs()) == ["speech/train", "vision/serve"]
    assert [each.do("add steps 1") for each in others] == ["1", "1"]
    again = cluster.command("remove", "--tenant", "vision", "--job", "train")
    assert again.returncode == 1
    assert 'has no job "train"' in again.stderr


def test_a_worker_that_was_stopped_meanwhile_hears_of_the_removal(cluster):
    cluster.start()
    (sleeper,) = cluster.job("vision", "train")
    sleeper.do("begin 0 hold")
    sleeper.signal(signal.SIGSTOP)
    wait_until(lambda: process_state(sleeper.process.pid) == "T")
    assert cluster.command("remove", "--tenant", "vision", "--job", "train").returncode == 0
    (successor,) = cluster.job("vision", "train")
    sleeper.signal(signal.SIGCONT)
    assert REMOVED in sleeper.ask("result")
    assert REMOVED in sleeper.ask("add steps 1")
    assert successor.do("keys") == "0"


def test_a_hangup_ends_no_job(cluster):
    (worker,) = cluster.start().job("vision", "train")
    cluster.coordinator.signal(signal.SIGHUP)
    wait_until(lambda: "ignoring SIGHUP" in cluster.coordinator.log)
    assert worker.do("add steps 1") == "1"


def test_the_coordinator_raises_its_descriptor_limit(cluster):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    cluster.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)))
    limits = resource.prlimit(cluster.coordinator.process.pid, resource.RLIMIT_NOFILE)
    assert limits == (hard, hard)


def test_a_job_with_more_workers_than_descriptors_is_told_so(cluster):
    def limit(soft, hard):
        return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    cluster.start(preexec_fn=limit(256, 256))
    words = "a job of 300 workers needs as many connections, and its coordinator can take 240"
    assert words in cluster.worker("vision", "train", 0, 300).ask("start")

    place = {"RANKWIRE_RANK": "0", "RANKWIRE_WORLD_SIZE": "300"}
    place["RANKWIRE_MASTER"] = free_addresses(1)[0]
    low = cluster.spawn(worker(), Worker, env=place, preexec_fn=limit(256, 256))
    assert f"{words}: raise its hard limit" in low.ask("start")
    raised = cluster.spawn(worker(), Worker, env=place, preexec_fn=limit(256, 1024))
    raised.do("set join_timeout=0.1")
    assert "missing rank" in raised.ask("start")
    assert resource.prlimit(raised.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
