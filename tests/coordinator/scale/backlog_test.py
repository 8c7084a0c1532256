"""Heartbeats must not pile up at a coordinator that is behind."""

import signal
from pathlib import Path

ESTABLISHED = "01"


def unread(port):
    """The bytes that wait in each connection to this port, by the caller's address."""
    found = {}
    for table in ("tcp", "tcp6"):
        for line in Path("/proc/net", table).read_text().splitlines()[1:]:
            _, local, remote, state, queues = line.split()[:5]
            if state == ESTABLISHED and int(local.partition(":")[2], 16) == port:
                found[remote] = int(queues.partition(":")[2], 16)
    return found


def test_a_worker_holds_its_heartbeats_back_while_one_is_unanswered(cluster):
    cluster.start()
    port = int(cluster.address.rpartition(":")[2])
    cluster.job("vision", "patient", 1, "set heartbeat_timeout=600")
    patient = unread(port).keys()
    (clock,) = cluster.job("vision", "hasty", 1, "set heartbeat_timeout=4")
    cluster.coordinator.signal(signal.SIGSTOP)
    # By then eight heartbeats, of 38 bytes each, would have been due.
    answer = clock.ask("put key 1")
    waiting = unread(port)
    cluster.coordinator.signal(signal.SIGCONT)
    assert "silent for 4 s" in answer
    assert 0 < max(waiting.get(caller, 0) for caller in patient) < 4 * 38
