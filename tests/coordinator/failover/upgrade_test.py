"""Today's coordinator and workers beside those of the last release, built from Git's history."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.cluster import Worker, together
from support.command import free_addresses, succeed, wait_until, worker
from support.etcd import Etcd, Standbys

from tools.dev import pins, process, toolchain

pytestmark = pytest.mark.slow

COMMIT, LAST_VERSION = "3ab1f7a", "0.1.0"
PROGRAMS = ["cli/rankwire", "tests/support/scripted_worker"]
RUNNING = {"vision/train": {"RUNNING": 3}}


def build(folder):
    """Fills `folder` as bazel-bin is filled, but only with the PROGRAMS."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        source.mkdir()
        process.output(["git", "archive", "--output", f"{scratch}/source.tar", COMMIT])
        process.output(["tar", "-xf", f"{scratch}/source.tar", "-C", source])
        dev = ["env", "--chdir", source, os.environ["RANKWIRE_TEST_PYTHON"], "dev", "bazel"]
        dev.append(f"--output_base={scratch}/output")
        try:
            process.output([*dev, "build", *(":".join(each.rsplit("/", 1)) for each in PROGRAMS)])
        finally:
            process.output([*dev, "shutdown"])
        for each in PROGRAMS:
            (folder / each).parent.mkdir(parents=True)
            shutil.copy(source / "bazel-bin" / each, folder / each)


@pytest.fixture(scope="module")
def last_release():
    """Gives a context in which the programs that start are the last release's."""
    probe = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    if subprocess.run(probe, cwd=process.ROOT, capture_output=True, check=False).returncode != 0:
        pytest.skip(f"this checkout lacks the commit {COMMIT}: run `git fetch --unshallow`")
    folder = toolchain.install_once("release", [COMMIT, *pins.LIBRARIES], build)

    @contextlib.contextmanager
    def selected():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANKWIRE_TEST_BIN", str(folder))
            yield

    with selected():
        assert version() == LAST_VERSION
    assert version() != LAST_VERSION
    return selected


def version():
    return succeed("--version").split()[-1]


def assert_mismatch(failure, of_worker, of_job):
    assert failure.startswith("INVALID_ARGUMENT"), failure
    assert f"runs Rankwire {of_worker}, and the job runs {of_job}: " in failure
    assert "install the same release" in failure


def assert_job_works(workers):
    """Returns the store's counter, to which each worker has added 1."""
    for rank, each in enumerate(workers):
        assert each.do(f"call {(rank + 1) % len(workers)} echo ping") == "ping"
    # This value takes the second stream.
    workers[0].do("put large 200000")
    assert workers[1].do("get large") == "200000"
    together(workers, "barrier")
    names = " ".join(f"worker{rank}" for rank in range(len(workers)))
    assert together(workers, "gather") == [names] * len(workers)
    return max(map(int, together(workers, "add total 1")))


def replace_the_last(cluster, last_release, workers):
    """Kills that worker. One of today's is refused in its place, and an old one gets it."""
    *survivors, victim = workers
    victim.kill()
    for each in survivors:
        assert each.ask("barrier").startswith("WORKER_LOST [2]")
    assert_mismatch(cluster.worker("vision", "train", 2, 3).ask("start"), version(), LAST_VERSION)
    with last_release():
        replacement = cluster.worker("vision", "train", 2, 3)
    replacement.tell("start")
    wait_until(lambda: cluster.status("--tenant", "vision", "--job", "train")["candidates"])
    assert together(survivors, "regroup") == ["2"] * 2
    replacement.result()
    return [*survivors, replacement]


def test_old_workers_run_a_job_on_todays_coordinator(cluster, last_release):
    cluster.start()
    with last_release():
        workers = cluster.job("vision", "train", 3)
    beside = cluster.job("vision", "new", 2)
    assert assert_job_works(workers) == 3
    workers = replace_the_last(cluster, last_release, workers)
    assert assert_job_works(workers) == 6
    assert assert_job_works(beside) == 2
    together(workers, "shutdown")
    assert cluster.jobs()["vision/train"] == {"COMPLETED": 3}


def test_todays_coordinator_takes_a_running_job_over_from_an_old_one(cluster, last_release):
    etcd = Etcd(cluster)
    with last_release():
        standbys = Standbys(cluster, etcd)
        workers = cluster.job("vision", "train", 3)
    assert assert_job_works(workers) == 3
    workers[0].do("aside gather")
    workers[1].do("aside get later")
    workers[2].do("push queue 5")

    # In the order of docs/deployment.md: the standby, and then the leader.
    leader = standbys.leader()
    for index in (1 - leader, leader):
        standbys.each[index].process.terminate()
        assert standbys.each[index].wait() == 0
        standbys.start(index)

    workers[2].do("put later 7")
    assert (workers[1].do("outcome"), workers[1].do("pop queue")) == ("7", "5")
    gathered = [*together(workers[1:], "gather"), workers[0].do("outcome")]
    assert gathered == ["worker0 worker1 worker2"] * 3
    assert cluster.jobs() == RUNNING
    workers = replace_the_last(cluster, last_release, workers)
    assert assert_job_works(workers) == 6
    together(workers, "shutdown")


@pytest.mark.parametrize("old_comes_first", [True, False])
def test_a_job_that_mixes_releases_is_refused(cluster, last_release, old_comes_first):
    cluster.start()
    with last_release():
        old = cluster.worker("vision", "train", 0, 2), LAST_VERSION
    new = cluster.worker("vision", "train", 1, 2), version()
    (first, of_job), (second, of_worker) = (old, new) if old_comes_first else (new, old)
    first.tell("start")
    wait_until(lambda: cluster.jobs() == {"vision/train": {"UNINITED": 1, "RUNNING": 1}})
    assert_mismatch(second.ask("start"), of_worker, of_job)


def test_an_old_worker_is_refused_in_a_job_that_starts_from_a_table(cluster, last_release):
    table = [f"peer worker{rank} {rank} {at}" for rank, at in enumerate(free_addresses(2))]

    def member(rank):
        return cluster.spawn(worker(*table), Worker, env={"RANKWIRE_RANK": str(rank)})

    new = member(0)
    with last_release():
        old = member(1)
    for each in (new, old):
        assert [each.result() for _ in table] == [""] * 2
    new.do("start")
    assert_mismatch(old.ask("start"), LAST_VERSION, version())


def test_todays_worker_does_not_call_an_old_one_in_a_job_from_a_table(cluster, last_release):
    """Rank 0 never starts, so no coordinator can tell them."""
    table = [f"peer worker{rank} {rank} {at}" for rank, at in enumerate(free_addresses(3))]
    new = cluster.spawn(worker(*table, "start"), Worker, env={"RANKWIRE_RANK": "1"})
    with last_release():
        old = cluster.spawn(worker(*table, "start"), Worker, env={"RANKWIRE_RANK": "2"})
    for each in (new, old):
        assert [each.result() for _ in range(4)] == [""] * 4
    for failure in (new.ask("call worker2 echo x"), old.ask("call worker1 echo x")):
        assert failure.startswith("FAILED_PRECONDITION")
        assert LAST_VERSION in failure
        assert version() in failure


def test_todays_workers_refuse_an_old_coordinator(cluster, last_release):
    with last_release():
        cluster.start()
    failure = cluster.worker("vision", "train").ask("start")
    assert not failure.startswith("OK")
    assert LAST_VERSION in failure
    assert version() in failure
