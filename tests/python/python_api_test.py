"""The API within one healthy job. Rank 0 runs pytest on a file of checks, and the others serve."""

import sys
from pathlib import Path

import cloudpickle
import pytest
from support.command import binary, tool, wait_until

PROGRAMS = Path(__file__).with_name("programs")


def await_progress(job, seen):
    wait_until(lambda: job.process.poll() is not None or len(job.output) > seen)


def run_checks(launch, topic):
    job = launch("-n", 3, sys.executable, PROGRAMS / "run_checks.py", f"{topic}_checks")
    # Each check gets its own time limit, for a busy machine.
    while job.process.poll() is None:
        await_progress(job, len(job.output))
    assert job.finish() == 0, job.output + job.log
    assert " passed" in job.output
    assert "Exception ignored" not in job.log


@pytest.mark.parametrize("topic", ["call", "array", "handler", "future", "error", "reference"])
def test_checks_of_calls_pass_inside_a_job(launch, topic, transport):
    run_checks(launch, topic)


def test_checks_of_actors_pass_inside_a_job(launch, transport):
    run_checks(launch, "actor")


def test_checks_of_snapshots_pass_inside_a_job(launch, transport):
    run_checks(launch, "snapshot")


def test_checks_of_coordination_pass_inside_a_job(launch):
    run_checks(launch, "coordination")


def test_code_is_refused_between_python_versions_and_both_are_named(start, tmp_path):
    other = Path(tool("python"), "bin/python")
    (tmp_path / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    path = f"{binary('python')}:{tmp_path}"
    for each in start(
        "versions.exchange_code", 2, pythons=[sys.executable, other], PYTHONPATH=path
    ):
        assert "scenario complete" in each.finish()
