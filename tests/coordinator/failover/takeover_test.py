"""A standby takes over from a leader that dies, and nothing is lost or done twice."""

import json
import signal

from support.cluster import together
from support.command import succeed, wait_until
from support.etcd import Etcd, Standbys

RUNNING = {"vision/train": {"RUNNING": 3}}


def test_the_leader_is_killed_while_workers_join(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    workers = [cluster.worker("vision", "train", rank, 3) for rank in range(3)]
    for each in workers[:2]:
        each.tell("start")
    wait_until(lambda: cluster.jobs() == {"vision/train": {"UNINITED": 1, "RUNNING": 2}})
    standbys.kill_leader()
    workers[2].tell("start")
    assert [each.result() for each in workers] == [""] * 3
    assert together(workers, "gather") == ["worker0 worker1 worker2"] * 3
    assert cluster.jobs() == RUNNING
    together(workers, "shutdown")


def test_barriers_adds_and_calls_go_on_through_two_kills_and_the_totals_are_exact(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    # A takeover lasts longer than this timeout.
    adders = cluster.job("vision", "train", 3, "set heartbeat_timeout=2")
    meeters = cluster.job("speech", "train", 3)
    for rank, each in enumerate(adders):
        each.do(f"traffic {(rank + 1) % 3}")
        each.do("aside count-until total end")
    for each in meeters:
        each.do("aside barriers 300")

    for _ in range(2):
        before = int(adders[0].do("add total 0"))
        wait_until(lambda before=before: int(adders[0].do("add total 0")) > before + 20)
        killed = standbys.kill_leader()
        standbys.leader()
        standbys.start(killed)

    adders[0].do("put end 0")
    assert sum(map(int, together(adders, "outcome"))) == int(adders[0].do("add total 0"))
    together(meeters, "outcome")
    assert meeters[0].do("add arrivals 0") == "900"
    together(adders, "quiet")
    assert cluster.jobs() == {**RUNNING, "speech/train": {"RUNNING": 3}}
    assert adders[0].do("states") == "RUNNING RUNNING RUNNING"


def test_a_leader_that_was_paused_past_its_lease_does_no_harm(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    workers = cluster.job("vision", "train", 3)
    for each in workers:
        each.do("aside count-until total end")
    wait_until(lambda: int(workers[0].do("add total 0")) > 20)
    paused = standbys.leader()
    standbys.each[paused].signal(signal.SIGSTOP)
    # This request waits in the old leader's socket, and is sent to the new one too.
    assert workers[0].do("add once 1") == "1"
    workers[0].do("put end 0")
    total = sum(map(int, together(workers, "outcome")))
    successor = standbys.leader(besides=paused)
    revision = standbys.etcd.revision()

    standbys.each[paused].signal(signal.SIGCONT)
    wait_until(lambda: standbys.role(paused).endswith(f"{standbys.addresses[successor]} leads"))
    assert standbys.etcd.revision() == revision
    standbys.each[successor].process.terminate()
    assert standbys.each[successor].wait() == 0
    assert standbys.leader() == paused
    assert [workers[0].do(f"add {key} 0") for key in ("total", "once")] == [str(total), "1"]
    assert cluster.jobs() == RUNNING


def test_a_leader_that_has_lost_its_key_acknowledges_nothing_more(cluster):
    """Its lease still runs, so only the condition on each write can stop it."""
    standbys = Standbys(cluster, Etcd(cluster), count=1)
    (worker,) = cluster.job("vision", "train")
    standbys.each[0].signal(signal.SIGSTOP)
    standbys.etcd.ctl("del", "/rankwire/leader")
    standbys.etcd.ctl("put", "/rankwire/leader", "another")
    standbys.each[0].signal(signal.SIGCONT)
    revision = standbys.etcd.revision()
    worker.do("aside add total 1")
    wait_until(lambda: standbys.role(0) == "standing by, as another leads")
    assert (worker.do("busy"), standbys.etcd.revision()) == ("yes", revision)
    standbys.etcd.ctl("del", "/rankwire/leader")
    assert worker.do("outcome") == "1"


def test_everything_survives_a_restart_of_all_coordinators_and_of_etcd(cluster):
    etcd = Etcd(cluster)
    standbys = Standbys(cluster, etcd)
    *workers, victim = cluster.job("vision", "train", 4)
    removed = cluster.job("vision", "old", 1)[0]
    victim.kill()
    assert together(workers, "regroup") == ["2"] * 3
    first, second, third = workers
    # The large value is past etcd's limit on a request, and takes the second stream.
    for command in ("put small 5", "put large 5000000", "put gone 7", "delete gone"):
        first.do(command)
    for command in ("push queue 1", "push queue 2", "push queue 3", "pop queue"):
        first.do(command)
    second.do("aside gather")
    second.do("aside pop empty")
    third.do("aside get later")
    wait_until(lambda: third.do("keys") == "2")
    removed.signal(signal.SIGSTOP)
    assert cluster.command("remove", "--tenant", "vision", "--job", "old").returncode == 0

    for each in (*standbys.each, etcd.members[0]):
        each.kill()
    etcd.start(0)
    standbys.start(1)

    commands = ("keys", "get small", "get large", "pop queue", "pop queue")
    assert [first.do(each) for each in commands] == ["2", "5", "5000000", "2", "3"]
    first.do("put later 100000")
    first.do("push empty 9")
    assert [third.do("outcome"), second.do("outcome")] == ["100000", "9"]
    names = "worker0 worker1 worker2"
    assert [*together([first, third], "gather"), second.do("outcome")] == [names] * 3
    assert cluster.jobs() == RUNNING
    assert cluster.status("--tenant", "vision", "--job", "train")["generation"] == 2
    removed.signal(signal.SIGCONT)
    assert "an admin has removed" in removed.ask("barrier")


def test_a_worker_that_dies_with_the_leader_is_lost_and_can_be_replaced(cluster):
    log = cluster.folder / "audit"
    standbys = Standbys(cluster, Etcd(cluster), "--audit-log", log)
    *survivors, victim = cluster.job("vision", "train", 3, "set heartbeat_timeout=2")

    def certificates(event):
        lines = map(json.loads, log.read_text().split("\n")[:-1])
        return {(each["uri"], each["serial"]) for each in lines if each["event"] == event}

    joined_with = wait_until(lambda: certificates("joined"))
    standbys.kill_leader()
    victim.kill()
    for each in survivors:
        assert each.ask("barrier").startswith("WORKER_LOST [2]")
    assert wait_until(lambda: certificates("lost")) == joined_with
    replacement = cluster.worker("vision", "train", 2, 3)
    replacement.tell("start")
    wait_until(lambda: cluster.status("--tenant", "vision", "--job", "train")["candidates"])
    assert together(survivors, "regroup") == ["2"] * 2
    replacement.result()
    assert cluster.jobs() == RUNNING


def test_an_idle_leader_whose_key_is_deleted_lets_its_workers_go(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    (worker,) = cluster.job("vision", "train")
    deposed = standbys.leader()
    standbys.etcd.ctl("del", "/rankwire/leader")
    standbys.leader(besides=deposed)
    wait_until(lambda: standbys.role(deposed) != "leading")
    assert worker.do("add total 1") == "1"


def test_coordinators_of_another_prefix_or_authority_are_passed_over(cluster, tmp_path):
    standbys = Standbys(cluster, Etcd(cluster), count=3)
    for each in standbys.each:
        each.process.terminate()
        each.wait()
    succeed("certs", "init", tmp_path / "other")
    stranger = tmp_path / "stranger"
    succeed(
        "certs", "issue", "--ca", tmp_path / "other", "--role", "coordinator", "--out", stranger
    )
    standbys.start(0, "--certs", stranger, "--etcd-prefix", "/strangers")
    standbys.start(1)
    (worker,) = cluster.job("vision", "train", 1, "set connect_timeout=1 heartbeat_timeout=1")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 1}}
    standbys.start(2, "--etcd-prefix", "/mistyped")
    wait_until(lambda: standbys.role(2) == "leading")
    assert "several lead" in cluster.command("doctor", by=("worker", "vision", "train")).stdout

    standbys.each[1].kill()
    assert "none of the coordinators leads" in worker.ask("get nothing 0.1")
    standbys.start(1)
    assert worker.do("add total 1") == "1"


def test_snapshots_keep_their_numbers_holders_and_waiting_fetches(cluster):
    standbys = Standbys(cluster, Etcd(cluster))
    waiter, holder, publisher = cluster.job("vision", "train", 3)
    assert [publisher.do(f"publish weights {size}") for size in (5, 700000)] == ["1", "2"]
    assert holder.do("fetch weights") == "2 700000"
    holder.do("publish old 1")
    holder.do("unpublish old")
    waiter.do("aside fetch old")
    waiter.do("keys")
    status = ("--tenant", "vision", "--job", "train")
    weights = {"name": "weights", "version": 2, "bytes": 700000, "holders": [1, 2], "fetchers": []}
    assert cluster.status(*status)["snapshots"] == [weights]

    killed = standbys.kill_leader()
    standbys.leader()
    assert cluster.status(*status)["snapshots"] == [weights]
    publisher.kill()
    assert waiter.do("fetch weights") == "2 700000"

    # The second leader has saved the job whole, and the loss and the fetch after that.
    standbys.start(killed)
    standbys.kill_leader()
    assert waiter.do("busy") == "yes"
    assert holder.do("publish old 9") == "2"
    assert waiter.do("outcome") == "2 9"
    wait_until(lambda: cluster.status(*status)["snapshots"][0] == {**weights, "holders": [0, 1]})
    assert waiter.do("publish weights 700001") == "3"
    assert holder.do("fetch weights 2") == "3 700001"


def test_groups_keep_their_names_and_ranks_and_their_latecomers_shut_down_with_them(cluster):
    standbys = Standbys(cluster, Etcd(cluster))

    def member(rank, group):
        return cluster.worker("vision", "train", rank, 3, env={"RANKWIRE_GROUP": group})

    def shown():
        job = cluster.status("--tenant", "vision", "--job", "train")
        rows = [
            (each["name"], each["rank"], each["group_rank"], each["state"])
            for each in job["workers"] + job["candidates"]
        ]
        return rows, {each["name"]: each["generation"] for each in job["groups"]}

    trainer, first, second = workers = [
        member(rank, group) for rank, group in enumerate(["trainer", "rollout", "rollout"])
    ]
    together(workers, "start")
    first.kill()
    wait_until(lambda: trainer.do("states") == "RUNNING LOST RUNNING")
    replacement = member(1, "rollout")
    replacement.do("start")
    trainer.do("aside shutdown")
    standbys.kill_leader()

    no_place = {"RANKWIRE_GROUP": "rollout", "RANKWIRE_RANK": "", "RANKWIRE_WORLD_SIZE": ""}
    newcomer = cluster.worker("vision", "train", env=no_place)
    newcomer.do("start")
    rows = [
        ("trainer0", 0, 0, "RUNNING"),
        ("rollout0", 1, 0, "RUNNING"),
        ("rollout1", 2, 1, "RUNNING"),
        ("rollout2", None, None, "RUNNING"),
    ]
    assert shown() == (rows, {"trainer": 1, "rollout": 1})
    assert newcomer.do("call rollout0 echo ping") == "ping"
    assert replacement.do("call rollout2 echo ping") == "ping"
    assert trainer.do("busy") == "yes"
    together([replacement, second, newcomer], "shutdown")
    trainer.do("outcome")
