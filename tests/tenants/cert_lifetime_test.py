"""Certificates that last a few seconds: a renewal fails nothing, and an expiry ends everything."""

import os
import socket
import ssl
import time

import grpc
import pytest
from support.certificates import P256, WORKER, mount, openssl, root
from support.cluster import Cluster, together
from support.command import PATIENCE, rankwire, wait_until, without_notices, worker

# Their processes must start within a certificate's short life.
pytestmark = pytest.mark.alone

COORDINATOR = "spiffe://example.org/coordinator"
CLIENT = "spiffe://example.org/tenant/vision/job/train/client"
RENEW = "/rankwire.v1.Pass/Renew"

# Seconds: for processes to start, for gRPC to read new files, and from an expiry to a cancellation.
# Raise the first on a machine that is overloaded.
SETUP = int(os.environ.get("CERT_TEST_SETUP", "2"))
REFRESH = 3
CANCELLATION = 2


def ending_in(seconds):
    return int(time.time()) + 1 + seconds


def outlast(end):
    """The clock is the condition: whatever an expiry at `end` cancels has been cancelled."""
    wait_until(lambda: time.time() > end + CANCELLATION)


@pytest.fixture
def ca(tmp_path):
    return root(tmp_path)


@pytest.fixture
def site(tmp_path):
    with Cluster(tmp_path, secret=True) as made:
        yield made


