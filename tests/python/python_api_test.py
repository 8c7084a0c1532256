"""The API within one healthy job. Rank 0 runs pytest on a file of checks, and the others serve."""

import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("topic", ["call", "array", "future", "error", "coordination", "reference"])
def test_checks_pass_inside_a_job(launch, topic):
    job = launch("-n", 3, sys.executable, PROGRAMS / "run_checks.py", f"{topic}_checks")
    assert job.finish() == 0, job.output + job.log
    assert " passed" in job.output
    assert "Exception ignored" not in job.log


def test_many_calls_leave_memory_and_reference_counts_flat(start):
    caller, callee = start("leaks.many_calls", 2)
    # Each stretch gets its own patience, for a busy machine.
    for made in range(0, 100_000, 10_000):
        caller.await_line(f"made {made} of 100000")
    assert "scenario complete" in caller.finish()
    assert "scenario complete" in callee.finish()
