"""A value that finds no memory fails its own request, and the job goes on."""

import re
import resource
from pathlib import Path

import pytest
from support.cluster import together
from support.command import binary

MIB = 1 << 20


def leave_room(process, size):
    pid = process.process.pid
    if re.search("lib[at]san", Path(f"/proc/{pid}/maps").read_text()):
        pytest.skip("a sanitizer's own allocator fails under a limit on memory")
    used = int(re.search(r"VmData:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + size, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("who", "room", "words"),
    [
        pytest.param("coordinator", 40, "the coordinator is out of memory", id="to receive it"),
        pytest.param("coordinator", 100, "the coordinator is out of memory", id="to store it"),
        pytest.param("worker", 100, "no memory to encode the request", id="to send it"),
    ],
)
def test_a_value_that_finds_no_memory_is_refused(cluster, who, room, words):
    (worker,) = cluster.start().job("vision", "train")
    worker.do(f"put key {MIB}")
    leave_room(worker if who == "worker" else cluster.coordinator, room * MIB)
    refusal = worker.ask(f"put key {60 * MIB}")
    assert refusal.startswith("RESOURCE_EXHAUSTED")
    assert words in refusal
    assert worker.do("get key") == str(MIB)


def test_large_values_of_a_collective_take_none_of_the_coordinators_memory(cluster):
    program = [binary("tests/coordinator/service/quota_worker")]
    workers = cluster.start().job("vision", "train", 2, program=program)
    leave_room(cluster.coordinator, 30 * MIB)
    assert together(workers, f"share {40 * MIB}") == [str(80 * MIB)] * 2
