"""The metrics and the audit log of real coordinators, launchers and workers."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from support.certificates import serial_in
from support.cluster import together
from support.command import WAIT_LIMIT, binary, rankwire, succeed, tool, wait_until, worker

HOSTILE = 'a"b\\n\\",x="é{}#%s'


@pytest.fixture
def port():
    """A free port, with a free one on each side. They are bound, so nobody else is given them."""
    while True:
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.socket()) for _ in range(3)]
            for each in held:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held[0].bind(("127.0.0.1", 0))
            middle = held[0].getsockname()[1]
            try:
                held[1].bind(("127.0.0.1", middle - 1))
                held[2].bind(("127.0.0.1", middle + 1))
            except OSError:
                continue
            yield middle
            return


def page(port):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, WAIT_LIMIT)
    ) as connection:
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()


def value(port, name, **labels):
    """The sum of the samples that have these labels, or None if there is none."""
    wanted = [f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items()]
    samples = re.findall(rf"^rankwire_{name}({{.*}})? (\S+)$", page(port), re.MULTILINE)
    found = [float(number) for has, number in samples if all(each in has for each in wanted)]
    return sum(found) if found else None


def promtool_check(text):
    command = [tool("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


def events(log, event):
    lines = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    return [line for line in lines if line["event"] == event]


def start_job(cluster, port):
    """Two workers of one host, which serve HOSTILE too."""
    workers = [
        cluster.worker(
            *("vision", "train", rank, 2),
            env={"RANKWIRE_METRICS": f"127.0.0.1:{port}", "RANKWIRE_LOCAL_RANK": str(rank)},
            program=[binary("tests/common/telemetry/naming_worker")],
        )
        for rank in range(2)
    ]
    for command in ("create", f"register {HOSTILE}", "start"):
        together(workers, command)
    return workers


def test_a_worker_counts_its_calls_and_promtool_accepts_them(cluster, port):
    first, _ = start_job(cluster.start(), port)
    for _ in range(3):
        first.do("call 1 echo hello")
    first.do("send 1 1000")
    first.do(f"call 1 {HOSTILE}")
    first.do("fails call 1 fail 9")
    first.do("fails call 1 made-up")
    callee = port + 1
    assert value(callee, "calls_total", tenant="vision", function="echo", code="OK") == 3
    assert value(callee, "calls_total", function=HOSTILE, code="OK") == 1
    assert value(callee, "calls_total", function="fail", code="FAILED_PRECONDITION") == 1
    assert value(callee, "calls_total", function="(unknown)", code="NOT_FOUND") == 1
    assert "made-up" not in page(callee)
    assert value(callee, "call_duration_seconds_bucket", function="echo", le="+Inf") == 3
    assert 0 < value(callee, "call_duration_seconds_sum", function="echo") < WAIT_LIMIT
    assert value(callee, "received_bytes_total") == 3 * len("hello") + 1000 + len("9")
    assert value(callee, "sent_bytes_total") == 3 * len("hello") + len("1000")
    assert value(callee, "workers", job_name="train", state="RUNNING") == 2
    assert value(port, "calls_total") is None
    promtool_check(page(callee))


def test_status_and_the_metrics_show_each_jobs_own_snapshots(cluster, port):
    cluster.start("--metrics", f"127.0.0.1:{port}")
    first, second = cluster.job("vision", "train", 2)
    (sibling,) = cluster.job("vision", "eval")
    (stranger,) = cluster.job("speech", "train")
    for size in (1, 2500000):
        first.do(f"publish {HOSTILE} {size}")
    second.do(f"fetch {HOSTILE}")
    second.do("publish orphan 0")
    for other in (sibling, stranger):
        assert other.ask(f"fetch {HOSTILE} 0 0.05").startswith("DEADLINE_EXCEEDED")
        assert other.ask(f"unpublish {HOSTILE}").startswith("NOT_FOUND")
        assert other.do(f"publish {HOSTILE} 7") == "1"

    def gauges(tenant, job, name=HOSTILE):
        labels = {"tenant": tenant, "job_name": job, "snapshot": name}
        return [
            value(port, f"snapshot_{each}", **labels) for each in ("version", "bytes", "holders")
        ]

    assert gauges("vision", "train") == [2, 2500000, 2]
    assert gauges("vision", "eval") == gauges("speech", "train") == [1, 7, 1]
    assert value(port, "quota_used", tenant="vision", quota="store_bytes") < 10000
    promtool_check(page(port))
    job = ("--tenant", "vision", "--job", "train")
    assert cluster.status(*job)["snapshots"] == [
        {"name": HOSTILE, "version": 2, "bytes": 2500000, "holders": [0, 1], "fetchers": []},
        {"name": "orphan", "version": 1, "bytes": 0, "holders": [1], "fetchers": []},
    ]

    second.kill()
    wait_until(lambda: gauges("vision", "train", "orphan") == [1, 0, 0])
    assert cluster.command("status", *job).stdout.splitlines()[-2:] == [
        f'snapshot "{HOSTILE}": version 2, 2.5 MB, held by rank 0',
        'snapshot "orphan": version 1, 0.0 MB, held by no live worker',
    ]
    first.do(f"unpublish {HOSTILE}")
    assert gauges("vision", "train") == [None] * 3

    # One tenant's names take only their share of a scrape, and of a status.
    for number in range(1025):
        first.do(f"publish n{number} 0")
    assert page(port).count('rankwire_snapshot_version{tenant="vision"') == 256
    assert gauges("speech", "train") == [1, 7, 1]
    status = cluster.status(*job)
    assert (len(status["snapshots"]), status["more_snapshots"]) == (1024, 2)
    assert cluster.command("status", *job).stdout.endswith("\nand 2 more snapshots\n")


def test_a_coordinator_records_joins_a_refusal_a_loss_and_a_removal(cluster, port, tmp_path):
    log, own = tmp_path / "audit.jsonl", port - 1
    cluster.start("--metrics", f"127.0.0.1:{own}", "--audit-log", log)
    _, second = start_job(cluster, port)
    address = second.do("address")
    assert value(own, "workers", tenant="vision", job_name="train", state="RUNNING") == 2
    assert value(own, "calls_total", function="coordinator.join", code="OK") == 2
    assert value(own, "quota_used", tenant="vision", quota="workers") == 2
    assert value(own, "quota_limit", tenant="vision", quota="workers") > 2

    removal = ("remove", "--tenant", "vision", "--job", "train")
    assert cluster.command(*removal, by=("observer", "speech")).returncode != 0
    assert value(own, "refusals_total", tenant="speech", code="PERMISSION_DENIED") == 1
    second.signal(signal.SIGKILL)
    for watcher in (own, port):
        wait_until(lambda at=watcher: value(at, "workers", state="LOST") == 1)
        assert value(watcher, "worker_losses_total", tenant="vision") == 1
    assert value(own, "audit_dropped_lines_total") == 0
    promtool_check(page(own))

    assert cluster.command(*removal).returncode == 0
    cluster.coordinator.signal(signal.SIGTERM)
    assert cluster.coordinator.wait() == 0
    assert log.stat().st_mode & 0o777 == 0o600
    assert sorted(each["worker"] for each in events(log, "joined")) == ["worker0", "worker1"]
    lost = events(log, "lost")[0]
    assert lost.pop("cause")
    assert lost.pop("origin") == "127.0.0.1"
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", lost.pop("time"))
    job = {"tenant": "vision", "job": "train"}
    who = {"worker": "worker1", "role": "worker", "address": address}
    who["uri"] = "spiffe://rankwire/tenant/vision/job/train/worker"
    who["serial"] = serial_in(cluster.certs("worker", "vision", "train"))
    assert lost == {"event": "lost", **job, **who}
    refusal = events(log, "refused")[0]
    assert (refusal["tenant"], refusal["role"]) == ("speech", "observer")
    assert refusal["origin"] == "127.0.0.1"
    assert "Remove" in refusal["method"]
    (removed,) = events(log, "job_removed")
    assert (removed["role"], removed["uri"]) == ("admin", "spiffe://rankwire/admin")
    assert removed["serial"] == serial_in(cluster.certs("admin"))
    assert removed["origin"] == "127.0.0.1"
    for event in ("job_created", "job_removed"):
        assert [each.items() >= job.items() for each in events(log, event)] == [True]


def test_the_expiry_follows_a_renewed_certificate(cluster, port):
    folder = cluster.certs("coordinator")
    cluster.start("--metrics", f"127.0.0.1:{port}")
    before = value(port, "certificate_expiry_timestamp_seconds")
    renewed = cluster.folder / "renewed"
    succeed(
        *("certs", "issue", "--ca", cluster.ca, "--role", "coordinator"),
        *("--days", 2, "--out", renewed),
    )
    read = ["openssl", "x509", "-noout", "-enddate", "-in", renewed / "tls.crt"]
    end = subprocess.check_output(read, text=True).strip().removeprefix("notAfter=")
    for name in ("tls.key", "tls.crt"):
        (renewed / name).replace(folder / name)
    after = value(port, "certificate_expiry_timestamp_seconds")
    assert before != after == ssl.cert_time_to_seconds(end)


def test_a_launcher_and_its_workers_share_the_settings_and_commands_ignore_them(
    launch, port, tmp_path, monkeypatch
):
    log = tmp_path / "audit.jsonl"
    monkeypatch.setenv("RANKWIRE_METRICS", f"127.0.0.1:{port}")
    monkeypatch.setenv("RANKWIRE_AUDIT_LOG", str(log))
    job = launch("-n", 2, "--", *worker("start", "address", "on 0 wait", "shutdown"))
    job.await_output(r"OK 127", 2)
    assert len(job.workers()) == 2
    assert (
        succeed("call", "--coordinator", job.coordinator, "worker1", "echo", "hi").strip() == "hi"
    )
    assert value(port - 1, "calls_total", function="coordinator.join") == 2
    assert value(port, "calls_total", function="echo") is None
    assert value(port + 1, "calls_total", function="echo") == 1

    wait_until(lambda: len(events(log, "joined")) == 2)
    os.truncate(log, 0)  # As logrotate's copytruncate does.
    job.process.stdin.close()
    assert job.wait() == 0, job.log
    assert len(events(log, "left")) == 2


def test_rank_zero_counts_its_own_job_once(cluster, port):
    place = {
        "RANKWIRE_COORDINATOR": "",
        "RANKWIRE_MASTER": f"127.0.0.1:{port - 1}",
        "RANKWIRE_METRICS": f"127.0.0.1:{port}",
    }
    workers = [
        cluster.worker("vision", "train", rank, 2, env={**place, "RANKWIRE_LOCAL_RANK": str(rank)})
        for rank in range(2)
    ]
    together(workers, "start")
    workers[1].signal(signal.SIGKILL)
    wait_until(lambda: workers[0].do("states") == "RUNNING LOST")
    assert value(port, "workers") == 2
    assert value(port, "worker_losses_total") == 1


def test_junk_and_idle_connections_on_the_metrics_port_harm_nothing(cluster, port):
    cluster.start("--metrics", f"127.0.0.1:{port}")
    descriptors = Path(f"/proc/{cluster.coordinator.process.pid}/fd")
    before = len(list(descriptors.iterdir()))
    junk = [
        random.Random(1).randbytes(100_000),
        b"GET /metrics HTTP/1.1\r\nX: " + b"a" * 1_000_000,
        b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n",
        b"GET /metrics HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\n",
        b"GET /metrics HTTP/1.1\r\n\r\n" * 1000,
        b"GET /other HTTP/1.1\r\n\r\n",
        b"GET /met",
    ]
    with contextlib.ExitStack() as stack:
        connections = []
        for data in [b""] * 30 + junk * 4:
            connections.append(socket.create_connection(("127.0.0.1", port), WAIT_LIMIT))
            stack.enter_context(connections[-1])
            with contextlib.suppress(ConnectionError):
                connections[-1].sendall(data)
        assert "rankwire_calls_total" in page(port)
        assert len(list(descriptors.iterdir())) <= before + 20
        assert connections[0].recv(1) == b""
    wait_until(lambda: len(list(descriptors.iterdir())) <= before)
    cluster.job("vision", "train")
    assert value(port, "workers", state="RUNNING") == 1
    assert len(cluster.coordinator.log.splitlines()) <= 2, cluster.coordinator.log


@pytest.mark.slow
def test_a_request_that_never_ends_is_cut_off(cluster, port):
    cluster.start("--metrics", f"127.0.0.1:{port}")
    with socket.create_connection(("127.0.0.1", port), WAIT_LIMIT) as connection:
        connection.sendall(b"GET /met")
        assert connection.recv(1) == b""


def test_a_forked_child_does_not_keep_the_metrics_port(cluster, port):
    (parent,) = cluster.start().job("vision", "a", env={"RANKWIRE_METRICS": f"127.0.0.1:{port}"})
    parent.do("fork-and-linger")
    parent.signal(signal.SIGKILL)
    parent.wait()
    with pytest.raises(ConnectionRefusedError):
        page(port)


def test_a_taken_port_or_a_bad_path_stops_the_start_with_the_remedy(tmp_path):
    start = ("coordinator", "--listen", "127.0.0.1:0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = rankwire(*start, "--metrics", f"127.0.0.1:{taken.getsockname()[1]}")
    assert done.returncode != 0
    assert "Address already in use: give metrics, --metrics or RANKWIRE_METRICS" in done.stderr
    done = rankwire(*start, "--audit-log", tmp_path / "missing/audit.jsonl")
    assert done.returncode != 0
    assert "No such file or directory: give audit_log, --audit-log or RANKWIRE_AUDIT" in done.stderr
