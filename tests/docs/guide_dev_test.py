"""The guides' `./dev` commands. They build other configurations, so they are slow."""

import re

import pytest
from support.guide import shell, with_this_build
from support.installed import ROOT
from support.manual import shown

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@shown("README.md", commands="./dev demo")
def test_the_two_commands(commands):
    # The whole suite would include this test, so a pattern picks one that is in C.
    commands = commands.replace("./dev test", "./dev test a_size_that_cannot_be_had")
    output = shell(with_this_build(commands), ROOT)
    assert "5761455 primes below 100000000: correct\n" in output
    assert output.count("78498 primes below 1000000: correct\n") == 3
    assert output.endswith("2 passed, 0 failed, 0 skipped\n")


@shown("docs/development.md", command="--config=asan")
def test_some_cases_run_under_the_sanitizers(command):
    output = shell(f"{with_this_build(command).strip()} --test_output=all", ROOT)
    assert re.search(r"Tested: [1-9]\d* \| Passing: [1-9]\d* \| Failing: 0", output), output


@shown("docs/development.md", command="SIMULATION_SEED")
def test_one_seed_of_the_simulation_runs_with_a_trace(command):
    output = shell(with_this_build(command), ROOT)
    assert re.search(r"simulation_test +(\(cached\) )?PASSED", output), output
    assert re.search(r"\d\.\d+ +core welcomes stream \d", output), output
