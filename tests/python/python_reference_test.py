"""The life of remote references, as workers come and go. reference_checks.py has their API."""

import pytest


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
def test_random_passing_frees_nothing_early_and_everything_in_the_end(run, seed, transport):
    run("references.shuffle", 3, seed)


@pytest.mark.parametrize(("how", "killed"), [("dies", [2]), ("leaves", [])])
def test_a_holder_that_goes_frees_what_only_it_held(run, how, killed):
    run("references.holder_goes", 3, how, killed=killed)


def test_a_killed_owner_is_lost_to_every_use_before_and_after_a_regroup(run, transport):
    run("references.owner_dies", 3, killed=[1])


def test_a_replacement_is_neither_the_owner_nor_the_holder_that_it_replaces(run):
    run("references.owner_is_replaced", 3, killed=[1])


@pytest.mark.parametrize("moment", ["before_the_claim", "after_the_claim"])
def test_a_sender_killed_in_mid_pass_leaves_a_good_reference_or_none(run, moment, transport):
    run("references.sender_dies", 3, moment, killed=[2])


def test_live_references_do_not_trouble_a_shutdown(start):
    for each in start("references.shutdown_with_references", 2):
        assert each.finish() == "scenario complete\n"


def test_references_are_refused_without_pickles(run):
    run("references.without_pickles", 2)
