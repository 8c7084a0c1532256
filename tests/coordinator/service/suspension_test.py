"""A job that its scheduler suspends goes on, and one that never comes back is freed."""

import signal
import time

from support.cluster import together
from support.command import wait_until

TIMEOUT = 1


def suspended_job(cluster, size, settings=""):
    cluster.start()
    workers = cluster.job("vision", "train", size, f"set heartbeat_timeout={TIMEOUT} {settings}")
    for each in workers:
        each.signal(signal.SIGSTOP)
        time.sleep(TIMEOUT / 10)
    return workers


def await_all_lost(cluster, size):
    wait_until(lambda: cluster.jobs().get("vision/train", {"LOST": size}) == {"LOST": size})


def test_a_job_goes_on_though_it_takes_longer_than_the_timeout_to_resume(cluster):
    workers = suspended_job(cluster, 4)
    time.sleep(1.5 * TIMEOUT)
    for each in workers:
        each.signal(signal.SIGCONT)
        time.sleep(0.4 * TIMEOUT)
    together(workers, "barrier")
    together(workers, "shutdown")


def test_a_worker_that_is_not_resumed_with_the_others_is_lost(cluster):
    first, _ = suspended_job(cluster, 2)
    time.sleep(1.5 * TIMEOUT)
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}
    first.signal(signal.SIGCONT)
    assert first.ask("barrier").startswith("WORKER_LOST [1]")


def test_a_job_that_is_never_resumed_is_kept_for_its_join_timeout(cluster):
    cluster.start()
    (only,) = cluster.job("vision", "train", 1, "set heartbeat_timeout=0.5 join_timeout=2")
    only.signal(signal.SIGSTOP)
    await_all_lost(cluster, 1)
    assert cluster.status("--tenant", "vision")["workers"][0]["cause"] == "it was silent for 2 s"


def test_a_suspended_job_keeps_its_name_until_it_is_killed(cluster):
    workers = suspended_job(cluster, 2)
    time.sleep(1.5 * TIMEOUT)
    assert cluster.worker("vision", "train", 0, 2).ask("start").startswith("ALREADY_EXISTS")
    assert cluster.jobs() == {"vision/train": {"RUNNING": 2}}
    for each in workers:
        each.kill()
    await_all_lost(cluster, 2)
