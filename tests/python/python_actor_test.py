"""Actors whose workers are replaced. actor_checks.py has their API."""

import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("programs") / "actors.py"


def assert_complete(job):
    assert job.finish() == 0, job.output + job.log
    assert job.output.count("scenario complete") == 2, job.log
    assert "Traceback" not in job.log


def test_an_actor_is_made_again_on_a_replacement_while_it_has_restarts(launch, transport, tmp_path):
    groups = "--group", "user=1", "--group", "owner=1"
    assert_complete(launch("--elastic", *groups, sys.executable, PROGRAM, "restarts", tmp_path))


def test_outside_a_named_group_it_is_made_again_after_the_regroup(launch):
    assert_complete(launch("--elastic", "-n", 2, sys.executable, PROGRAM, "restart_at_a_regroup"))
