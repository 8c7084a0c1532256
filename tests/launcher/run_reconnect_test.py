"""The links between launchers outlast resets and outages, and still show who has died."""

import contextlib
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
from support.command import WAIT_LIMIT, binary, process_state, serving, wait_until, worker
from support.network import Network, require_namespaces
from support.relay import Relay

# It ends, with the status that it reads, when its file appears.
UNTIL_TOLD = 'echo pid $$; until [ -s "$0$RANK" ]; do sleep 0.02; done; exit $(cat "$0$RANK")'


@pytest.fixture(autouse=True)
def verbose(monkeypatch):
    monkeypatch.setenv("RANKWIRE_LOG", "info")


@pytest.fixture
def relay(master):
    with Relay(master) as made:
        yield made


@pytest.fixture
def pair(node, relay):
    """Starts two launchers, of which node 1 reaches node 0 through the relay."""
    return lambda *args: [node(0, *args), node(1, *args, via=relay.address)]


@pytest.fixture
def program(tmp_path):
    return ["sh", "-c", UNTIL_TOLD, str(tmp_path / "status")]


def end_worker(program, rank, status):
    Path(f"{program[-1]}{rank}").write_text(str(status))


def pid(job):
    return int(job.await_output(r"pid (\d+)\n")[0])


def inner_process(reaper):
    return int(Path(f"/proc/{reaper.pid}/task/{reaper.pid}/children").read_text())


def cut_and_await_reconnect(relay, head):
    before = head.log.count("has reconnected")
    relay.cut()
    wait_until(lambda: head.log.count("has reconnected") > before)


@contextlib.contextmanager
def repeated_cuts(relay):
    """Resets the connections a few milliseconds, which vary, after each new one."""
    done = threading.Event()

    def cut():
        cuts = 0
        while not done.is_set():
            accepted = relay.accepted
            while relay.accepted == accepted and not done.wait(0.002):
                pass
            cuts += 1
            done.wait(0.004 * 2 ** (cuts % 7))
            relay.cut()

    cutter = threading.Thread(target=cut)
    cutter.start()
    try:
        yield
    finally:
        done.set()
        cutter.join()


@pytest.mark.parametrize("flags", [[], ["--elastic"]])
def test_a_job_outlasts_resets(pair, relay, flags):
    head, other = pair(*flags, *worker("start", "address", "wait", "shutdown"))
    head.await_output(r"OK \S+:\d+\n")
    for _ in range(3):
        cut_and_await_reconnect(relay, head)
    assert [head.finish(), other.wait()] == [0, 0], head.log + other.log
    assert "lost" not in head.log + other.log


def test_every_order_is_executed_once_under_constant_resets(pair, relay):
    script = "echo $RANKWIRE_RESTART_COUNT; exit $((RANK * 3))"
    with repeated_cuts(relay):
        head, other = pair("--max-restarts", 12, "sh", "-c", script)
        assert [head.wait(), other.wait()] == [3, 3], head.log + other.log
    assert "has reconnected" in head.log
    assert other.output.splitlines() == [f"[1] {count}" for count in range(13)]
    assert re.findall(r"restarting the job \((\d+)", other.log) == [*map(str, range(1, 13))]
    assert other.log.count("coordinator at") == 1


def test_a_launcher_keeps_its_place_while_the_nodes_gather(node, relay):
    head = node(0, "echo", "started", nodes=3)
    other = node(1, "echo", "started", nodes=3, via=relay.address)
    wait_until(lambda: "coordinator at" in other.log)
    cut_and_await_reconnect(relay, head)
    last = node(2, "echo", "started", nodes=3)
    assert [head.wait(), other.wait(), last.wait()] == [0, 0, 0]
    assert (other.output, other.log.count("coordinator at")) == ("[1] started\n", 1)


def test_a_report_that_a_reset_swallows_is_sent_again(pair, relay, program):
    head, other = pair(*program)
    failing = pid(other)
    relay.pause()
    end_worker(program, 0, 0)
    end_worker(program, 1, 7)
    wait_until(lambda: not Path(f"/proc/{failing}").exists())
    relay.cut()
    relay.resume()
    assert [head.wait(), other.wait()] == [7, 7]


