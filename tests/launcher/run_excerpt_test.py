"""A failed job's output ends with what the worker that failed first had to say."""

import subprocess
import sys

from support.cluster import Cluster
from support.command import rankwire

SAY = "echo error of $RANK at $RANKWIRE_RESTART_COUNT >&2"


def fails_first(rank, failure):
    """That rank fails. Each other one says so once the launcher has logged it in the file log."""
    others = "until grep -qs 'stopping the job' log; do sleep 0.01; done"
    return ["sh", "-c", f"if [ $RANK = {rank} ]; then {failure}; fi; {others}; echo lost >&2"]


def log_of(folder, *args):
    with (folder / "log").open("w") as log:
        rankwire("run", *args, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
    return (folder / "log").read_text()


def test_a_traceback_is_repeated_below_the_others_errors(tmp_path):
    (tmp_path / "train.py").write_text(
        "import atexit, warnings\n"
        "atexit.register(warnings.warn, 'at exit')\n"
        "atexit.register(int, 'in a handler')\n"
        "try: {}['lr']\n"
        "except KeyError: raise ValueError('no \\x07rate')\n"
    )
    log = log_of(tmp_path, "-n", 3, *fails_first(1, f"exec {sys.executable} -S train.py"))
    before, repeated = log.split("rankwire: the traceback of rank 1:\n")
    assert before.count("] lost\n") == 2
    assert "at exit" in before
    assert repeated.startswith("    Traceback (most recent call last):\n")
    assert "    KeyError: 'lr'\n\n    During handling" in repeated
    assert repeated.endswith(
        "    ValueError: no \\x07rate\nrankwire: rank 1 failed first: it exited with status 1\n"
    )


def test_what_was_printed_last_is_not_repeated():
    done = rankwire("run", "-n", 1, "sh", "-c", f"{SAY}; echo elsewhere; exit 3")
    assert done.stderr.count("error of 0") == 1


def test_a_silent_crash_gets_a_hint():
    done = rankwire("run", "-n", 1, "sh", "-c", "ulimit -c 0; kill -SEGV $$")
    assert "PYTHONFAULTHANDLER=1" in done.stderr.splitlines()[-2]


def test_a_failure_after_a_stopping_signal_is_not_repeated(launch):
    script = f"trap '{SAY}; echo more; exit 3' TERM; echo ready; while :; do sleep 0.01; done"
    job = launch("-n", 2, "sh", "-c", script)
    job.await_output("ready", 2)
    job.process.terminate()
    assert job.wait() == 3
    assert job.log.count("error of") == 2


def test_every_node_shows_the_failure_of_the_last_start(node, tmp_path):
    count = "$(cat */log | grep -c 'stopping the job')"
    wait = f"until [ {count} -gt $((2 * RANKWIRE_RESTART_COUNT)) ]; do sleep 0.01; done"
    script = f"if [ $RANK = 3 ]; then {SAY}; exit 3; fi; {wait}; echo lost >&2"
    flags = ["--max-restarts", 1, "sh", "-c", script]
    for job in [node(rank, *flags, workers=2, cwd=tmp_path) for rank in (0, 1)]:
        assert job.wait() == 3
        assert job.log.endswith(
            "rankwire: the last error output of rank 3:\n    error of 3 at 1\n"
            "rankwire: rank 3 on node 1 failed first: it exited with status 3\n"
        )


def test_an_elastic_job_shows_the_failure_that_decides_its_status():
    script = f"{SAY}; exit $((RANKWIRE_RESTART_COUNT + 3))"
    done = rankwire("run", "-n", 1, "--elastic", "sh", "-c", script)
    assert done.stderr.endswith(
        "    error of 0 at 0\nrankwire: rank 0 failed first: it exited with status 3\n"
    )


def test_a_launcher_on_a_standalone_coordinator_shows_its_own_failure(tmp_path):
    warnings = "for i in 1 2 3 4 5 6; do echo Warning: $i >&2; done"
    trace = "printf 'Traceback (most recent call last):\\n  File\\n' >&2"
    with Cluster(tmp_path, secret=True) as cluster:
        job = ["--elastic", "--coordinator", cluster.start().address, "--job", "train"]
        script = f"{trace}; {SAY}; {warnings}; exit 3"
        done = rankwire("run", "-n", 1, *job, "--max-restarts", 1, "sh", "-c", script)
    assert done.stderr.endswith(
        "    error of 0 at 1\nrankwire: rank 0 failed first on this node: it exited with status 3\n"
    )
