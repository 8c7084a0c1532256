"""Revocation lists and the removal of a root, under running jobs."""

import contextlib
import json
import os
import re
import ssl
import time
from pathlib import Path

import grpc
import pytest
from grpc.experimental.session_cache import ssl_session_cache_lru
from support import standard_client
from support.certificates import WORKER, mount, openssl, root
from support.cluster import Cluster, together
from support.command import WAIT_LIMIT, free_addresses, rankwire, wait_until, worker
from support.regions import mappings

COORDINATOR = "spiffe://example.org/coordinator"
ADMIN = "spiffe://example.org/admin"
REVOKED = "has been revoked (serial number {})"
REMOVED = "is from an authority that has been removed from ca.crt"
LIST_JOBS = "/rankwire.v1.Coordinator/ListJobs"
WATCH = "/grpc.health.v1.Health/Watch"
TOKEN = ("rankwire-pass-bin", os.urandom(16))


def serial(holder):
    return openssl("x509", "-noout", "-serial", text=holder.certificate).strip().split("=")[1]


def crl(issuer, *holders, start="20200101000000Z", due="20990101000000Z"):
    """As `openssl ca` writes it."""
    index, config, signer = (issuer.folder / name for name in ("index", "ca.cnf", "crl-signer"))
    rows = (f"R\t491231000000Z\t200101000000Z\t{serial(each)}\tx\t/CN=x\n" for each in holders)
    index.write_text("".join(rows))
    config.write_text(f"[ca]\ndefault_ca=own\n[own]\ndatabase={index}\ndefault_md=default\n")
    signer.write_text(issuer.key + issuer.certificate)
    dates = ("-crl_lastupdate", start, "-crl_nextupdate", due)
    return openssl("ca", "-gencrl", "-config", config, "-keyfile", signer, "-cert", signer, *dates)


def der(pem):
    return ssl.PEM_cert_to_DER_cert(pem.replace("X509 CRL", "CERTIFICATE"))


def mount_with(folder, holder, lists):
    return mount(folder, {**holder.files(), "ca.crl": lists})


def connect(address, certs, *options):
    own = ("grpc.use_local_subchannel_pool", 1)
    return standard_client.connect(address, "train.vision.rankwire", certs, certs, own, *options)


def outcome(channel, method=LIST_JOBS, *metadata):
    call = channel.unary_unary(method).future(b"", WAIT_LIMIT, metadata)
    return f"{call.code().name} {call.details()}"


def try_once(address, certs, *options):
    with connect(address, certs, *options) as channel:
        return outcome(channel)


def watch(channel, *metadata):
    """A call that stays open."""
    call = channel.unary_stream(WATCH)(b"", WAIT_LIMIT, metadata)
    next(call)
    return call


def audited(log, event):
    lines = map(json.loads, log.read_text().split("\n")[:-1])
    return [(each["uri"], each["serial"]) for each in lines if each["event"] == event]


