"""The workers of one job must be of releases that can work together."""

import contextlib
import queue

import pytest
from support.cluster import together
from support.command import succeed, wait_until
from support.etcd import Etcd, Standbys
from support.standard_client import COORDINATOR_NAME, connect, issue_named, start, stream

ATTEND = "/rankwire.v1.Coordinator/Attend"
INVALID_ARGUMENT = 3


@pytest.fixture(scope="module")
def version():
    return succeed("--version").split()[-1]


@contextlib.contextmanager
def hello(cluster, rank=1, name="other", **fields):
    """Gives the answer to a Hello for vision/train. A worker that is welcomed stays in the job."""
    outbox = queue.SimpleQueue()
    worker = {"name": name, "rank": rank, "ip": "127.0.0.1", "port": 9, "incarnation": 7}
    defaults = {"job": "train", "worker": worker, "world_size": 2, "heartbeat_timeout": 600}
    outbox.put({"hello": {**defaults, **fields}})
    certs = cluster.certs("worker", "vision")
    with connect(cluster.address, COORDINATOR_NAME, cluster.ca, certs) as channel:
        call = stream(channel, ATTEND, iter(outbox.get, None))
        try:
            yield next(call)
        finally:
            outbox.put(None)


def refusal(cluster, **fields):
    with hello(cluster, **fields) as answer:
        assert answer.refusal.code == INVALID_ARGUMENT, answer
        return answer.refusal.message


def test_a_worker_that_gives_no_release_is_refused_and_the_join_goes_on(cluster, version):
    start(cluster)
    workers = [cluster.worker("vision", "train", rank, 2) for rank in range(2)]
    workers[0].tell("start")
    wait_until(lambda: cluster.jobs() == {"vision/train": {"UNINITED": 1, "RUNNING": 1}})
    assert refusal(cluster) == (
        f'worker "other" runs Rankwire 0.1.0, and the job runs {version}: these cannot work '
        "together, so install the same release for all of the job's workers"
    )
    workers[1].tell("start")
    assert [each.result() for each in workers] == ["", ""]


def test_the_first_worker_sets_the_release_and_its_version_is_shown_short_and_clean(
    cluster, version
):
    start(cluster)
    with hello(cluster, version="9\x1b[2J" + "x" * 5000) as answer:
        assert answer.welcome.version == version
        failure = cluster.worker("vision", "train", 0, 2).ask("start")
    assert failure.startswith("INVALID_ARGUMENT")
    assert f"runs Rankwire {version}, and the job runs 9\\x1b[2J{'x' * 23}: these" in failure


def test_another_version_and_unknown_features_are_no_obstacle(cluster):
    start(cluster)
    cluster.job("vision", "train", 2)
    with hello(cluster, join_running=True, version="7.0.0", features=1 | 1 << 60) as answer:
        assert answer.HasField("welcome"), answer


def test_newcomers_and_replacements_are_checked_before_and_after_a_takeover(cluster, version):
    issue_named(cluster)
    standbys = Standbys(cluster, Etcd(cluster), count=1)
    survivor, victim = cluster.job("vision", "train", 2)
    victim.kill()
    assert survivor.ask("barrier").startswith("WORKER_LOST [1]")
    expected = f"runs Rankwire 0.1.5, and the job runs {version}:"
    for _ in range(2):
        assert expected in refusal(cluster, version="0.1.5", join_running=True)
        assert expected in refusal(cluster, version="0.1.5", name="worker1")
        standbys.each[0].process.terminate()
        assert standbys.each[0].wait() == 0
        standbys.start(0)
        standbys.leader()
    assert survivor.do("regroup") == "2"


def test_debug_lines_tell_of_a_join_a_refusal_and_a_loss(cluster, version):
    start(cluster, env={"RANKWIRE_LOG": "debug"})
    workers = cluster.job("vision", "train", 2)
    together(workers, "barrier")
    refusal(cluster, join_running=True)
    workers[1].kill()
    assert workers[0].ask("barrier").startswith("WORKER_LOST [1]")
    who = 'job "train" of tenant "vision", generation {}: worker "worker1" (rank 1) '.format
    story = [
        f'a Hello from 127.0.0.1 for job "train", with the version "{version}"',
        who(0) + "has joined",
        who(1) + "is a member of this new generation",
        'refused a caller at 127.0.0.1: worker "other" runs Rankwire 0.1.0',
        who(1) + "has lost its control stream",
        who(1) + "is LOST, because its process has ended",
    ]
    places = [cluster.coordinator.log.index(each) for each in story]
    assert places == sorted(places)