@pytest.fixture
def master():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def connect(address, certs):
    files = [(certs / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")]
    options = [
        ("grpc.ssl_target_name_override", "train.vision.rankwire"),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def invoke(channel, function, *metadata):
    """A future of the reply to an empty message."""
    method = channel.unary_unary("/paddle.distributed.RpcBaseService/InvokeRpc")
    return method.future(b"\n\0", PATIENCE, (("rankwire-function", function), *metadata))


def renew(address, certs, token):
    with connect(address, certs) as channel:
        return channel.unary_unary(RENEW).future(b"", PATIENCE, [token]).code()


def presents(address, holder, certs):
    context = ssl.create_default_context(cafile=certs / "ca.crt")
    context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
    context.set_alpn_protocols(["h2"])
    host, port = address.split(":")
    with (
        socket.create_connection((host, int(port)), PATIENCE) as plain,
        context.wrap_socket(plain, server_hostname="train.vision.rankwire") as tls,
    ):
        return tls.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(holder.certificate)


def keep_busy(first, second):
    """Short calls, one long call and a barrier, all under way until `finish_work`."""
    second.do("traffic 0")
    first.do("begin 1 hold")
    first.do("aside barrier")
    wait_until(lambda: second.do("holding") == "1")


def finish_work(first, second):
    assert first.do("busy") == "yes"
    second.do("barrier")
    first.do("outcome")
    second.do("release")
    assert first.do("result") == "released"
    second.do("quiet")
    assert together([first, second], "states") == ["RUNNING RUNNING"] * 2


def end_cleanly(*workers):
    """Unlike a kill, this lets a sanitizer look for leaks."""
    for each in workers:
        each.process.stdin.close()
    assert [each.wait() for each in workers] == [0] * len(workers)


def test_a_renewal_fails_no_call_barrier_or_launcher(site, ca, launch, master, tmp_path):
    uris = {"coordinator": COORDINATOR, "worker": WORKER, "client": CLIENT}
    renewed = {name: ca.issue(uri) for name, uri in uris.items()}
    end = ending_in(SETUP + REFRESH)
    certs = {name: ca.issue(uri, end=end).mount(tmp_path / name) for name, uri in uris.items()}
    place = ["-n", 1, "--nnodes", 2, "--master", master, "--certs", certs["worker"]]
    program = worker("start", "on 0 wait", "barrier", "shutdown")
    nodes = [launch(*place, "--node-rank", rank, *program) for rank in (0, 1)]
    site.start("--certs", certs["coordinator"])
    first, second = site.job("vision", "train", 2, certs=certs["worker"])
    keep_busy(first, second)
    address = second.do("address")
    token = ("rankwire-pass-bin", os.urandom(16))
    with connect(address, certs["client"]) as old:
        long_call = invoke(old, "hold", token)
        wait_until(lambda: second.do("holding") == "2")
        nodes[1].await_output("OK")

        for name, holder in renewed.items():
            holder.mount(certs[name])
        assert renew(address, certs["client"], token) == grpc.StatusCode.OK
        with connect(address, certs["client"]) as new:
            while time.time() <= end + CANCELLATION:
                assert invoke(new, "whoami").result() == b"\n\7worker1"
                time.sleep(0.02)

        finish_work(first, second)
        assert long_call.result() == b"\n\10released"
    together([first, second], "shutdown")
    end_cleanly(first, second)
    assert [node.finish() for node in nodes] == [0, 0], [node.log for node in nodes]
    assert without_notices(first.log + second.log) == ""


def test_an_expiry_ends_an_identitys_calls_in_both_directions(site, ca, tmp_path):
    lasting = ca.issue().mount(tmp_path / "lasting")
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    stays = site.worker("vision", "train", 0, 2, certs=lasting)
    end = ending_in(SETUP)
    expires = site.worker("vision", "train", 1, 2, certs=ca.issue(end=end).mount(tmp_path / "w"))
    client = ca.issue(CLIENT, end=end).mount(tmp_path / "client")
    for command in ("set heartbeat_timeout=2", "start"):
        together([stays, expires], command)
    stays.do("begin 1 hold")
    expires.do("begin 0 hold")
    expires.do("aside barrier")
    address = stays.do("address")
    token = ("rankwire-pass-bin", os.urandom(16))
    with connect(address, client) as channel:
        long_call = invoke(channel, "hold", token)
        wait_until(lambda: together([stays, expires], "holding") == ["2", "1"])
        assert renew(address, lasting, token) == grpc.StatusCode.NOT_FOUND

        assert long_call.code() == grpc.StatusCode.UNAUTHENTICATED
        assert time.time() > end
        for failed in (long_call, invoke(channel, "whoami")):
            assert "the caller's certificate expired on" in failed.details()

    assert "certificate expired on" in expires.ask("outcome")
    assert "expired" in expires.ask("result")
    assert f"the server at {expires.do('address')} has expired" in stays.ask("result")
    wait_until(lambda: together([stays, expires], "holding") == ["0", "0"])
    wait_until(lambda: stays.do("states") == "RUNNING LOST")
    end_cleanly(stays, expires)


@pytest.mark.slow
def test_an_expired_coordinator_is_left_and_named(site, ca, tmp_path):
    certs = ca.issue().mount(tmp_path / "worker")
    site.start("--certs", ca.issue(COORDINATOR, end=ending_in(SETUP)).mount(tmp_path / "c"))
    first, _ = site.job("vision", "train", 2, certs=certs)
    left = first.ask("barrier")
    late = site.worker("vision", "train", certs=certs).ask("start")
    doctor = rankwire("doctor", "--certs", certs, "--coordinator", site.address).stdout
    for message in (left, late, doctor):
        assert f"the certificate of the server at {site.address} has expired" in message


@pytest.mark.slow
def test_a_key_that_stops_matching_after_the_start_is_named(site, ca, tmp_path):
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    holder = ca.issue()
    late = site.worker("vision", "train", certs=holder.mount(tmp_path / "worker"))
    late.do("create")
    mount(tmp_path / "worker", {**holder.files(), "tls.key": openssl(*P256)})
    time.sleep(REFRESH)  # Nothing shows when gRPC has read the files.
    assert "tls.key does not match" in late.ask("start")


@pytest.mark.slow
def test_rolling_the_authority_over_fails_no_call(site, ca, tmp_path):
    successor = root(tmp_path, "/CN=successor")
    uris = {"coordinator": COORDINATOR, "worker": WORKER}
    new = {name: successor.issue(uri) for name, uri in uris.items()}
    end = ending_in(SETUP + 3 * REFRESH)
    old = {name: ca.issue(uri, end=end) for name, uri in uris.items()}
    certs = {name: holder.mount(tmp_path / name) for name, holder in old.items()}
    site.start("--certs", certs["coordinator"])
    first, second = site.job("vision", "train", 2, certs=certs["worker"])
    keep_busy(first, second)

    both = ca.root + successor.root
    for holders, trusted in ((old, both), (new, both), (new, successor.root)):
        for name, holder in holders.items():
            holder.mount(certs[name], trusted)
        settled = time.time() + REFRESH
        while time.time() < settled:
            done = site.command("status", "--certs", certs["worker"])
            assert done.returncode == 0, done.stderr
            time.sleep(0.2)
    outlast(end)
    assert presents(site.address, new["coordinator"], certs["worker"])
    finish_work(first, second)
    stranger = ca.issue().mount(tmp_path / "stranger", both)
    assert "rejects our certificate" in site.worker("vision", "train", certs=stranger).ask("start")


@pytest.mark.slow
def test_streams_outlive_the_connection_age_and_a_kill_is_still_seen_at_once(site, ca, tmp_path):
    """The age is a quarter of what is left of the certificate that a server starts with."""
    uris = {"coordinator": COORDINATOR, "worker": WORKER}
    end = ending_in(SETUP + REFRESH)
    certs = {name: ca.issue(uri, end=end).mount(tmp_path / name) for name, uri in uris.items()}
    site.start("--certs", certs["coordinator"])
    workers = site.job("vision", "train", 3, "set heartbeat_timeout=600", certs=certs["worker"])
    first, second, third = workers
    for name, uri in uris.items():
        ca.issue(uri).mount(certs[name])
    second.do("traffic 0")
    first.do("begin 2 hold")
    wait_until(lambda: third.do("holding") == "1")

    def sockets():
        folder = f"/proc/{first.process.pid}/fd"
        return len(os.listdir(folder))

    before = sockets()
    outlast(end)
    for address in (site.address, first.do("address")):
        with connect(address, certs["worker"]) as channel:
            states = []
            grpc.channel_ready_future(channel).result(PATIENCE)
            channel.subscribe(states.append)
            wait_until(lambda seen=states: grpc.ChannelConnectivity.IDLE in seen)
    wait_until(lambda: sockets() <= before)
    third.process.kill()
    assert first.ask("result").startswith("WORKER_LOST [2]")
    assert second.ask("barrier").startswith("WORKER_LOST [2]")
    second.do("quiet")
    end_cleanly(first, second)
