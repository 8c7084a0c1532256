"""A command that is given the wrong credentials says which it needs."""

import pytest
from support.cluster import Cluster
from support.command import rankwire


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("roles")) as cluster:
        cluster.start().job("vision", "train")
        yield cluster


@pytest.mark.parametrize(
    ("by", "line", "remedy"),
    [
        ("coordinator", "status", "of the role worker, client, observer or admin\n"),
        ("observer vision", "call 0 whoami", "of the role worker or client\n"),
        ("admin", "call 0 whoami", "has the admin role, and this takes the client role"),
        ("worker vision", "remove --job train", "of the role admin\n"),
        ("admin", "remove --job train", 'tenant "default" has no job "train"'),
        ("client vision train", "status --job serve", "drop --job and RANKWIRE_JOB"),
    ],
)
def test_the_wrong_certificate(served, by, line, remedy):
    done = served.command(*line.split(), by=by.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert remedy in done.stderr


def test_a_forgotten_certificate(served):
    done = rankwire("status", "--coordinator", served.address)
    assert done.returncode == 1
    assert "give this process a certificate" in done.stderr


def test_the_launcher_starts_nothing_with_another_role(served):
    done = rankwire("run", "-n", 1, *served.flags("client", "vision"), "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "certs issue --role worker" in done.stderr


def test_the_doctor_warns_of_another_role(served):
    assert "no worker can join with it" in served.command("doctor").stdout
