"""PyTorch's tensors of every kind, on both transports. The program makes the assertions."""

import pytest

CHECKS = [
    "random_tensors_arrive_the_same_in_any_mode",
    "a_received_tensor_is_an_ordinary_one",
    "tied_weights_travel_once_and_stay_tied",
    "tensors_beside_a_reference_keep_their_overlap",
    "thin_views_arrive_compact",
    "a_lazy_module_arrives_lazy",
    "tensors_are_used_in_place_or_else_copied_if_pytorchs_layout_is_unknown",
    "sparse_tensors_are_not_kept_once_dropped",
    "freeing_a_storage_after_the_call_has_started_changes_nothing",
    "a_tensor_whose_storage_is_gone_is_refused",
    "a_state_dict_is_of_one_step_though_a_thread_waits_to_change_it",
    "only_a_tensor_that_alone_has_its_memory_goes_without_a_copy",
    "no_bytecode_runs_while_a_state_dict_is_pickled",
]


@pytest.fixture(scope="module", params=["auto", "grpc"])
def outcomes(pytorch, request):
    env = {"RANKWIRE_TRANSPORT": request.param}
    (report,) = pytorch.run_job(2, "torch_tensors", *CHECKS, env=env)
    return report


@pytest.mark.parametrize("check", CHECKS)
def test_tensors(outcomes, check):
    assert outcomes[check] == "passed", outcomes[check]
