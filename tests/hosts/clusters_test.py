"""What clusters do to a job: late names, Services, `localhost` for rank 0, and no home."""

import re
import signal
import sys
from pathlib import Path

import pytest
from support.command import binary, wait_until, worker
from support.network import ask_all

PROXY = """
import contextlib, socket, sys, threading
def relay(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
server = socket.create_server(("", 29500))
print("ready", flush=True)
while True:
    near = server.accept()[0]
    try:
        far = socket.create_connection((sys.argv[1], 29500))
    except OSError:
        near.close()
        continue
    for ends in ((near, far), (far, near)):
        threading.Thread(target=relay, args=ends).start()
"""


def after_mounts(mounts):
    return ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]


def join(workers, masters):
    for rank, (each, master) in enumerate(zip(workers, masters, strict=True)):
        assert each.ask(f"set rank={rank} world_size={len(workers)} master={master}:29500") == "OK"
        each.tell("start")
    assert [each.read() for each in workers] == ["OK"] * len(workers)
    assert ask_all(workers, "call 0 whoami") == ["OK worker0"] * len(workers)
    addresses = re.findall(r"@([\d.]+):", workers[0].ask("table"))
    assert ask_all(workers, "shutdown") == ["OK"] * len(workers)
    return addresses


def launcher(node, master):
    run = [binary("cli/rankwire"), "run", "--nnodes=2", f"--node_rank={node}"]
    program = ["sh", "-c", 'echo $MASTER_ADDR; exec "$@"', "sh"]
    return [*run, f"--master_addr={master}", *program, *worker("start", "table", "shutdown")]


def assert_direct(launchers, hosts, master_addr=None):
    for node, each in enumerate(launchers):
        assert each.finish() == 0, each.log
        assert f"[{node}] {master_addr or hosts[0].address}\n" in each.output
        assert re.findall(r"@([\d.]+):", each.output) == [host.address for host in hosts[:2]]


def test_rank_zero_waits_for_its_name_and_a_typo_is_named(hosts, tmp_path):
    names = tmp_path / "names"
    names.touch()
    (tmp_path / "switch").write_text("hosts: files\n")
    own = after_mounts(
        f"mount --bind {names} /etc/hosts; mount --bind {tmp_path}/switch /etc/nsswitch.conf"
    )
    launchers = [hosts[node].start(*own, *launcher(node, "head")) for node in range(2)]
    lone = hosts[0].start(*own, *worker("set master=head:29501", "start", "shutdown"))
    stopped = hosts[0].start(*own, *launcher(0, "haed"))
    typo = hosts[0].start(*own, *worker())
    assert typo.ask("set master=haed:29502 join_timeout=0.3") == "OK"
    assert 'cannot resolve the host name "haed"' in typo.ask("start")
    wait_until(lambda: '"haed"' in stopped.log and '"head"' in launchers[0].log)
    stopped.popen.terminate()
    assert stopped.finish() == 128 + signal.SIGTERM
    names.write_text(f"{hosts[0].address} head\n")
    assert_direct(launchers, hosts, "head")
    assert lone.finish() == 0, lone.output


def test_a_job_forms_behind_a_service(hosts):
    service = hosts[2].address
    assert hosts[2].start(sys.executable, "-c", PROXY, hosts[0].address).read() == "ready"
    workers = [host.start(*worker()) for host in hosts[:2]]
    assert join(workers, [service] * 2) == [host.address for host in hosts[:2]]
    assert [each.finish() for each in workers] == [0, 0]
    debug = ["env", "RANKWIRE_LOG=debug"]
    launchers = [hosts[node].start(*debug, *launcher(node, service)) for node in range(2)]
    assert_direct(launchers, hosts)
    assert f"admitted the launcher at {hosts[1].address}" in launchers[0].log


def test_a_worker_waits_behind_a_service_that_has_no_rank_zero_yet(hosts):
    assert hosts[2].start(sys.executable, "-c", PROXY, hosts[0].address).read() == "ready"
    workers = [host.start(*worker()) for host in hosts[:2]]
    place = f"world_size=2 master={hosts[2].address}:29500 connect_timeout=0.5"
    assert workers[1].ask(f"set rank=1 {place}") == "OK"
    workers[1].tell("start")
    wait_until(lambda: "waiting to join" in workers[1].log)
    assert workers[0].ask(f"set rank=0 {place}") == "OK"
    assert workers[0].ask("start") == workers[1].read() == "OK"


def test_localhost_is_loopback_unless_the_job_spans_hosts(hosts):
    first, second, _ = hosts
    pod = ["env", "KUBERNETES_SERVICE_HOST=192.0.2.254"]
    for variables, places, expected in (
        (["RANK=0"], [first, first, second], [first.address, first.address, second.address]),
        ([], [first, first], ["127.0.0.1"] * 2),
        (["RANK=0", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2"], [first, first], ["127.0.0.1"] * 2),
    ):
        workers = [host.start(*pod, *variables, *worker()) for host in places]
        masters = ["localhost" if host is first else first.address for host in places]
        assert join(workers, masters) == expected
        assert {each.finish() for each in workers} == {0}
    assert_direct(
        [first.start(*launcher(0, "localhost")), second.start(*launcher(1, first.address))], hosts
    )


def test_a_job_and_its_status_need_no_home_and_pass_over_unsafe_folders(hosts, tmp_path):
    if Path(binary("cli/rankwire")).resolve().is_relative_to("/tmp"):
        pytest.skip("it covers /tmp, and the build is there")
    # A temporary folder with no sticky bit is unsafe, and so are a link and an open folder.
    shared, unsafe = tmp_path / "shared", tmp_path / "unsafe"
    for folder in (shared, shared / "rankwire-0-1", unsafe):
        folder.mkdir()
        folder.chmod(0o777 if folder is unsafe else 0o1777)
    (shared / "target").mkdir(0o700)
    (shared / "rankwire-0-0").symlink_to("target")
    homeless = after_mounts(f"mount --bind {shared} /dev/shm; mount --bind {unsafe} /tmp")
    homeless += ["env", "--unset=XDG_CONFIG_HOME", "HOME=/proc", binary("cli/rankwire")]
    status = '"$@" && "$0" status'
    program = ["sh", "-c", status, binary("cli/rankwire"), *worker("start", "shutdown")]
    job = hosts[0].start(*homeless, "run", "-n", 1, *program)
    assert job.finish() == 0, job.log
    assert "worker0" in job.output
    assert [*shared.glob("*/*"), *unsafe.iterdir()] == [shared / "rankwire-0-2/secret"]
    doctor = hosts[0].start(*homeless, "doctor")
    doctor.finish()
    assert "by the secret in /dev/shm/rankwire-0-2/secret" in doctor.output
