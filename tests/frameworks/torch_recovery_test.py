"""`rankwire.torch.State`, `resilient` and `DataLoader`, in jobs whose workers are killed."""

import functools

import pytest

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

# The checks of programs/recovery_checks. Those of one set share an import of PyTorch.
QUICK = (
    "a_plain_program_copies_no_weights_and_repeats_no_committed_step",
    "a_sharded_model",
    "the_job_shrinks_and_grows_and_sees_each_sample_once",
    "an_error_of_one_rank_ends_all",
    "misuse_gets_an_error_with_the_remedy",
    "a_restart_after_sigterm_ends_bit_for_bit",
    "every_kind_of_buffer_is_restored",
    "parameters_in_containers_stay_those_of_the_optimizer",
    "restoring_a_value_overwrites_no_other",
    "healthy_gloo_operations_are_as_without_rankwire",
    "steps_never_exceed_the_batch_size_or_leave_a_rank_one_sample",
    "an_epoch_has_each_sample_once_whatever_the_resizes",
    "peers_are_on_other_hosts_and_evenly_loaded",
    "the_newest_commit_that_is_left_is_chosen",
)
LOSSES = (
    "kills_everywhere_in_a_step",
    "kills_while_the_mode_is_chosen",
    "kills_after_the_last_commit",
    "kills_on_three_and_four_ranks",
    "two_kills_at_once",
    "kills_of_a_replacement_during_the_recovery",
    "kills_of_a_survivor_during_the_recovery",
    "the_source_of_the_weights_is_gone_before_the_fetch",
    "kills_at_random_moments",
    "a_frozen_worker_is_left_behind",
    "a_step_whose_nccl_collective_was_aborted_is_not_committed",
)
PROGRAMS = (
    "a_collective_after_the_optimizers_step",
    "a_change_of_own_state_after_the_optimizers_step",
    "two_optimizers",
    "steps_that_the_scaler_skips_do_not_choose_the_mode",
    "an_update_without_an_optimizer",
    "a_loss_during_an_evaluation_leaves_the_model_training",
    "a_model_that_is_made_in_the_function",
    "a_sharded_model_with_kills_everywhere",
    "weights_that_differ_between_the_ranks",
    "every_kind_of_value_is_restored",
    "a_state_of_several_parts",
    "a_named_group",
    "random_transforms_in_the_loaders_processes",
)
SIZES_AND_ERRORS = (
    "the_job_shrinks_to_one",
    "a_named_group_shrinks_and_grows",
    "a_sharded_model_does_not_grow",
    "the_job_waits_for_min_workers",
    "an_error_anywhere_ends_all",
    "an_error_of_every_rank_is_raised_on_each",
    "an_error_during_a_loss_is_not_retried",
    "an_error_of_rankwire_that_no_loss_has_caused",
    "a_function_can_be_called_again_after_an_error",
)
CHECKPOINTS = (
    "sigterm_reaches_the_loaders_processes_too",
    "sigterm_to_one_worker_writes_a_checkpoint_and_the_rest_go_on",
    "the_last_two_background_checkpoints_are_kept_and_whole",
    "a_write_that_fails_does_not_end_the_training",
    "a_checkpoint_serves_other_sizes_and_plain_programs",
    "a_checkpoint_of_differing_weights_needs_the_same_size",
    "a_rank_and_its_peer_are_lost",
)


@functools.cache
def outcomes(python, checks):
    command = (python.executable, python.program("torch_recovery"), python.command, *checks)
    return python.run(*command, env=LOOPBACK)[0]


@pytest.mark.parametrize(
    ("check", "checks"),
    [
        pytest.param(check, checks, id=check, marks=[] if checks is QUICK else pytest.mark.slow)
        for checks in (QUICK, LOSSES, PROGRAMS, SIZES_AND_ERRORS, CHECKPOINTS)
        for check in checks
    ],
)
def test_recovery(pytorch, check, checks):
    outcome = outcomes(pytorch, checks)[check]
    assert outcome == "passed", outcome
