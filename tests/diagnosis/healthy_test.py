"""The diagnosis evicts no healthy worker, and its hooks break no program."""

import re
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("programs") / "healthy.py"


@pytest.fixture
def evicted_in(launch, monkeypatch):
    def run(python, scenario, *flags):
        for name, value in python.variables().items():
            monkeypatch.setenv(name, value)
        job = launch(*flags, "--", python.executable, PROGRAM, scenario)
        assert job.wait() == 0, job.log
        assert job.output.count("passed") >= 2
        return re.findall(r'evicted worker "(\w+)"', job.log)

    return run


@pytest.mark.slow
def test_a_worker_that_waited_for_the_culprit_is_not_evicted_after_it(evicted_in, plain):
    groups = ("--group", "trainer=2", "--group", "rollout=1")
    flags = ("--elastic", "--stall-timeout", 3, "--evict-stalled")
    assert evicted_in(plain, "held_up", *groups, *flags) == ["rollout0"]


@pytest.mark.slow
def test_a_receive_that_was_posted_long_ago_evicts_nobody(evicted_in, pytorch):
    assert evicted_in(pytorch, "early_receive", "-n", 2, "--elastic", "--stall-timeout", 600) == []


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["compiled", "compiled_in_foreign_group"])
def test_torch_compile_leaves_the_hooks_alone(evicted_in, pytorch, scenario):
    assert evicted_in(pytorch, scenario, "-n", 2) == []
