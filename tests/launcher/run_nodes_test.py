"""One job under several launchers, which stand for as many hosts."""

import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import message_factory
from support import standard_client
from support.command import WAIT_LIMIT, process_state, rankwire, wait_until, worker

FOLLOW = "/rankwire.v1.Launcher/Follow"
SLEEPER = ["sh", "-c", "echo pid $$; exec sleep 300"]


def pid(job):
    return int(job.await_output(r"pid (\d+)\n")[0])


def inner_process(job):
    reaper = job.process.pid
    return int(Path(f"/proc/{reaper}/task/{reaper}/children").read_text())


def last_line(job):
    return job.log.splitlines()[-1]


def test_workers_get_their_place_among_all_nodes(node, master):
    names = "RANKWIRE_RANK RANK RANKWIRE_LOCAL_RANK LOCAL_RANK GROUP_RANK GROUP_WORLD_SIZE"
    names += " RANKWIRE_WORLD_SIZE WORLD_SIZE LOCAL_WORLD_SIZE RANKWIRE_COORDINATOR MASTER_PORT"
    program = ["sh", "-c", "echo $" + " $".join(names.split())]
    jobs = [node(rank, *program, nodes=3, workers=2) for rank in (2, 1, 0)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    port = jobs[0].output.split()[-1]
    assert [line for job in reversed(jobs) for line in sorted(job.output.splitlines())] == [
        f"[{r}] {r} {r} {r % 2} {r % 2} {r // 2} 3 6 6 2 {master} {port}" for r in range(6)
    ]


def test_every_node_names_the_first_failure_and_exits_alike(node):
    program = worker("start", "on 3 exit 3", "shutdown")
    jobs = [node(rank, *program, workers=2) for rank in (0, 1)]
    for job in jobs:
        assert job.wait() == 3
        assert last_line(job) == "rankwire: rank 3 on node 1 failed first: it exited with status 3"
    assert "[0] WORKER_LOST [3" in jobs[0].output


def test_a_node_whose_workers_are_done_stays_for_the_outcome(node):
    head, other = (
        node(0, "sh", "-c", "echo pid $$"),
        node(1, "sh", "-c", "echo pid $$; exec sleep 300"),
    )
    done, running = pid(head), pid(other)
    wait_until(lambda: not process_state(done))
    assert len(head.workers()) == 2
    os.kill(running, signal.SIGKILL)
    assert [head.wait(), other.wait()] == [137, 137]


def test_a_failure_on_one_node_restarts_them_all(node):
    script = '[ $RANK$RANKWIRE_RESTART_COUNT != 10 ] && exec "$@" </dev/null'
    program = ["sh", "-c", script, "sh", *worker("start", "gather", "shutdown")]
    for job in [node(rank, "--max-restarts", 1, *program) for rank in (0, 1)]:
        assert job.wait() == 0, job.output + job.log
        assert "rank 1 on node 1 failed first: it exited with status 1; restarting" in job.log
        assert len(re.findall("OK worker0.worker1", job.output)) == 1


def test_a_worker_is_replaced_on_its_own_node(node):
    script = "echo $RANKWIRE_RESTART_COUNT; [ $RANK$RANKWIRE_RESTART_COUNT != 10 ]"
    jobs = [node(rank, "--elastic", "sh", "-c", script) for rank in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert [sorted(job.output.splitlines()) for job in jobs] == [["[0] 0"], ["[1] 0", "[1] 1"]]
    assert all("rank 1 exited with status 1; replacing it" in job.log for job in jobs)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-n 2", "has -n 2, but node 0 has -n 1"),
        ("--nnodes 3", "has --nnodes 3, but node 0 has --nnodes 2"),
        ("--max-restarts 4", "has --max-restarts 4, but node 0 has --max-restarts 0"),
        ("--elastic", "this launcher has --elastic, but node 0 does not"),
        ("--job other", '"default"'),
    ],
)
def test_a_launcher_that_disagrees_is_refused_and_the_job_goes_on(node, flags, cause):
    head, wrong = node(0, "true"), node(1, *flags.split(), "echo", "started")
    assert (wrong.wait(), wrong.output) == (1, "")
    assert cause in wrong.log
    assert [node(1, "true").wait(), head.wait()] == [0, 0]


def mixed_releases(old_node, new_node):
    version = rankwire("--version").stdout.split()[-1]
    return f"node {old_node} is Rankwire 0.1.0, and that of node {new_node} is {version}"


def test_a_launcher_of_the_first_release_is_refused_with_both_versions(node, master):
    head = node(0, "--insecure", "true")
    plan = {"job": "default", "node_rank": 1, "nodes": 2, "workers": 1}
    hung_up = threading.Event()

    def hello():
        yield {"kind": "HELLO", "plan": plan}
        hung_up.wait(WAIT_LIMIT)

    with grpc.insecure_channel(master, [("grpc.enable_http_proxy", 0)]) as channel:
        call = standard_client.stream(channel, FOLLOW, hello(), wait_for_ready=True)
        with pytest.raises(grpc.RpcError):
            list(call)
        hung_up.set()
    assert mixed_releases(1, 0) in call.details()
    assert [node(1, "--insecure", "true").wait(), head.wait()] == [0, 0]


