"""NCCL's process groups, under the real PyTorch with a double of its backend. No GPU takes part."""

import pytest

slow = pytest.mark.slow

LATER_STEPS = ["asynchronous_collective", "backward", "optimizer_step"]


@pytest.fixture
def run(pytorch):
    return lambda name: pytorch.run(pytorch.executable, pytorch.program("torch_nccl"), name)


@pytest.mark.parametrize(
    "when", ["lost_while_connecting", pytest.param("lost_while_connecting_a_subgroup", marks=slow)]
)
def test_a_loss_while_a_group_is_made_names_the_rank_and_the_rest_go_on(run, when):
    assert run(when) == [[[1], 2]] * 2


@pytest.mark.parametrize(
    "step", ["collective", *(pytest.param(each, marks=slow) for each in LATER_STEPS)]
)
def test_a_step_fails_if_its_kernels_are_aborted(run, step):
    assert run(step) == [[[1], 2]] * 2


@slow
def test_a_timeout_on_one_worker_ends_no_process_and_fails_the_step_on_all(run):
    assert run("timeout") == [["DistBackendError", 3]] * 3


@slow
def test_a_group_of_an_earlier_generation_is_refused(run):
    assert run("stale_group") == ["DistBackendError"] * 3


@slow
def test_nccl_is_told_of_a_named_interface_unless_the_user_has(run):
    assert run("interface") == [None, "=lo", "mine"]


@slow
def test_a_worker_keeps_its_device_when_its_rank_changes(frameworks):
    """PyTorch before 2.16 does not choose a device by the rank."""
    assert frameworks.run(frameworks.executable, frameworks.program("torch_nccl"), "device") == [
        [0, 0],
        [2, 2],
    ]
