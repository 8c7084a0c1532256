"""The examples of docs/command.md."""

import json
import os

import pytest
from support.command import binary, wait_until
from support.manual import shown
from support.terminal import Terminal, assert_shows, dialogue

PAGE = "docs/command.md"


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    """A coordinator at head:29777 with two jobs, and the folders `admin` and `worker`."""
    with Terminal(tmp_path_factory.mktemp("tenants")) as terminal:
        terminal.make_authority()
        terminal.start(listen="127.0.0.1:29777")
        terminal.job("speech", "train")
        terminal.job("vision", "train", 2)
        (terminal.folder / "admin").symlink_to(terminal.certs("admin"))
        (terminal.folder / "worker").symlink_to(terminal.certs("worker", "vision", "train"))
        yield terminal


@shown(PAGE, block="-- ./hello")
def test_run(terminal, block):
    ((line, output),) = dialogue(block)
    assert sorted(terminal.enter(line).splitlines()) == sorted(output.splitlines())


@shown(PAGE, block="--max-restarts 1")
def test_a_restart(terminal, block):
    terminal.replay(block, status=3)


@shown(PAGE, block="--nnodes 2")
def test_several_hosts(terminal, block):
    launchers = [terminal.begin(line) for line in block.splitlines()]
    for launcher, rank in zip(launchers, (0, 2), strict=True):
        assert launcher.wait() == 0, launcher.log
        assert f"[{rank}] hello, worker{rank}\n" in launcher.log


@shown(PAGE, call="$ rankwire call", status="$ rankwire status\n")
def test_call_and_status(terminal, call, status):
    workers = terminal.start(listen="127.0.0.1:29777").job("default", "default", 2)
    request = os.urandom(100_000)
    (terminal.folder / "request.bin").write_bytes(request)
    for line, output in dialogue(call):
        # Only on a terminal is the last line ended.
        assert terminal.enter(line) == output.removesuffix("\n")
    assert (terminal.folder / "reply.bin").read_bytes() == request

    workers[1].kill()
    extra = terminal.worker("default", "default", env={"RANKWIRE_JOIN_RUNNING": "1"})
    extra.do("set name=extra")
    extra.tell("start")
    wait_until(lambda: "1 LOST; 1 waiting" in terminal.enter("rankwire status"))
    terminal.replay(status)


@shown(PAGE, evict="$ rankwire evict", dashboard="$ rankwire dashboard")
def test_evict_and_dashboard(terminal, evict, dashboard):
    terminal.start(listen="127.0.0.1:29777").job("default", "default", 2)
    terminal.replay(evict)
    ((line, output),) = dialogue(dashboard)
    assert_shows(output, terminal.serve(line, ready="http.*\n").log)


@shown(PAGE, block="$ rankwire coordinator")
def test_coordinator(terminal, block):
    terminal.make_authority()
    (terminal.folder / "coordinator").symlink_to(terminal.certs("coordinator"))
    (terminal.folder / "coordinator.ini").write_text("[tenant vision]\njobs = 8\n")
    ((line, output),) = dialogue(block)
    assert terminal.serve(line).log == output


@shown(PAGE, table="2 jobs", job='"candidates"', jobs='{"jobs"', remove="$ rankwire remove")
def test_lists_and_remove(tenants, table, job, jobs, remove):
    tenants.replay(table)
    ((status, _),) = dialogue(table)
    assert_shows(
        json.dumps(json.loads(job)), tenants.enter(f"{status} --json --tenant speech")[:-1]
    )
    tenants.replay(remove)
    assert json.loads(tenants.enter(f"{status} --json --list")) == json.loads(jobs)


@shown(PAGE, block="$ rankwire doctor")
def test_doctor(tenants, block):
    """The double of the driver stands in for whatever this host has."""
    block = block.replace("in 89 days", "in ... days")
    tenants.replay(block, status=1, LD_LIBRARY_PATH=binary("tests/doubles"))
