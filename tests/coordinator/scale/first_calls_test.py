"""Workers that all shake hands with each other at once, on few cores, are not taken for frozen."""

import os

import pytest
from support.cluster import together

WORKERS = 48


@pytest.mark.slow
def test_nobody_is_lost_when_all_first_call_each_other_beside_busy_processes(cluster):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        workers = cluster.start().job("vision", "train", WORKERS)
        for _ in range(6):
            cluster.spawn(["sh", "-c", "while :; do :; done"])
    finally:
        os.sched_setaffinity(0, cores)
    for rank in range(WORKERS):
        for each in workers:
            each.tell(f"begin {rank} whoami")
    for each in workers:
        assert [each.result() for _ in range(WORKERS)] == [""] * WORKERS
    for rank in reversed(range(WORKERS)):
        assert together(workers, "result") == [f"worker{rank}"] * WORKERS
    together(workers, "barrier")
