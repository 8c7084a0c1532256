"""The examples of docs/operations.md, docs/security.md and docs/failover.md."""

import os
import re
import shlex
import shutil

import pytest
from support import certificates
from support.cluster import Worker
from support.command import binary, free_addresses, serving, wait_until, worker
from support.etcd import Etcd
from support.manual import shown
from support.terminal import assert_shows

from tools.dev import pins, toolchain


@shown("docs/operations.md", run="RANKWIRE_METRICS=", scrape="$ curl", event='"event"')
def test_metrics_and_the_audit_log(terminal, run, scrape, event):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    terminal.serve(run.replace("./train", shlex.join(serving())), ready=r"(?s)(OK 127.*){2}")
    terminal.replay(scrape)
    log = terminal.folder / "audit.jsonl"
    assert_shows(event, wait_until(lambda: re.search(r".*worker1.*\n", log.read_text()))[0])


@shown("docs/operations.md", block="$ grpcurl")
def test_health(terminal, block):
    terminal.path.insert(0, toolchain.conda_prefix("grpcurl", pins.GRPCURL) / "bin")
    terminal.make_authority()
    (terminal.folder / "certs").symlink_to(terminal.certs("observer", "vision"))
    alone = terminal.spawn(worker(), Worker)
    alone.do(f"set listen=127.0.0.1:40123 certs={terminal.certs('worker', 'vision', 'train')}")
    alone.do("start")
    terminal.replay(block)


@shown("docs/security.md", block="openssl rand")
def test_a_secret_in_a_variable(terminal, block):
    home = terminal.folder / "home"
    output = terminal.enter(f"{block}rankwire run -n 2 ./hello", XDG_CONFIG_HOME=str(home))
    assert "[1] hello, worker1\n" in output
    assert not home.exists()


@shown("docs/security.md", block="certs init", revoke="certs revoke")
def test_certs(terminal, block, revoke):
    terminal.enter(block)
    assert 'job "train"' in terminal.enter("rankwire run -n 2 --certs worker ./hello")
    terminal.start(listen="127.0.0.1:29777").job("default", "default")
    assert terminal.enter("rankwire call --certs client 0 caller") == "default/default/client/-"
    terminal.enter(f"{revoke}cp ca/ca.crl worker")
    assert "has been revoked" in terminal.enter("! rankwire doctor --certs worker")


@shown("docs/failover.md", start="--etcd-certs", export="export RANKWIRE_COORDINATOR")
def test_failover(cluster, start, export):
    """Every host of the example becomes an address on loopback."""
    heads = free_addresses(2)
    names = f"subjectAltName=IP:{heads[0].partition(':')[0]}"
    authority = certificates.root(cluster.folder)
    holder = authority.sign("/CN=etcd", names, certificates.BOTH_USAGES)
    etcd = Etcd(cluster, 3, certs=holder.mount(cluster.folder / "etcd"))
    (cluster.folder / "coordinator").symlink_to(cluster.certs("coordinator"))
    start = start.replace("/etc/rankwire", str(cluster.folder))
    for number, url in enumerate(etcd.clients, 1):
        start = start.replace(f"https://etcd{number}:2379", url)
    for number, address in enumerate(heads, 1):
        export = export.replace(f"head{number}:29777", address)
    assert not re.search(r"(etcd|head)\d:", start + export)
    assert "0.0.0.0:29777" in start

    path = {"PATH": f"{binary('cli')}:{os.environ['PATH']}"}
    scripts = [f"exec {start.replace('0.0.0.0:29777', address)}" for address in heads]
    coordinators = [cluster.spawn(["sh", "-c", script], env=path) for script in scripts]
    certs = {"RANKWIRE_CERTS": str(cluster.certs("worker", "vision", "train"))}
    member = cluster.spawn(["sh", "-c", f'{export}exec "$0"', *worker()], Worker, env=certs)
    member.do("start")
    assert member.do("add steps 1") == "1"
    (leader,) = wait_until(lambda: [each for each in coordinators if "leading\n" in each.log])
    leader.process.terminate()
    assert member.do("add steps 1") == "2"
