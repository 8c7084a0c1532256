"""Stock clients find and call C workers through a standalone coordinator."""

import json
import re
import subprocess

import pytest
from support.cluster import Cluster
from support.command import WAIT_LIMIT, succeed

SCOPE = ("vision", "train")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Two tenants have a job of the same name."""
    with Cluster(tmp_path_factory.mktemp("clients")) as cluster:
        named = ["--role", "coordinator", "--host", "127.0.0.1"]
        succeed("certs", "issue", "--ca", cluster.ca, *named, "--out", cluster.certs("coordinator"))
        cluster.start()
        cluster.workers = cluster.job(*SCOPE, 2)
        cluster.job("speech", "train")
        yield cluster


@pytest.fixture
def call(client, served):
    def run(worker, function, text="[]", by=("client", *SCOPE), **options):
        return client(served.address, served.certs(*by), worker, function, text, **options)

    return run


def reply(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.removesuffix("\n")


def complaint(done):
    """In lower case and without underscores, since each library spells the codes its own way."""
    assert done.returncode != 0
    assert done.stdout == ""
    return done.stderr.lower().replace("_", "")


def test_the_named_worker_answers(call):
    assert reply(call("worker1", "whoami")) == "worker1"


def test_each_tenant_reaches_its_own_job(call):
    other = ("client", "speech", "train")
    assert reply(call("worker0", "caller", by=other)) == "speech/train/client/-"
    assert "no worker named worker1" in complaint(call("worker1", "whoami", by=other))


def test_a_refusal_prints_its_status(call):
    text = complaint(call("worker0", "whoami", by=("observer", *SCOPE)))
    assert "permissiondenied" in text
    assert "observer role" in text


def test_a_coordinator_without_the_expected_name_is_not_trusted(call):
    text = complaint(call("worker0", "whoami", name="elsewhere.test"))
    assert re.search("certificate|verification", text), text


@pytest.fixture(params=["coordinator", "worker"])
def grpcurl(request, grpcurl_folder, served):
    """Runs grpcurl against one of the two, with no .proto file."""
    certs = served.certs("client", *SCOPE)
    flags = ["-cacert", certs / "ca.crt", "-cert", certs / "tls.crt", "-key", certs / "tls.key"]
    if request.param == "coordinator":
        flags += [served.address]
    else:
        flags += ["-servername", "train.vision.rankwire", served.workers[0].do("address")]

    def run(*args):
        command = [grpcurl_folder / "grpcurl", *flags, *args]
        options = {"capture_output": True, "text": True, "timeout": WAIT_LIMIT, "env": {}}
        return reply(subprocess.run(command, check=False, **options))

    run.server = request.param
    return run


def test_grpcurl_lists_and_describes_what_a_port_serves(grpcurl):
    ours = {"coordinator": "rankwire.v1.Coordinator", "worker": "paddle.distributed.RpcBaseService"}
    services = set(grpcurl("list").split())
    assert services & set(ours.values()) == {ours[grpcurl.server]}
    assert "grpc.health.v1.Health" in services
    assert set(re.findall(r"(\S+) is a service:", grpcurl("describe"))) == services


def test_grpcurl_checks_health(grpcurl):
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
