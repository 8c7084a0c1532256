"""`rankwire dashboard` over plain HTTP, and as a slow test in a browser."""

import json
import re
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.command import WAIT_LIMIT, rankwire, tool, wait_until
from support.dashboard import Dashboard, request
from support.mock_coordinator import MockCoordinator, worker_status

PAGE = Path(__file__).parents[2] / "cli/dashboard"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (
        Cluster(tmp_path_factory.mktemp("dashboard"), secret=True) as processes,
        MockCoordinator(workers=[worker_status(0, "confidential")]) as mock,
    ):
        yield Dashboard(processes, *mock.flags), mock


def test_it_serves_the_files_of_the_page_and_the_status_under_a_strict_policy(served):
    page, mock = served
    expected = {name: (PAGE / name).read_text() for name in ("page.css", "page.js")}
    expected[""] = (PAGE / "page.html").read_text()
    expected["status"] = rankwire("status", "--json", *mock.flags).stdout
    for name, text in expected.items():
        status, headers, body = request(page.port, page.root + name)
        assert (status, body) == (200, text)
        assert headers["Content-Security-Policy"].startswith("default-src 'none'; ")
        assert not re.search(r"unsafe|http|\*", headers["Content-Security-Policy"])
        assert (headers["Referrer-Policy"], headers["Cache-Control"]) == ("no-referrer", "no-store")
    for name in ("page", "../", "status/", "stack", "stack?%", "stack?worker=nobody"):
        assert page.get(name)[0] == 404


def test_nothing_is_served_without_the_whole_token(served):
    page, _ = served
    token = page.root.strip("/")
    assert re.fullmatch("[0-9a-f]{32}", token)
    for root in ("/", f"/{token[:-1]}/", f"/{token[:-1]}x/", f"/x{token[1:]}/", f"/{token}0/"):
        for name in ("", "page.js", "status", "stack?worker=confidential", f"?{token}"):
            status, _, text = request(page.port, root + name)
            assert (status, text) == (403, "open the whole URL that `rankwire dashboard` printed")


def test_only_get_requests_for_a_loopback_host_are_served(served):
    page, _ = served
    path = page.root + "status"
    for host in ("localhost", "localhost:9000", "127.0.0.1:1", "[::1]:80"):
        assert request(page.port, path, Host=host)[0] == 200
    for host in ("", "other.test", f"127.0.0.1.other.test:{page.port}", "localhost.test"):
        assert request(page.port, path, Host=host)[0] == 403
    assert request(page.port, path, "POST")[0] == 501


def test_it_listens_on_loopback_alone(served):
    page, _ = served
    descriptors = Path(f"/proc/{page.server.process.pid}/fd")
    ours = subprocess.run(["ls", "-l", descriptors], capture_output=True, text=True, check=False)
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [
        line.split() for each in tables if each.exists() for line in each.read_text().splitlines()
    ]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours.stdout]
    (loopback,) = struct.unpack("I", socket.inet_aton("127.0.0.1"))
    assert listening == [f"{loopback:08X}:{page.port:04X}"]


def test_a_port_that_is_taken_or_is_none_is_named(served):
    page, mock = served
    for port, status in ((page.port, 1), (65536, 2), ("http", 2)):
        done = rankwire("dashboard", *mock.flags, "--port", port)
        assert (done.returncode, done.stdout) == (status, "")
        assert str(port) in done.stderr
        assert "--port" in done.stderr


def test_a_request_that_waits_holds_up_no_other_and_may_lose_its_connection(served):
    page, mock = served
    mock.answering.clear()
    asked = mock.asked
    with socket.create_connection(("127.0.0.1", page.port), WAIT_LIMIT) as waiting:
        waiting.sendall(f"GET {page.root}status HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        wait_until(lambda: mock.asked > asked)
        assert page.get("page.js")[0] == 200
        assert not select.select([waiting], [], [], 0)[0]
        # So many connections make the server close the oldest, whose answer is under way.
        idle = [socket.create_connection(("127.0.0.1", page.port)) for _ in range(16)]
        assert waiting.recv(1) == b""
    mock.answering.set()
    for each in idle:
        each.close()
    assert page.get("status")[0] == 200


def test_it_keeps_to_its_job_and_finds_it_again(cluster):
    (worker,) = cluster.start().job("vision", "train")
    flags = ["--coordinator", cluster.address, *cluster.flags("observer", "vision")]
    page, other = Dashboard(cluster, *flags), Dashboard(cluster, *flags)
    assert page.root != other.root
    other.server.signal(signal.SIGINT)
    assert other.server.wait() == 0

    cluster.job("vision", "evaluate")
    assert json.loads(page.get("status")[1])["job"] == "train"
    assert page.get("stack?worker=worker0")[0] == 200
    assert cluster.command("remove", "--tenant", "vision", "--job", "train").returncode == 0
    assert page.get("status")[0] == 404
    worker.kill()
    cluster.job("vision", "train")
    assert page.get("status")[0] == 200


@pytest.mark.slow
def test_in_a_browser(plain):
    """On a network that has only loopback."""
    try:
        driver = tool("chromedriver")
    except subprocess.CalledProcessError:
        pytest.skip("needs a browser: sudo apt-get install chromium chromium-driver")
    tests = Path(__file__).with_name("dashboard_in_browser.py")
    pytest_there = (plain.executable, "-m", "pytest", "-p", "no:cacheprovider")
    plain.with_folder(Path(__file__).parents[2]).run(
        *pytest_there, tests, env={"CHROMEDRIVER": driver}
    )
