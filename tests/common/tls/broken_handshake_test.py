"""A handshake that breaks or gets no answer is no rejection, and no loss."""

import pytest
from support.cluster import together
from support.command import rankwire
from support.relay import Relay


@pytest.fixture
def relay(cluster):
    with Relay(cluster.start().address) as made:
        yield made


@pytest.mark.parametrize(("count", "reset"), [(2, True), (6, True), (3, False)])
def test_a_worker_joins_after_broken_handshakes(cluster, relay, count, reset):
    relay.cut_handshakes(count, reset)
    cluster.job("vision", "train", env={"RANKWIRE_COORDINATOR": relay.address})
    assert relay.accepted > count


def test_a_worker_dials_again_before_an_unanswered_attempt_has_it_lost(cluster, relay):
    env = {"RANKWIRE_COORDINATOR": relay.address, "RANKWIRE_HEARTBEAT_TIMEOUT": "5"}
    workers = cluster.job("vision", "train", 2, env=env)
    relay.ignore_next(1)
    relay.cut()
    together(workers, "barrier")
    assert relay.ignored == 1


def test_a_command_does_not_blame_its_certificate_for_resets(cluster, relay):
    relay.cut_handshakes(100)
    result = rankwire("status", "--coordinator", relay.address, *cluster.flags("admin"))
    assert "no coordinator answers" in result.stderr
