"""Named groups in `rankwire run`, `status` and `call`, and in the metrics."""

import json
import os
import re
import urllib.request

import pytest
from support.cluster import Worker
from support.command import (
    WAIT_LIMIT,
    await_addresses,
    free_addresses,
    rankwire,
    serving,
    succeed,
    wait_until,
    worker,
)

STATES = dict.fromkeys(("UNINITED", "RUNNING", "STALLED", "COMPLETED", "LOST"), 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group trainer", 'as in trainer=2, not "trainer"'),
        ("--group a=0", 'not "a=0"'),
        ("--group a=2x", 'not "a=2x"'),
        ("--group =2", 'cannot be named ""'),
        ("--group a.b=2", 'cannot be named "a.b"'),
        ("--group \x1b[2J=2", "cannot be named"),
        (f"--group {'a' * 64}=2", "use 1 to 63 letters"),
        ("--group a=1 --group a=2", "--group a is given twice"),
        ("-n 2 --group a=2", "either -n or --group"),
        ("--group a=1048576 --group b=1", "1048576"),
        (" ".join(f"--group g{number}=1" for number in range(33)), "32 groups at most"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_bad_groups_are_refused(flags, message):
    done = rankwire("run", *flags.split(), "--", "true")
    assert done.returncode == 2
    assert message in done.stderr
    assert "\x1b" not in done.stderr


def test_nodes_may_have_different_groups_of_one_total(launch):
    (master,) = free_addresses(1)

    def node(rank, *groups):
        flags = [f"--group={group}" for group in groups]
        place = ["--nnodes", 2, "--node-rank", rank, "--master", master]
        return launch(*flags, *place, *worker("start", "gather", "shutdown"))

    head = node(0, "trainer=1", "rollout=1")
    misfit = node(1, "rollout=3")
    assert misfit.wait() != 0
    assert "this launcher has 3 workers, but node 0 has 2" in misfit.log
    other = node(1, "rollout=1", "judge=1")
    assert [head.finish(), other.finish()] == [0, 0], head.log + other.log
    assert "[3] OK trainer0 rollout0 rollout1 judge0\n" in other.output


def test_status_call_and_metrics_know_a_newcomer(launch, tmp_path):
    (metrics,) = free_addresses(1)
    host, port = metrics.split(":")
    env = os.environ | {
        "RANKWIRE_METRICS": f"{host}:{int(port) + 1}"
    }  # The launcher takes one less.
    groups = ["--group", "trainer=1", "--group", "rollout=1"]
    program = ["env", "-u", "RANKWIRE_METRICS", *serving()]
    job = launch(*groups, "--", *program, env=env)
    await_addresses(job, 2)
    at = ["--coordinator", job.coordinator]
    variables = {"RANKWIRE_GROUP": " rollout\r", "RANKWIRE_COORDINATOR": job.coordinator}
    newcomer = Worker(tmp_path / "newcomer", worker(), variables)
    try:
        newcomer.do("start")
        assert succeed("call", *at, "rollout1", "echo", "hello") == "hello"

        summary, _, *rows, trainers, rollouts = succeed("status", *at).splitlines()
        assert summary == 'job "default", generation 1: 3 RUNNING'
        assert [row.split()[:2] for row in rows] == [
            ["0", "trainer0"],
            ["1", "rollout0"],
            ["-", "rollout1"],
        ]
        assert "regroup" not in rows[2]
        assert sorted([trainers, rollouts]) == [
            'group "rollout", generation 1: 2 RUNNING',
            'group "trainer", generation 1: 1 RUNNING',
        ]

        status = json.loads(succeed("status", "--json", *at))
        assert [
            (row["rank"], row["group"], row["group_rank"])
            for row in status["workers"] + status["candidates"]
        ] == [(0, "trainer", 0), (1, "rollout", 0), (None, "rollout", None)]
        assert {"name": "rollout", "generation": 1, "states": STATES | {"RUNNING": 2}} in status[
            "groups"
        ]

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{metrics}/metrics", timeout=WAIT_LIMIT) as response:
            page = response.read().decode()
        labels = 'tenant="default",job_name="default",group="rollout"'
        assert f'rankwire_group_workers{{{labels},state="RUNNING"}} 2\n' in page
        assert f"rankwire_group_generation{{{labels}}} 1\n" in page
        assert len(re.findall(r"(?m)^rankwire_group_workers", page)) == 2 * len(STATES)
    finally:
        newcomer.kill()
    wait_until(lambda: "rollout1" not in succeed("status", *at))
    gone = rankwire("call", *at, "rollout1", "echo")
    assert gone.returncode == 1
    assert 'no worker of the job has the name or rank "rollout1"' in gone.stderr
    assert job.finish() == 0, job.output + job.log