def test_no_worker_is_started_for_a_node_0_of_the_first_release(node, master):
    message = message_factory.GetMessageClass(standard_client.methods()[FOLLOW].input_type)

    def follow(reports, _context):
        yield message(kind="START")
        report = next(each for each in reports if each.kind == message.CANNOT_START)
        yield message(kind="OUTCOME", exit_status=1, text=report.text)

    method = grpc.stream_stream_rpc_method_handler(
        follow, message.FromString, message.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("rankwire.v1.Launcher", {"Follow": method})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port(master)
    server.start()
    try:
        job = node(1, "--insecure", "echo", "started")
        assert (job.wait(), job.output) == (1, "")
        assert mixed_releases(0, 1) in last_line(job)
    finally:
        server.stop(0).wait()


def test_a_launcher_that_another_srun_started_is_refused(node):
    def srun(job_id, rank):
        step = {"JOB_ID": job_id, "STEP_ID": 0, "PROCID": rank, "STEP_NUM_TASKS": 2}
        env = {**os.environ, **{f"SLURM_{name}": str(value) for name, value in step.items()}}
        return node(rank, "--job", "train", "sh", "-c", "echo $RANKWIRE_LAUNCH", env=env)

    head, stranger = srun(1, 0), srun(2, 1)
    assert stranger.wait() == 1
    assert "give each job its own --master" in stranger.log
    own = srun(1, 1)
    assert [own.wait(), head.wait()] == [0, 0]
    assert head.output.split()[1] == own.output.split()[1]


def test_a_launcher_with_another_secret_is_told_so(node):
    head = node(0, "true")
    stranger = node(1, "true", env={**os.environ, "RANKWIRE_SECRET": 32 * "x"})
    assert stranger.wait() == 1
    assert "secret" in stranger.log.lower()
    assert head.process.poll() is None


@pytest.mark.parametrize(("rank", "cause"), [(0, "taken"), (1, "--node-rank 1, and so has")])
def test_a_second_launcher_with_one_node_rank_is_refused(node, rank, cause):
    head, other = node(0, "cat"), node(1, "echo", "pid 1")
    pid(other)
    twin = node(rank, "true")
    assert twin.wait() == 1
    assert cause in twin.log
    assert [head.finish(), other.wait()] == [0, 0]


def test_a_program_that_one_node_lacks_stops_them_all(node):
    for job in [node(0, *SLEEPER), node(1, "./absent")]:
        assert job.wait() == 1
        assert 'node 1: cannot start "./absent"' in last_line(job)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("number", "reason"),
    [(signal.SIGKILL, "connection closed"), (signal.SIGSTOP, "silent for 2 s")],
)
def test_a_launcher_that_is_lost_is_named_by_the_others(node, monkeypatch, victim, number, reason):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    jobs = [node(rank, "--max-restarts", 1, *SLEEPER, nodes=3) for rank in range(3)]
    workers = [pid(job) for job in jobs]
    os.kill(inner_process(jobs[victim]), number)
    for rank in {0, 1, 2} - {victim}:
        assert jobs[rank].wait() == 1
        assert re.search(f"lost the launcher of node {victim} .*{reason}", last_line(jobs[rank]))
        assert not process_state(workers[rank])


def test_an_elastic_job_outlives_a_node(node):
    head = node(0, "--elastic", *worker("start", "address", "fails barrier", "regroup", "shutdown"))
    other = node(1, "--elastic", *worker("start", "call 0 hold"))
    head.await_output(r"OK \S+:\d+\n")
    other.process.kill()
    assert head.finish() == 0, head.output + head.log
    assert re.search("lost the launcher of node 1 .*the rest go on", head.log)


def lose_node_1(node, flags, *afterwards):
    head = node(0, *flags, *worker("start", "address", "fails barrier", *afterwards))
    other = node(1, *flags, *worker("start", "call 0 hold"))
    head.await_output(r"OK \S+:\d+\n")
    other.process.kill()
    wait_until(lambda: "the rest go on" in head.log)
    return head


def test_a_lost_nodes_worker_can_be_started_by_hand_and_the_job_succeeds(node, master):
    head = lose_node_1(node, ["--elastic"], "regroup 0 2", "shutdown")
    place = {"COORDINATOR": master, "RANK": "1", "WORLD_SIZE": "2", "JOIN_RUNNING": "1"}
    env = {**os.environ, **{f"RANKWIRE_{name}": value for name, value in place.items()}}
    by_hand = worker("start", "shutdown")
    subprocess.run(by_hand, env=env, stdin=subprocess.DEVNULL, timeout=WAIT_LIMIT, check=True)
    assert head.finish() == 0, head.output + head.log


