"""Where workers can share memory, and that gRPC carries on where they cannot."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from support.cluster import Worker
from support.command import WAIT_LIMIT, wait_until, without_wait_logs
from support.regions import (
    KIB,
    MIB,
    addresses,
    in_place,
    mappings,
    payload_worker,
    regions,
    send_payloads,
    start,
)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run as other users")
BARE_DEV = (
    "cd /dev && mount -t tmpfs none /dev && touch /dev/urandom"
    " && mount --no-canonicalize --bind urandom /dev/urandom"
)


def require(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}: install util-linux")
    probe = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_LIMIT, check=False)
    if probe.returncode != 0:
        pytest.skip(f"cannot make the namespace: {probe.stderr.strip()}")


def pair(host, first=(), second=()):
    """Two workers that have yet to start, each under the command that is given for it."""
    return [
        host.worker("default", "job", rank, 2, program=[*prefix, *payload_worker()])
        for rank, prefix in enumerate((first, second))
    ]


def call_both_ways(workers):
    """Returns where a large payload arrived in each."""
    found = []
    for rank, caller in enumerate(reversed(workers)):
        assert caller.do(f"call {rank} echo ping") == "ping"
        found.append(send_payloads(caller, rank, "keep", MIB, [1]))
    return found


def assert_on_grpc(workers, pids=None):
    call_both_ways(workers)
    for pid in pids or [each.process.pid for each in workers]:
        wait_until(lambda pid=pid: all(len(span) < MIB for span, _ in mappings(pid)))
    for each in workers:
        assert "warning" not in without_wait_logs(each.log)


def assert_sharing(workers):
    for each, found in zip(workers, call_both_ways(workers), strict=True):
        assert in_place(each, found) == [True]


def test_one_worker_that_asks_for_grpc_gets_it_both_ways(host):
    workers = pair(host, second=["env", "RANKWIRE_TRANSPORT=grpc"])
    assert_on_grpc(start(workers))
    assert not regions(workers[1].process.pid)


@pytest.mark.parametrize(
    "mount",
    ["mount -t tmpfs -o size=64m none /dev/shm", BARE_DEV],
    ids=["64 MiB", "none"],
)
def test_a_container_needs_no_room_in_dev_shm(host, mount):
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    require(*unshare, mount)
    holder = host.spawn([*unshare, f"{mount} && exec cat"], Worker)
    assert holder.ask("ready") == "ready"
    enter = ["nsenter", f"--target={holder.process.pid}", "--user", "--mount"]
    enter.append("--preserve-credentials")
    workers = start(pair(host, enter, enter))
    assert_sharing(workers)
    assert in_place(workers[0], send_payloads(workers[1], 0, "check", 65 * MIB, [2])) == [True]
    assert not list(Path(f"/proc/{holder.process.pid}/root/dev").glob("shm/*"))


# With the outer /proc the inner worker finds the outer's regions, but its own cannot be found.
@pytest.mark.parametrize("proc", [[], ["--mount-proc"]], ids=["outer /proc", "own /proc"])
def test_workers_in_separate_pid_namespaces_use_grpc(host, proc):
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    unshare = ["unshare", *user, "--pid", "--kill-child", *proc]
    require(*unshare, "true")
    outer, inner = start(pair(host, second=unshare))
    child = Path(f"/proc/{inner.process.pid}/task/{inner.process.pid}/children").read_text()
    assert_on_grpc([outer, inner], [outer.process.pid, int(child)])


@needs_root
@pytest.mark.parametrize("users", [(0, 61001), (61001, 61002)], ids=["root", "neither root"])
def test_workers_of_two_users_use_grpc(host, users):
    workers = pair(host)
    for each, user in zip(workers, users, strict=True):
        each.do(f"become {user}")
    assert_on_grpc(start(workers))


@needs_root
def test_another_user_cannot_open_the_regions(host):
    workers = pair(host)
    for each in workers:
        each.do("become 61001")
    assert_sharing(start(workers))
    stranger = host.spawn(payload_worker(), Worker)
    stranger.do("become 61002")
    paths = regions(workers[0].process.pid)
    assert paths
    for path in paths:
        workers[1].do(f"open {path}")
        assert "Permission denied" in stranger.ask(f"open {path}")
        assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("spare", [4, 64], ids="{} GiB".format)
def test_a_limit_on_address_space_is_left_to_the_program(host, spare):
    workers = start(pair(host))
    pid = workers[1].process.pid
    used = int(Path(f"/proc/{pid}/status").read_text().partition("VmSize:")[2].split()[0]) * KIB
    resource.prlimit(pid, resource.RLIMIT_AS, (used + (spare << 30), resource.RLIM_INFINITY))
    assert_on_grpc(workers)


def test_a_limit_on_the_size_of_files_ends_nobody(host):
    workers = start(pair(host))
    resource.prlimit(workers[1].process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    assert_on_grpc(workers)
    addresses(workers[1].do("held"), [1])