def test_node_0_stays_until_the_outcome_has_arrived(node, relay):
    head = node(0, "true", nodes=4)
    other = node(1, "true", nodes=4, via=relay.address)
    witness = node(2, "true", nodes=4)
    wait_until(lambda: "coordinator at" in other.log and "coordinator at" in witness.log)
    relay.pause()
    # Node 3 is missing, so this ends the job with no word from node 1.
    witness.process.terminate()
    assert witness.wait() == 128 + signal.SIGTERM
    relay.cut()
    relay.resume()
    assert [head.wait(), other.wait()] == [128 + signal.SIGTERM] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launcher_that_dies_after_a_reset_is_named_on_proof(pair, relay, program, victim):
    jobs = pair(*program)
    assert all(map(pid, jobs))
    cut_and_await_reconnect(relay, jobs[0])
    if victim == 0:
        relay.refuse()
    os.kill(inner_process(jobs[victim].process), signal.SIGKILL)
    survivor = jobs[1 - victim]
    assert survivor.wait() == 1
    assert re.search(f"lost the launcher of node {victim} .*its port refuses", survivor.log)


def test_a_launcher_that_was_given_up_is_told_so(node, program, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "1")
    head, other = (node(rank, "--elastic", *program) for rank in (0, 1))
    assert pid(other)
    frozen = inner_process(other.process)
    os.kill(frozen, signal.SIGSTOP)
    wait_until(lambda: "the rest go on" in head.log)
    other.process.send_signal(signal.SIGCONT)
    os.kill(frozen, signal.SIGCONT)
    assert other.wait() == 1
    assert "node 0 has given this launcher up as lost" in other.log
    assert head.process.poll() is None


def test_a_timeout_that_only_the_program_sets_holds_for_the_launchers(pair, relay, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "1")
    head, other = pair(
        "env", "-u", "RANKWIRE_HEARTBEAT_TIMEOUT", *serving("set heartbeat_timeout=60")
    )
    head.await_output(r"OK \S+:\d+\n")
    wait_until(lambda: all("heartbeat timeout of 60 s" in job.log for job in (head, other)))
    relay.pause()
    time.sleep(2.5)  # Longer than the launchers' own timeouts.
    relay.resume()
    assert [head.finish(), other.wait()] == [0, 0], head.log + other.log


def test_launchers_that_are_suspended_together_go_on(node, program, monkeypatch):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "1")
    jobs = [node(rank, *program) for rank in (0, 1)]
    assert all(map(pid, jobs))
    for job in jobs:
        job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(process_state(job.process.pid) == "T" for job in jobs))
    time.sleep(2.5)  # Longer than any timeout.
    for rank, job in enumerate(jobs):
        job.process.send_signal(signal.SIGCONT)
        end_worker(program, rank, 0)
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].log + jobs[1].log


@pytest.fixture
def hosts(tmp_path):
    require_namespaces()
    network = Network(tmp_path)
    yield network.hosts(2)
    network.close()


def start_on(hosts, *args):
    place = ["-n", 1, "--nnodes", 2, "--master", f"{hosts[0].address}:29777"]
    jobs = [
        host.start(binary("cli/rankwire"), "run", *place, "--node-rank", rank, *args)
        for rank, host in enumerate(hosts)
    ]
    assert all("pid" in job.read() for job in jobs)
    return jobs


@contextlib.contextmanager
def outage(hosts, kind):
    if kind == "dropped":
        hosts[1].cut()
        yield
        hosts[1].mend()
    else:
        source, target = hosts if kind.endswith("0") else reversed(hosts)
        route = f"{kind.split()[0]} {target.address}/32"
        source.ip(f"route add {route}")
        yield
        source.ip(f"route del {route}")


KINDS = ["dropped", "unreachable from 1", "blackhole from 0"]


@pytest.mark.parametrize(
    ("kind", "timeout", "seconds"),
    [
        *((kind, "3", 2) for kind in KINDS),
        *(pytest.param(kind, "15", 14, marks=pytest.mark.slow) for kind in KINDS),
        *(pytest.param(kind, "", 29, marks=pytest.mark.slow) for kind in KINDS),
    ],
)
def test_launchers_outlast_an_outage(hosts, program, monkeypatch, kind, timeout, seconds):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", timeout)
    jobs = start_on(hosts, *program)
    with outage(hosts, kind):
        end_worker(program, 0, 0)
        end_worker(program, 1, 4)
        time.sleep(seconds)
    assert [job.popen.wait(WAIT_LIMIT) for job in jobs] == [4, 4]


@pytest.mark.parametrize("flags", [[], pytest.param(["--elastic"], marks=pytest.mark.slow)])
def test_an_outage_that_lasts_ends_both_launchers(hosts, program, monkeypatch, flags):
    monkeypatch.setenv("RANKWIRE_HEARTBEAT_TIMEOUT", "" if flags else "1")
    jobs = start_on(hosts, *flags, *program)
    hosts[1].cut()
    end_worker(program, 0, 0)
    for other, job in zip((1, 0), jobs, strict=True):
        assert job.popen.wait(WAIT_LIMIT) == 1
        cause = f"silent for {5 if flags else 1} s, and no new connection worked"
        assert re.search(f"lost the launcher of node {other} .*{cause}", job.log)