def test_a_regroup_does_not_wait_for_a_lost_node_when_no_replacement_is_left(node, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    flags = ["--elastic", "--max-restarts", 0]
    head = lose_node_1(node, flags, "fails regroup 0 2", "regroup", "shutdown")
    assert head.finish() == 0, head.output + head.log
    assert 'the launcher will not replace "worker1"' in head.output


def test_a_node_comes_back_after_a_regroup_without_it_until_no_replacement_is_left(node):
    flags = ["--elastic", "--max-restarts", 1]
    head = lose_node_1(node, flags, "regroup", "gather", "regroup 0 2", "gather", "fails barrier")
    head.await_output(r"OK worker0\W*\n")
    script = 'echo $RANKWIRE_JOIN_RUNNING $RANKWIRE_RESTART_COUNT $MASTER_PORT; exec "$@"'
    back = node(1, *flags, "sh", "-c", script, "sh", *worker("start", "gather", "call 0 hold"))
    back.await_output("OK worker0.worker1")
    assert re.match(r"\[1\] 1 1 [1-9]", back.output)
    assert "rank 1 was lost with its launcher; replacing it (1 of 1)" in head.log
    back.process.kill()
    wait_until(lambda: head.log.count("the rest go on") == 2)
    refused = node(1, *flags, "echo", "started")
    assert (refused.wait(), refused.output) == (1, "")
    assert "node 1 was lost, and no replacement is left" in refused.log


def test_a_new_host_takes_the_place_of_a_frozen_one_which_then_wakes_up(node, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "2")
    rejoin = ["regroup 0 2", "gather", "wait", "shutdown"]
    head = node(0, "--elastic", *worker("start", "address", "fails barrier", *rejoin))
    old = node(1, "--elastic", *worker("start", "call 0 hold"))
    head.await_output(r"OK \S+:\d+\n")
    twin = node(1, "--elastic", "echo", "started")
    assert (twin.wait(), twin.output) == (1, "")
    assert "--node-rank 1, and so has" in twin.log
    os.kill(inner_process(old), signal.SIGSTOP)
    new = node(1, "--elastic", *worker("start", "gather", "shutdown"))
    new.await_output("OK worker0.worker1")
    os.kill(inner_process(old), signal.SIGCONT)
    old.process.send_signal(signal.SIGCONT)
    assert old.wait() == 1
    assert [head.finish(), new.wait()] == [0, 0], head.output + head.log
    assert head.log.count("replacing it") == 1


def test_an_elastic_job_waits_for_a_node_that_is_lost_before_the_job_has_formed(node):
    def start(rank, *program):
        return node(rank, "--elastic", *(program or worker("start", "shutdown")), nodes=3)

    head, early = start(0), start(1)
    assert early.coordinator
    early.process.kill()
    wait_until(lambda: "waiting for another" in head.log)
    other, unjoined = start(1), start(2, *SLEEPER)
    pid(unjoined)
    unjoined.process.kill()
    wait_until(lambda: "the rest go on" in head.log)
    last = start(2)
    assert [head.finish(), other.wait(), last.wait()] == [0, 0, 0], head.output + head.log


@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_one_launcher_stops_every_worker_for_good(node, signalled):
    script = "trap 'echo saved; exit 5' TERM; echo pid $$; while :; do sleep 0.05; done"
    jobs = [node(rank, "--max-restarts", 1, "sh", "-c", script) for rank in (0, 1)]
    assert all(pid(job) for job in jobs)
    jobs[signalled].process.terminate()
    for job in jobs:
        assert job.wait() == 5
        assert (job.output.count("pid"), job.output.count("saved")) == (1, 1)


@pytest.mark.parametrize(("rank", "awaited"), [(0, "missing node rank 1"), (1, "node 0 at")])
def test_a_launcher_says_whom_it_waits_for_and_can_be_stopped(node, rank, awaited):
    job = node(rank, "echo", "started")
    wait_until(lambda: awaited in job.log)
    job.process.terminate()
    assert (job.wait(), job.output) == (128 + signal.SIGTERM, "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nnodes 2 --node-rank 1", "--master"),
        ("--nnodes 2 --master localhost:1", "--node-rank"),
        ("--nnodes 2 --node-rank 2 --master localhost:1", "not below --nnodes 2"),
        ("--nnodes 1:4", '"1:4"'),
        ("--master localhost", "port"),
        ("--max-restarts -1", '"-1"'),
        ("--nnodes 1048576 --node-rank 0 --master localhost:1", "more than"),
    ],
)
def test_flags_that_cannot_work_are_wrong_usage(flags, cause):
    done = rankwire("run", "-n", 2, *flags.split(), "true")
    assert done.returncode == 2
    assert cause in done.stderr