def connections_between(one, other):
    def ends(member):
        sockets = set()
        for each in Path(f"/proc/{member.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # It has been closed meanwhile.
                sockets.add(each.readlink().name)
        tables = Path("/proc/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        return {(row[1][-13:], row[2][-13:]) for row in rows if f"socket:[{row[9]}]" in sockets}

    return len(ends(one) & {pair[::-1] for pair in ends(other)})


@pytest.fixture
def ca(tmp_path):
    return root(tmp_path)


@pytest.fixture
def site(tmp_path):
    with Cluster(tmp_path, secret=True) as made:
        yield made


def test_a_worker_is_cut_off_in_both_directions_by_its_peers_list(site, ca, tmp_path, transport):
    honest, leaked = ca.issue(), ca.issue()
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    stays = site.worker("vision", "train", 0, 2, certs=honest.mount(tmp_path / "honest"))
    goes = site.worker("vision", "train", 1, 2, certs=leaked.mount(tmp_path / "leaked"))
    together([stays, goes], "start")
    stays.do(f"send 1 {2**20}")
    goes.do(f"send 0 {2**20}")
    if (
        os.environ["RANKWIRE_TRANSPORT"] == "grpc"
    ):  # Two carry the streams, and the rest are bulk connections.
        wait_until(lambda: connections_between(stays, goes) > 2)
    else:
        assert len(mappings(stays.process.pid)) > 1
    stays.do("begin 1 hold")
    goes.do("begin 0 hold")
    wait_until(lambda: together([stays, goes], "holding") == ["1", "1"])

    mount_with(tmp_path / "honest", honest, crl(ca, leaked))
    cause = REVOKED.format(serial(leaked))
    assert f"the caller's certificate {cause}" in goes.ask("result")
    assert f"the server at {goes.do('address')} {cause}" in stays.ask("result")
    assert f"the caller's certificate {cause}" in goes.ask("call 0 whoami")
    assert cause in stays.ask("call 1 whoami")
    wait_until(lambda: stays.do("holding") == "0")
    wait_until(lambda: connections_between(stays, goes) == 0)
    wait_until(lambda: len(mappings(stays.process.pid)) <= 1)  # Its own doorbell stays.
    goes.do("release")
    for each in (stays, goes):
        each.process.stdin.close()
    assert (stays.wait(), goes.wait()) == (0, 0)


def test_a_coordinator_ends_all_that_a_revoked_holder_has_and_forgets_nothing(site, ca, tmp_path):
    log, own, folder = tmp_path / "audit", ca.issue(COORDINATOR), tmp_path / "coordinator"
    gone, kept, unseen = (ca.intermediate(f"/CN={name}") for name in ("gone", "kept", "unseen"))
    holders = {
        "leaked": ca.issue(ADMIN),
        "renewed": ca.issue(ADMIN),
        "below-gone": gone.issue(ADMIN),
        "by-kept": kept.issue(ADMIN),
        "honest": kept.issue(ADMIN),
        "by-unseen": unseen.issue(ADMIN),
        "worker": ca.issue(),
    }
    certs = {name: holder.mount(tmp_path / name) for name, holder in holders.items()}
    cause = {name: REVOKED.format(serial(holder)) for name, holder in holders.items()}
    cause["below-gone"] = "an intermediate authority that " + REVOKED.format(serial(gone))
    site.start("--certs", own.mount(folder), "--audit-log", log)
    member = site.worker("vision", "train", 0, 1, certs=certs["worker"])
    member.do("start")
    names = ("leaked", "below-gone", "by-kept")
    sessions = {name: ("grpc.ssl_session_cache", ssl_session_cache_lru(1)) for name in names}
    channels = {name: connect(site.address, certs[name], sessions[name]) for name in names}
    calls = {name: watch(channel) for name, channel in channels.items()}
    extended = watch(channels["leaked"], TOKEN)
    with connect(site.address, certs["renewed"]) as channel:
        assert outcome(channel, "/rankwire.v1.Pass/Renew", TOKEN).startswith("OK")

    lists = [
        crl(ca, holders["leaked"], holders["worker"], gone, start="20210101000000Z"),
        crl(kept, holders["by-kept"]),
        crl(unseen, holders["by-unseen"]),
    ]
    mount_with(folder, own, "".join(lists))
    for name, call in calls.items():
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        assert cause[name] in call.details()
        assert cause[name] in outcome(channels[name])
        assert cause[name] in try_once(site.address, certs[name], sessions[name])
    assert cause["leaked"] in outcome(channels["leaked"], "/rankwire.v1.Pass/Renew", TOKEN)
    wait_until(lambda: cause["worker"] in member.ask("barrier"))
    assert cause["worker"] in site.worker("vision", "train", certs=certs["worker"]).ask("start")

    forged = crl(root(tmp_path), holders["honest"], holders["renewed"])
    mount_with(folder, own, crl(ca) + forged + lists[0][:100])
    for warning in ("cut short", "list 1 .* is older", "list 2 .* is signed by no authority"):
        wait_until(lambda text=warning: re.search(text, site.coordinator.log))
    for name in (*names, "by-unseen"):
        assert cause[name] in try_once(site.address, certs[name])
    for name in ("honest", "renewed"):
        assert try_once(site.address, certs[name]).startswith("OK")
    assert extended.is_active()
    for channel in channels.values():
        channel.close()

    wait_until(lambda: (ADMIN, serial(holders["by-unseen"])) in audited(log, "refused"))
    assert audited(log, "joined") == [(WORKER, serial(holders["worker"]))]
    assert (WORKER, serial(holders["worker"])) in audited(log, "refused")
    assert audited(log, "renewed") == [(ADMIN, serial(holders["renewed"]))]


def test_replacing_an_authority_ends_only_what_was_not_renewed(site, ca, tmp_path):
    log, successor = tmp_path / "audit", root(tmp_path, "/CN=successor")
    both = ca.root + successor.root
    own = ca.issue(COORDINATOR).mount(tmp_path / "coordinator", both)
    site.start("--certs", own, "--audit-log", log)
    certs = ca.issue().mount(tmp_path / "worker", both)
    env = {"RANKWIRE_AUDIT_LOG": str(log)}
    first, second = site.job("vision", "train", 2, certs=certs, env=env)
    first.do("begin 1 hold")
    wait_until(lambda: second.do("holding") == "1")
    leaked = ca.issue(ADMIN).mount(tmp_path / "leaked", both)
    session = ("grpc.ssl_session_cache", ssl_session_cache_lru(1))
    with connect(site.address, leaked, session) as channel:
        call = watch(channel)
        renewed = successor.issue()
        renewed.mount(certs, both)
        wait_until(lambda: len(audited(log, "renewed")) >= 3)
        successor.issue(COORDINATOR).mount(own)
        assert REMOVED in call.details()
        assert REMOVED in outcome(channel)
    assert not try_once(site.address, leaked, session).startswith("OK")

    successor.issue().mount(certs)
    wait_until(lambda: len(audited(log, "renewed")) >= 6)
    together([first, second], "barrier")
    second.do("release")
    assert first.do("result") == "released"
    assert {uri for uri, _ in audited(log, "refused")} == {ADMIN}


def test_every_form_of_a_list_is_read_and_a_bad_one_stops_nothing(site, ca, tmp_path):
    own = ca.issue(ADMIN)
    certs = own.mount(tmp_path / "certs")
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    listed, empty = crl(ca, own), crl(ca)
    windows = [text.replace("\n", "\r\n").encode("utf-8-sig") for text in (empty, listed)]
    tampered = der(listed)[:-1] + bytes([der(listed)[-1] ^ 1])
    for content, revoked, warning in [
        (der(empty) + der(listed), True, None),
        (b"".join(windows), True, None),
        (f"Revoked:\n{empty.strip()}{listed}".encode(), True, None),
        (crl(ca, own, due="20200102000000Z").encode(), True, "due to be replaced on 2020-01-02"),
        ((listed + empty[:90]).encode(), True, "cut short"),
        (empty.encode(), False, None),
        (der(listed)[:90], False, "cut short"),
        (b"", False, "cut short"),
        (listed.encode("utf-16"), False, "UTF-16"),
        (tampered, False, "signed by no authority"),
        (b" " * 2**21, False, "at most 1 MiB"),
    ]:
        (certs / "ca.crl").write_bytes(content)
        done = rankwire("status", "--list", "--certs", certs, "--coordinator", site.address)
        assert (done.returncode, REVOKED.format(serial(own)) in done.stderr) == (revoked, revoked)
        assert ("stays revoked" in done.stderr) == bool(warning), done.stderr
        assert (warning or "") in done.stderr

    (certs / "ca.crl").write_text(listed)
    done = rankwire("doctor", "--certs", certs)
    assert (done.returncode, f"tls.crt {REVOKED.format(serial(own))}" in done.stdout) == (1, True)


@pytest.mark.slow
def test_a_revoked_coordinator_is_left_and_named(site, ca, tmp_path):
    leaked, honest = ca.issue(COORDINATOR), ca.issue()
    site.start("--certs", leaked.mount(tmp_path / "coordinator"))
    first, _ = site.job("vision", "train", 2, certs=honest.mount(tmp_path / "worker"))
    certs = mount_with(tmp_path / "worker", honest, crl(ca, leaked))
    for message in (first.ask("barrier"), site.worker("vision", "train", certs=certs).ask("start")):
        assert REVOKED.format(serial(leaked)) in message


@pytest.mark.slow
def test_a_renewed_coordinator_outlives_the_revocation_of_its_old_certificate(site, ca, tmp_path):
    """The workers renew nothing, so only the list can make them ask for its new one."""
    old, honest = ca.issue(COORDINATOR), ca.issue()
    site.start("--certs", old.mount(tmp_path / "coordinator"))
    workers = site.job("vision", "train", 2, certs=honest.mount(tmp_path / "worker"))
    ca.issue(COORDINATOR).mount(tmp_path / "coordinator")
    certs = mount_with(tmp_path / "worker", honest, crl(ca, old))
    wait_until(
        lambda: not rankwire("status", "--certs", certs, "--coordinator", site.address).returncode
    )
    cancelled_by = time.monotonic() + 8
    while time.monotonic() < cancelled_by:
        together(workers, "barrier")


@pytest.mark.slow
@pytest.mark.parametrize("revoked", [0, 1])
def test_a_launchers_link_ends(launch, ca, tmp_path, revoked):
    holders = [ca.issue(), ca.issue()]
    place = ["-n", 1, "--nnodes", 2, "--master", free_addresses(1)[0]]
    folders = [holder.mount(tmp_path / f"node{rank}") for rank, holder in enumerate(holders)]
    nodes = [
        launch(*place, "--node-rank", rank, "--certs", certs, *worker("start", "address", "wait"))
        for rank, certs in enumerate(folders)
    ]
    nodes[1].await_output("OK")
    other = 1 - revoked
    mount_with(folders[other], holders[other], crl(ca, holders[revoked]))
    wait_until(lambda: REVOKED.format(serial(holders[revoked])) in nodes[1].log)
    assert nodes[1].wait() == 1
    wait_until(lambda: "lost the launcher of node 1" in nodes[0].log)


@pytest.mark.slow
def test_an_intermediates_expiry_ends_open_calls(site, ca, tmp_path):
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    brief = ca.intermediate("/CN=brief", end=int(time.time()) + 4)
    with connect(site.address, brief.issue(ADMIN).mount(tmp_path / "admin")) as channel:
        assert "is from an authority that expired on" in watch(channel).details()
        assert "is from an authority that expired on" in outcome(channel)
