"""What an earlier release stored still opens, and what cannot be read is left alone.

format1.json holds the keys that format 1 had for this history, and must never be made anew:
"a" and "b" joined vision/train. "a" set "key" and got it, added 5 to "sum", pushed "x" and "y" to
"queue", popped one, and entered an all_gather. "b" waits for "later". Neither confirmed anything.
An admin removed vision/old.
"""

import base64
import json
import queue
from pathlib import Path

import pytest
from support.command import rankwire
from support.etcd import Etcd, Standbys
from support.standard_client import COORDINATOR_NAME, connect, issue_named, stream

STORED = json.loads(Path(__file__).with_name("format1.json").read_text())
VALUE = bytes(range(256)) * 2


class Member:
    """A control stream, by hand."""

    def __init__(self, channel, job, rank, instance=0):
        self._outbox = queue.SimpleQueue()
        self._call = stream(
            channel, "/rankwire.v1.Coordinator/Attend", iter(self._outbox.get, None)
        )
        worker = {"name": "ab"[rank], "rank": rank, "ip": "127.0.0.1", "port": 9}
        hello = {"job": job, "world_size": 2, "heartbeat_timeout": 600, "instance": instance}
        self._outbox.put({"hello": {**hello, "worker": {**worker, "incarnation": rank + 1}}})
        self.first = next(self._call)

    def ask(self, number, **request):
        self._outbox.put({"request": {"id": number, **request}})

    def store(self, number, operation, key, *values, **rest):
        self.ask(number, store={"operation": operation, "keys": [key], "values": values, **rest})

    def answer(self, number):
        return next(each.response for each in self._call if each.response.id == number)


@pytest.fixture
def etcd(cluster):
    made = Etcd(cluster)
    for key, value in STORED["keys"].items():
        made.ctl("put", key, input=base64.b64decode(value))
    return made


def test_format_1_opens_whole(cluster, etcd):
    issue_named(cluster)
    Standbys(cluster, etcd, count=1).leader()
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}
    certs = cluster.certs("worker", "vision")
    with connect(cluster.address, COORDINATOR_NAME, cluster.ca, certs) as channel:
        old = Member(channel, "old", 0, STORED["old"])
        assert "an admin has removed" in old.first.removal.message
        a, b = (Member(channel, "train", rank, STORED["train"]) for rank in (0, 1))
        assert (a.first.welcome.received, b.first.welcome.received) == (8, 2)
        assert a.answer(3).values == [VALUE]
        assert a.answer(7).values == [b"x"]
        b.ask(3, arrival={"round": "ALL_GATHER", "generation": 1, "value": b"from b"})
        assert a.answer(8).values == [b"from a", b"from b"]
        a.store(9, "SET", b"later", b"now")
        assert b.answer(2).values == [b"now"]
        a.store(10, "ADD", b"sum", amount=1)
        a.store(11, "QUEUE_TRY_POP", b"queue")
        a.store(12, "GET", b"key")
        assert (a.answer(10).number, a.answer(11).values) == (6, [b"y"])
        assert a.answer(12).values == [VALUE]
        a.ask(13, snapshot={"operation": "PUBLISH", "name": "weights"})
        assert a.answer(13).snapshot.number == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (["put", "/rankwire/format", "2"], 'the format "2", and this release reads only format 1'),
        (["put", "/rankwire/head", "nonsense"], "its head is damaged"),
        (["del", f"/rankwire/log/{1:020}"], "chunk 1: it is damaged or missing"),
        (["put", f"/rankwire/log/{1:020}", "nonsense"], "chunk 1: it is damaged or missing"),
    ],
)
def test_what_cannot_be_read_stops_the_coordinator_and_stays(cluster, etcd, change, words):
    etcd.ctl(*change)
    before = etcd.ctl("get", "--prefix", "/rankwire/")
    command = ["coordinator", "--listen", "127.0.0.1:0", "--etcd", etcd.urls]
    done = rankwire(*command, *cluster.flags("coordinator"))
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert etcd.ctl("get", "--prefix", "/rankwire/") == before
