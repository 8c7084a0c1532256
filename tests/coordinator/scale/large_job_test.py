"""A job large enough for spaced heartbeats and batched table updates, of simulated workers."""

import json

import pytest
from support.cluster import Cluster, Worker
from support.command import binary

SIZE = 1100
SURVIVORS = 1000
# Handshakes are slow under the sanitizers. The deaths are found by probe, without this timeout.
SETTINGS = {"RANKWIRE_HEARTBEAT_TIMEOUT": "600"}
# A step is the work of all 1,100 members, and a busy machine gives it only a part of its cores.
STEP_TIMEOUT = 300


def start_workers(cluster: Cluster, first: int, count: int) -> Worker:
    command = [binary("bench/scale/simulated_workers"), cluster.address, SIZE, first, count]
    certs = {"RANKWIRE_CERTS": str(cluster.certs("worker", "vision", "train"))}
    started: Worker = cluster.spawn(command, Worker, env=SETTINGS | certs)
    assert started.read_line() == "ready"
    return started


def answers(processes: list[Worker], lost: range) -> list[dict[str, float]]:
    found = [json.loads(each.read_line(STEP_TIMEOUT)) for each in processes]
    for each, answer in zip(processes, found, strict=True):
        assert answer["failures"] == 0, each.log
        assert answer["lost"] == list(lost)
    return found


def step(processes: list[Worker], command: str, lost: range = range(0)) -> list[dict[str, float]]:
    for each in processes:
        each.tell(command)
    return answers(processes, lost)


@pytest.mark.alone
@pytest.mark.timeout(3 * STEP_TIMEOUT)
def test_a_large_job_forms_meets_and_loses_only_those_that_died(cluster: Cluster) -> None:
    cluster.start()
    survivors = [start_workers(cluster, first, SURVIVORS // 2) for first in (0, SURVIVORS // 2)]
    dead = range(SURVIVORS, SIZE)
    victim = start_workers(cluster, dead.start, len(dead))

    # Each member checks every row, and its process ends at a wrong one.
    formed = step([*survivors, victim], f"form {SIZE}")
    assert all(0 < each["table_bytes"] < 20 * SIZE for each in formed)
    met = step([*survivors, victim], "barrier")
    assert max(each["last_asked"] for each in met) <= min(each["first_done"] for each in met)

    for each in survivors:
        assert each.ask(f"listen {dead.start} {len(dead)}") == "ready"
    victim.kill()
    answers(survivors, dead)
    assert cluster.jobs() == {"vision/train": {"RUNNING": SURVIVORS, "LOST": len(dead)}}

    for command in (f"form {SURVIVORS}", "barrier", "leave"):
        step(survivors, command, dead)
    for each in survivors:
        each.process.stdin.close()
        assert each.wait() == 0, each.log
