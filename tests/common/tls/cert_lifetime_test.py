"""Certificates that last a few seconds: a renewal fails nothing, and an expiry ends everything."""

import os
import socket
import ssl
import time

import grpc
import pytest
from support.certificates import P256, WORKER, mount, openssl, root
from support.cluster import Cluster, together
from support.command import WAIT_LIMIT, rankwire, wait_until, without_wait_logs, worker

# Their processes must start within a certificate's short life.
pytestmark = pytest.mark.alone

COORDINATOR = "spiffe://example.org/coordinator"
CLIENT = "spiffe://example.org/tenant/vision/job/train/client"
RENEW = "/rankwire.v1.Pass/Renew"

# Seconds: for processes to start, for new files to be read, and from an expiry to a cancellation.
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
    return method.future(b"\n\0", WAIT_LIMIT, (("rankwire-function", function), *metadata))


def renew(address, certs, token):
    with connect(address, certs) as channel:
        return channel.unary_unary(RENEW).future(b"", WAIT_LIMIT, [token]).code()


def presents(address, holder, certs):
    context = ssl.create_default_context(cafile=certs / "ca.crt")
    context.load_cert_chain(certs / "tls.crt", certs / "tls.key")
    context.set_alpn_protocols(["h2"])
    host, port = address.split(":")
    with (
        socket.create_connection((host, int(port)), WAIT_LIMIT) as plain,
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
    assert without_wait_logs(first.log + second.log) == ""


def test_files_whose_modification_time_is_zero_are_used_and_renewed(site, ca, tmp_path):
    def mount_as_in_an_image(holder, name):
        return mount(tmp_path / name, holder.files(), modified=0)

    certs = mount_as_in_an_image(ca.issue(), "worker")
    site.start("--certs", mount_as_in_an_image(ca.issue(COORDINATOR), "coordinator"))
    first, second = site.job("vision", "train", 2, certs=certs)
    assert first.do("call 1 whoami") == "worker1"
    renewed = ca.issue()
    mount_as_in_an_image(renewed, "worker")
    wait_until(lambda: presents(second.do("address"), renewed, certs))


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
def test_a_renewal_whose_key_does_not_match_is_named_and_not_used(site, ca, tmp_path):
    site.start("--certs", ca.issue(COORDINATOR).mount(tmp_path / "coordinator"))
    late = site.worker("vision", "train", certs=ca.issue().mount(tmp_path / "worker"))
    late.do("create")
    mount(tmp_path / "worker", {**ca.issue().files(), "tls.key": openssl(*P256)})
    wait_until(lambda: "tls.key is not the key of" in late.log)
    late.do("start")
