"""Snapshots of PyTorch's and Paddle's tensors. The programs make the assertions."""

import pytest

TORCH = [
    "a_model_is_written_in_place_in_any_mode",
    "a_model_made_in_inference_mode_is_written_outside_it",
    "an_optimizer_goes_on_from_what_was_written",
    "views_are_written_through",
    "a_mismatch_names_the_key_and_writes_nothing",
    "a_result_has_ordinary_tensors_and_its_ties",
    "a_sparse_target_of_another_size_is_refused",
    "a_cuda_tensor_goes_into_a_cpu_tensor_without_a_gpu",
]
PADDLE = [
    "a_model_is_written_in_place_and_trains_on",
    "an_optimizer_is_written_in_place",
    "views_are_written_through",
    "a_tensor_and_its_transpose_are_not_taken_for_tied",
    "a_mismatch_names_the_key_and_writes_nothing",
    "a_result_keeps_its_ties_and_loads",
]


@pytest.fixture(scope="module")
def torch_outcomes(pytorch):
    return pytorch.run_job(1, "torch_snapshots", *TORCH)[0]


@pytest.fixture(scope="module")
def paddle_outcomes(frameworks):
    return frameworks.run_job(1, "paddle_snapshots", *PADDLE)[0]


@pytest.mark.parametrize("check", TORCH)
def test_torch(torch_outcomes, check):
    assert torch_outcomes[check] == "passed", torch_outcomes[check]


@pytest.mark.slow
@pytest.mark.parametrize("check", PADDLE)
def test_paddle(paddle_outcomes, check):
    assert paddle_outcomes[check] == "passed", paddle_outcomes[check]
