"""`rankwire stack` on C workers: folding, failures and roles. Python's are in tests/python."""

import json
import signal

from support.certificates import serial_in
from support.command import wait_until
from support.standard_client import connect, outcome

GET_STACK = "/rankwire.v1.Inspector/GetStack"
NO_PYTHON = "  It has no Python stack: it is not a Python program.\n"
OBSERVER = ("observer", "vision")


def test_workers_are_chosen_and_folded_and_the_silent_are_listed(cluster):
    workers = cluster.start().job("vision", "train", 5, "set heartbeat_timeout=60")
    assert cluster.command("stack", by=OBSERVER).stdout == "ranks 0-4:\n" + NO_PYTHON
    chosen = cluster.command("stack", "worker3", "0", "3", by=OBSERVER)
    assert (chosen.returncode, chosen.stdout) == (0, "ranks 0, 3:\n" + NO_PYTHON)
    for word in ("5", "nobody\x1b[2J", ""):
        unknown = cluster.command("stack", word, by=OBSERVER)
        assert (unknown.returncode, unknown.stdout) == (1, "")
        assert "the job has no worker" in unknown.stderr
        assert "\x1b" not in unknown.stderr

    workers[4].kill()
    wait_until(lambda: cluster.jobs()["vision/train"].get("LOST"))
    workers[2].signal(signal.SIGSTOP)
    done = cluster.command("stack", by=OBSERVER)
    frozen, lost, rest = done.stdout.split("\n\n")
    assert frozen.startswith("rank 2 (worker2):\n  No stack: it did not answer in 3 s")
    assert lost == "rank 4 (worker4):\n  No stack: it is LOST"
    assert (done.returncode, rest) == (0, "ranks 0, 1, 3:\n" + NO_PYTHON)
    assert cluster.command("stack", "4", by=OBSERVER).returncode == 1


def test_only_workers_and_observers_may_look_and_each_look_is_audited(cluster):
    audit = cluster.folder / "audit"
    (worker,) = cluster.start().job("vision", "train", env={"RANKWIRE_AUDIT_LOG": str(audit)})
    for role in (("admin",), ("client", "vision", "train")):
        done = cluster.command("stack", by=role)
        assert (done.returncode, done.stdout) == (1, "")
        assert f"the {role[0]} role may not look into a job's workers" in done.stderr

    place = (worker.do("address"), "train.vision.rankwire", cluster.ca)
    with connect(*place, cluster.certs(*OBSERVER)) as channel:
        for requests, code in [
            ([{"worker": "worker1"}], "NOT_FOUND"),
            ([{"job": "evaluate"}], "PERMISSION_DENIED"),
            ([{"job": "x" * 5000}], "INVALID_ARGUMENT"),
            ([b"\xff"], "INVALID_ARGUMENT"),
            ([], "INVALID_ARGUMENT"),
        ]:
            assert outcome(channel, GET_STACK, *requests)[0] == code

    assert NO_PYTHON in cluster.command("stack", by=("worker", "vision", "train")).stdout
    traced = cluster.command("trace", "--seconds", 0.01, "--out", "/dev/null", by=OBSERVER)
    assert traced.returncode == 0, traced.stderr
    worker.do("shutdown")
    worker.do("destroy")
    fields = ("event", "role", "tenant", "job", "worker")
    lines = [json.loads(line) for line in audit.read_text().splitlines()]
    assert [tuple(map(line.get, fields)) for line in lines if "role" in line] == [
        ("stack", "worker", "vision", "train", "worker0"),
        ("trace", "observer", "vision", "train", "worker0"),
    ]
    assert [line["serial"] for line in lines if "role" in line] == [
        serial_in(cluster.certs(*by)) for by in (("worker", "vision", "train"), OBSERVER)
    ]
