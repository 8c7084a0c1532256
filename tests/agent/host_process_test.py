"""What gRPC would do to the program around it, if it were left to itself."""

import contextlib
import re
import signal
import time
from pathlib import Path

import pytest
from support.cluster import Worker
from support.command import wait_until, worker


def test_only_the_programs_own_thread_takes_its_signals(cluster):
    cluster.start()
    first, _ = cluster.job("vision", "train", 2)
    first.do("call 1 echo")

    def takers():
        found = []
        for task in Path(f"/proc/{first.process.pid}/task").iterdir():
            with contextlib.suppress(
                FileNotFoundError, ProcessLookupError
            ):  # an idle one has ended
                blocked = int(re.search(r"SigBlk:\t(\w+)", (task / "status").read_text())[1], 16)
                if not blocked >> (signal.SIGTERM - 1) & 1:
                    found.append(int(task.name))
        return found

    # A thread has the program's mask from a handler or a callback until it next sleeps.
    wait_until(lambda: takers() == [first.process.pid])


def test_another_grpcs_poll_strategy_is_ignored(cluster):
    alone = cluster.spawn(worker(), Worker, env={"GRPC_POLL_STRATEGY": "epollex"})
    alone.do("start")
    alone.do("shutdown")


@pytest.mark.parametrize("limit", [5, 7, 12])
def test_a_lack_of_descriptors_is_an_error(cluster, limit):
    alone = cluster.spawn(["sh", "-c", f'ulimit -n {limit}; exec "$0"', *worker()], Worker)
    answer = alone.ask("start")
    assert answer.startswith("RESOURCE_EXHAUSTED")
    assert "ulimit -n" in answer


@pytest.mark.slow
def test_a_call_outlasts_a_freeze_that_is_within_the_heartbeat_timeout(cluster):
    cluster.start()
    caller, callee = cluster.job("vision", "train", 2, "set heartbeat_timeout=600")
    caller.do("begin 1 hold")
    wait_until(lambda: callee.do("holding") == "1")
    callee.signal(signal.SIGSTOP)
    time.sleep(130)  # gRPC pings after a minute, and by default gives the answer another.
    callee.signal(signal.SIGCONT)
    callee.do("release")
    caller.do("result")
